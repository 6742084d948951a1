"""The public classes."""

from __future__ import annotations

import operator
from typing import Any, ClassVar, TypeVar

from .._dispatch.task import Shape
from .._ops.linearize import rule_of
from .dense import COVARIANCE, PRECISION, TRIL
from .frozen import Frozen
from .low_rank import DIAGONAL, FACTOR
from .parameters import Parameters, one_matrix
from .rules import Entropy, LogProb, Sample, expanded_shape

G = TypeVar("G", bound="Gaussian")


class Gaussian(Frozen):
    """What the two classes share."""

    _PARAMETERS: ClassVar[tuple[str, ...]]  # the constructor's, in order
    _parameters: Parameters
    _batch_shape: Shape

    def _start(self, given: dict[str, Any]) -> None:
        parameters = Parameters(given)
        vars(self).update(_parameters=parameters, _batch_shape=parameters.batch)

    def _arguments(self) -> tuple[Any, ...]:
        arguments = self._parameters.arguments
        given = {name: arguments.give_view(array, array.shape) for name, array in arguments.arrays.items()}
        return tuple(map(given.get, self._PARAMETERS))

    def __repr__(self) -> str:
        shapes = f"batch_shape={self.batch_shape}, event_shape={self.event_shape}"
        return f"{type(self).__name__}({shapes}, dtype={self._parameters.dtype})"

    @property
    def batch_shape(self) -> Shape:
        """The shape that the parameters broadcast to, without their last axes."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """``(d,)``."""
        return (self._parameters.d,)

    def expand(self: G, batch_shape: Any) -> G:
        """The same distributions, broadcast to `batch_shape`. Nothing is copied or factored."""
        return self._replaced(_batch_shape=expanded_shape(self._batch_shape, batch_shape))

    def log_prob(self, value: Any) -> Any:
        """The log density at points of shape ``(..., d)``, whose other axes broadcast with the batch."""
        return LogProb(self, value).value()

    def entropy(self) -> Any:
        """The differential entropy in nats, of shape `batch_shape`."""
        return Entropy(self).value()

    def rsample(self, sample_shape: Any = (), *, rng: Any = None, noise: Any = None) -> Any:
        """Draws of shape ``sample_shape + batch_shape + (d,)``.

        Parameters
        ----------
        sample_shape
            How many to draw from each distribution.
        rng
            What `numpy.random.default_rng` takes. A seed's draws may differ between releases and devices.
        noise
            The standard normal draws to use instead, of the result's shape. For a low-rank Gaussian the last
            axis has ``rank + d`` of them, the factor's first.
        """
        return Sample(self, sample_shape, rng=rng, noise=noise).value()

    sample = rsample

    def _view(self, path: str, core_ndim: int) -> Any:
        parameters = self._parameters
        with parameters.arguments.device.computing():
            array = operator.attrgetter(path)(parameters.own).astype(parameters.dtype, copy=False)
        return parameters.arguments.give_view(array, self._batch_shape + array.shape[-core_ndim:])

    @property
    def loc(self) -> Any:
        """The mean. Like the other arrays, it is a read-only view, broadcast to the batch."""
        return self._view("loc", 1)

    mean = mode = loc

    @property
    def variance(self) -> Any:
        """The covariance's diagonal."""
        return self._view("factor.variance", 1)

    @property
    def stddev(self) -> Any:
        """The square root of `variance`."""
        return self._view("factor.stddev", 1)

    @property
    def covariance_matrix(self) -> Any:
        """Of shape ``batch_shape + (d, d)``."""
        return self._view("factor.covariance", 2)

    @property
    def precision_matrix(self) -> Any:
        """The covariance's inverse."""
        return self._view("factor.precision", 2)

    @property
    def scale_tril(self) -> Any:
        """The covariance's lower Cholesky factor."""
        return self._view("factor.tril", 2)


rule_of(Gaussian.log_prob)(LogProb)
rule_of(Gaussian.entropy)(Entropy)
rule_of(Gaussian.rsample)(Sample)


class MultivariateNormal(Gaussian):
    """A batch of Gaussians with full covariances. It is immutable, and can be pickled.

    Give exactly one of the matrices. It is factored once, at the shape it is given in.

    Parameters
    ----------
    loc
        The means, of shape ``(..., d)``.
    covariance_matrix, precision_matrix
        Symmetric and positive definite, of shape ``(..., d, d)``. The lower triangle is used.
    scale_tril
        The covariance's Cholesky factor: lower triangular, with a positive diagonal.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> components = nk.MultivariateNormal([[0.0, 0.0], [3.0, 0.0]], np.eye(2))
    >>> points = np.array([[0.0, 0.0], [1.0, 0.0], [3.0, 0.0]])
    >>> components.log_prob(points[:, None]).round(2)
    array([[-1.84, -6.34],
           [-2.34, -3.84],
           [-6.34, -1.84]])
    """

    __module__ = "numkern"
    _PARAMETERS = "loc", COVARIANCE, PRECISION, TRIL

    def __init__(
        self, loc: Any, covariance_matrix: Any = None, precision_matrix: Any = None, scale_tril: Any = None
    ) -> None:
        self._start({"loc": loc, **one_matrix(covariance_matrix, precision_matrix, scale_tril)})


class LowRankMultivariateNormal(Gaussian):
    """A batch of Gaussians with covariance ``cov_factor @ cov_factor.T + diag(cov_diag)``.

    It is immutable, and can be pickled. Only its three matrix properties, and a KL divergence with a full
    Gaussian, cost ``d * d`` time or memory. A tiny entry of `cov_diag` costs no accuracy.

    Parameters
    ----------
    loc
        The means, of shape ``(..., d)``.
    cov_factor
        Of shape ``(..., d, rank)``.
    cov_diag
        Positive, of shape ``(..., d)``.

    Examples
    --------
    >>> import numkern as nk
    >>> p = nk.LowRankMultivariateNormal([0.0, 0.0], [[1.0], [1.0]], [1e-30, 1.0])
    >>> print(p.log_prob([3.0, 1.0]).round(6))
    -8.337877
    """

    __module__ = "numkern"
    _PARAMETERS = "loc", FACTOR, DIAGONAL

    def __init__(self, loc: Any, cov_factor: Any, cov_diag: Any) -> None:
        self._start({"loc": loc, FACTOR: cov_factor, DIAGONAL: cov_diag})

    @property
    def cov_factor(self) -> Any:
        """Of shape ``batch_shape + (d, rank)``."""
        return self._view("factor.root", 2)

    @property
    def cov_diag(self) -> Any:
        """Of shape ``batch_shape + (d,)``."""
        return self._view("factor.noise", 1)
