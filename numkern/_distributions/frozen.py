"""Immutability and the pickled format, for the Gaussians here and their twins for autograd and Dask."""

from __future__ import annotations

import abc
from typing import Any, NoReturn, TypeVar

from .._dispatch.task import Shape

F = TypeVar("F", bound="Frozen")


class Frozen(abc.ABC):
    """A public subclass sets `__module__` to the public module, since that is the name that pickles store."""

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape: ...

    @abc.abstractmethod
    def expand(self: F, batch_shape: Any) -> F: ...

    @abc.abstractmethod
    def _arguments(self) -> tuple[Any, ...]:
        """The constructor's, in order."""

    def _replaced(self: F, **fields: Any) -> F:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **fields)
        return twin

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"cannot change {name}: a {type(self).__name__} is immutable")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored format, which every later release must open."""
        return type(self), self._arguments(), {"batch_shape": self.batch_shape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.expand(state["batch_shape"])))
