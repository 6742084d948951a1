"""What the Gaussians share with their twins for autograd and Dask: properties, immutability and pickling."""

from __future__ import annotations

import abc
import functools
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from .._dispatch.plans.task import Shape
from .._ir.typing import Array, ShapeLike

F = TypeVar("F", bound="Frozen")


class Frozen(abc.ABC):
    """A public subclass sets `__module__` to the public module, since that is the name that pickles store."""

    _batch_shape: Shape
    _d: int
    _allow_singular = False

    @abc.abstractmethod
    def expand(self: F, batch_shape: ShapeLike) -> F: ...

    @abc.abstractmethod
    def _arguments(self) -> tuple[Any, ...]:
        """The constructor's, in order."""

    @abc.abstractmethod
    def _property(self, name: str) -> Array: ...

    @abc.abstractmethod
    def _origins(self) -> dict[str, Any]:
        """What a singular result knows of itself beyond its covariance. Any other Gaussian has nothing."""

    @abc.abstractmethod
    def _with_origins(self: F, origins: dict[str, Any]) -> F: ...

    def _described(self, dtype: object) -> str:
        shapes = f"batch_shape={self.batch_shape}, event_shape={self.event_shape}"
        return f"{type(self).__name__}({shapes}, dtype={dtype})"

    @property
    def batch_shape(self) -> Shape:
        """The shape that the parameters broadcast to, without their last axes."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """``(d,)``."""
        return (self._d,)

    @property
    def loc(self) -> Array:
        """The mean. Like the other arrays, it is broadcast to the batch, and is not to be written to."""
        return self._property("loc")

    mean = mode = loc

    @property
    def variance(self) -> Array:
        """The covariance's diagonal."""
        return self._property("variance")

    @property
    def stddev(self) -> Array:
        """The square root of `variance`."""
        return self._property("stddev")

    @property
    def covariance_matrix(self) -> Array:
        """Of shape ``batch_shape + (d, d)``."""
        return self._property("covariance_matrix")

    @property
    def precision_matrix(self) -> Array:
        """The covariance's inverse."""
        return self._property("precision_matrix")

    @property
    def scale_tril(self) -> Array:
        """The covariance's lower Cholesky factor."""
        return self._property("scale_tril")

    @property
    def rank(self) -> Array:
        """The dimension of each Gaussian's support. It is ``d``, unless `allow_singular` let in less."""
        return self._property("rank")

    def _replaced(self: F, **fields: Any) -> F:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **fields)
        return twin

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"cannot change {name}: a {type(self).__name__} is immutable")

    __delattr__ = __setattr__

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Raise the error that the constructor put off in case it was opening a pickle."""
            if "_refusal" in vars(self) and not name.startswith("__"):
                raise ValueError(self._refusal.message)
            return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored format, which every later release must open."""
        make: Any = type(self)
        if self._allow_singular:
            make = functools.partial(make, allow_singular=True)
        origins = self._origins()
        return (
            make,
            self._arguments(),
            {"batch_shape": self.batch_shape} | ({"origins": origins} if origins else {}),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if refusal := vars(self).pop("_refusal", None):
            vars(self).update(refusal.fields)
        whole = self._with_origins(state["origins"]) if "origins" in state else self
        vars(self).update(vars(whole.expand(state["batch_shape"])))


class DiagonalProperties(Frozen):
    @property
    def cov_diag(self) -> Array:
        """Of shape ``batch_shape + (d,)``."""
        return self._property("cov_diag")


class LowRankProperties(DiagonalProperties):
    @property
    def cov_factor(self) -> Array:
        """Of shape ``batch_shape + (d, rank)``."""
        return self._property("cov_factor")
