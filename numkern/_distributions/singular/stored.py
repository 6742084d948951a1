"""Open the pickles of releases that accepted a matrix which is positive definite only by luck of rounding.

A pickle calls the constructor with all its arguments by position, and then `__setstate__`. Until that second
step it cannot be told from a user's call, so the refusal of such a call waits for the Gaussian's first use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., None])
_PICKLED_ARGUMENTS = 4  # loc and the three matrices

AS_STORED = ContextVar("as_stored", default=False)


class Refusal(NamedTuple):
    message: str
    fields: dict[str, Any]  # what the Gaussian is to hold, if it turns out to come from a pickle


def as_stored(make: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """CheckedCall `make`, and let it take any matrix whose lower triangle can be factored."""
    token = AS_STORED.set(True)
    try:
        return make(*arguments, **options)
    finally:
        AS_STORED.reset(token)


def opens_old_pickles(init: F) -> F:
    @functools.wraps(init)
    def start(self: Any, *arguments: Any, **options: Any) -> None:
        try:
            return init(self, *arguments, **options)
        except ValueError as error:
            if len(arguments) < _PICKLED_ARGUMENTS:
                raise
            message = str(error)
        as_stored(init, self, *arguments, **options)
        refusal = Refusal(message, vars(self).copy())
        vars(self).clear()
        vars(self)["_refusal"] = refusal

    return cast(F, start)
