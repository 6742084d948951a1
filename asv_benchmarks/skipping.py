"""Skip a benchmark on a commit that is too old for it, so that one set of benchmarks compares any two."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from numba.core.errors import TypingError

P = ParamSpec("P")


def _is_missing(error: Exception) -> bool:
    if isinstance(error, AttributeError):  # a function, a class or a method
        owner = error.obj
        return str(getattr(owner, "__module__", getattr(owner, "__name__", ""))).startswith("numkern")
    if isinstance(error, TypeError):  # an option
        return "unexpected keyword argument" in str(error)
    return isinstance(error, ModuleNotFoundError | TypingError)  # a package, or a use inside @njit


def skips_what_is_missing(setup: Callable[P, None]) -> Callable[P, None]:
    """For a benchmark's `setup`, which must make each timed call once. Any other error is still a failure."""

    @functools.wraps(setup)
    def skipping(*args: P.args, **keywords: P.kwargs) -> None:
        try:
            setup(*args, **keywords)
        except Exception as error:
            if _is_missing(error):
                raise NotImplementedError(str(error)) from error  # asv's way to skip
            raise

    return skipping
