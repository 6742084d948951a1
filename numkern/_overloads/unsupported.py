"""The public classes that `@njit` code cannot use or make, each with a message that says what to do."""

from __future__ import annotations

from typing import Any

from numba.extending import typeof_impl

from .._op_types.groups import Groups
from .._op_types.lazy.matrix import LazyMatrix
from .call import refusal
from .callables import KnownFunction
from .ops import declare

_LAZY = "lazy matrices are not supported: call the op from Python, or pass the matrix's toarray()"


class _Refused(KnownFunction):
    def __init__(self, what: str, advice: str) -> None:
        self._what, self._advice = what, advice
        super().__init__(f"numkern.{what} ({advice})")  # which Numba shows if it is asked for an attribute

    def typed(self, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        raise refusal(self._what, self._advice)


@typeof_impl.register(LazyMatrix)
def _refuse_lazy(matrix: LazyMatrix, context: Any) -> None:
    raise refusal(type(matrix).__name__, _LAZY)


def declare_unsupported() -> None:
    for lazy in LazyMatrix.__subclasses__():
        declare(lazy, _Refused(lazy.__name__, _LAZY))
    declare(Groups, _Refused("Groups", "make it in Python and pass it in, or pass the labels as groups"))
