"""The three public classes of Gaussian."""

from __future__ import annotations

import operator
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._dispatch import Arguments
from .._dispatch.arrays.axes import common_shape
from .._dispatch.plans.task import Shape
from .._ir.typing import ArrayLike, RngLike, ShapeLike, UserArray
from . import values
from .algebra import coordinates, linear, results
from .algebra.results import Batched
from .factors.dense import COVARIANCE, PRECISION, TRIL
from .factors.low_rank import DIAGONAL, FACTOR
from .fitting.fit import fitted_parameters
from .frozen import DiagonalProperties, Frozen, LowRankProperties
from .parameters import CORES, Parameters, one_matrix, singular_allowed
from .singular.factor import Degenerate, Origins
from .singular.stored import opens_old_pickles

G = TypeVar("G", bound="Gaussian")

# The attribute of a `Factored` that holds each public property.
_PATHS = {
    "loc": "loc",
    "variance": "factor.variance",
    "stddev": "factor.stddev",
    TRIL: "factor.tril",
    COVARIANCE: "factor.covariance",
    PRECISION: "factor.precision",
    FACTOR: "factor.root",
    DIAGONAL: "factor.noise",
}


class Gaussian(Frozen):
    """What the three classes share."""

    _PARAMETERS: ClassVar[tuple[str, ...]]  # the constructor's, in order
    _parameters: Parameters

    def _start(self, given: dict[str, Any], allow_singular: bool = False) -> None:
        parameters = Parameters(given, allow_singular)
        self._hold(parameters, parameters.batch)

    def _hold(self, parameters: Parameters, batch: Shape) -> None:
        vars(self).update(
            _parameters=parameters,
            _batch_shape=batch,
            _d=parameters.d,
            _allow_singular=parameters.allow_singular,
        )

    def _arguments(self) -> tuple[Any, ...]:
        arguments = self._parameters.arguments
        given = {name: arguments.give_view(array, array.shape) for name, array in arguments.arrays.items()}
        return tuple(map(given.get, self._PARAMETERS))

    def _origins(self) -> Origins:
        factor = self._parameters.own.factor
        return factor.origins if isinstance(factor, Degenerate) else {}

    def _with_origins(self: G, origins: Origins) -> G:
        return _made(
            type(self), results.from_origins(values.own_call(self._parameters, self._batch_shape), origins)
        )

    def __repr__(self) -> str:
        return self._described(self._parameters.dtype)

    def expand(self: G, batch_shape: ShapeLike) -> G:
        """The same distributions, broadcast to `batch_shape`. Nothing is copied or factored."""
        return self._replaced(_batch_shape=values.expanded_shape(self._batch_shape, batch_shape))

    def log_prob(self, value: ArrayLike) -> UserArray:
        """The log density at points of shape ``(..., d)``, whose other axes broadcast with the batch."""
        return values.evaluated_log_prob(self._parameters, self._batch_shape, value)

    def entropy(self) -> UserArray:
        """The differential entropy in nats, of shape `batch_shape`."""
        return values.entropy(self._parameters, values.own_call(self._parameters, self._batch_shape))

    def rsample(
        self, sample_shape: ShapeLike = (), *, rng: RngLike = None, noise: ArrayLike | None = None
    ) -> UserArray:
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
        call = values.sample_call(self._parameters, self._batch_shape, sample_shape, rng, noise)
        return values.sample(self._parameters, call)

    sample = rsample

    def marginal(self: G, indices: ArrayLike) -> G:
        """The Gaussian of the coordinates `indices`, in that order. It is of the same class.

        `indices` are 1-D and distinct, and negative ones count from the end.

        Examples
        --------
        >>> import numkern as nk
        >>> nk.DiagonalNormal([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]).marginal([-1, 0]).variance
        array([6., 4.])
        """
        return _made(type(self), coordinates.marginal(self._batched(), indices))

    def condition(self: G, indices: ArrayLike, value: ArrayLike) -> G:
        """The Gaussian of the other coordinates, in order, given that those at `indices` equal `value`.

        `value` has the shape ``(..., len(indices))``, and its other axes broadcast with the batch. The
        covariance is updated once for all the values. The result is of the same class.

        Examples
        --------
        >>> import numkern as nk
        >>> given = nk.MultivariateNormal([1.0, 2.0], [[2.0, 1.0], [1.0, 4.0]]).condition([1], [6.0])
        >>> given.mean.round(6), given.variance.round(6)
        (array([2.]), array([1.75]))
        """
        return _made(type(self), coordinates.condition(self._batched(), indices, value))

    def transform(self, matrix: ArrayLike, error: Gaussian | None = None) -> MultivariateNormal:
        """The Gaussian of ``matrix @ x + e``, where `x` follows this one: a Kalman filter's prediction.

        Parameters
        ----------
        matrix
            Of shape ``(..., m, d)``. A 1-D one is one row.
        error
            The Gaussian of `e`, of any class, with `m` coordinates. Its mean is added too. Without one the
            result may be singular, and then behaves as with ``allow_singular=True``.

        Examples
        --------
        >>> import numkern as nk
        >>> total = nk.DiagonalNormal([1.0, 2.0], [9.0, 16.0]).transform([[1.0, 1.0]])
        >>> total.mean, total.stddev
        (array([3.]), array([5.]))
        """
        return _made(MultivariateNormal, linear.transform(self._batched(), matrix, _as_error(error)))

    def observe(
        self, matrix: ArrayLike, error: Gaussian | None, value: ArrayLike
    ) -> tuple[MultivariateNormal, UserArray]:
        """Bayes' rule once ``matrix @ x + e`` is seen to be `value`: a Kalman filter's update.

        `matrix` and `error` are as in `transform`, and `value` has the shape ``(..., m)``, or is a number.

        Returns
        -------
        posterior
            The Gaussian of `x` given `value`. It stays positive definite however precise the measurement.
        log_evidence
            The log density of `value` under ``transform(matrix, error)``.

        Examples
        --------
        >>> import numkern as nk
        >>> prior, error = nk.DiagonalNormal([0.0], [3.0]), nk.DiagonalNormal([0.0], [1.0])
        >>> posterior, log_evidence = prior.observe([[1.0]], error, [2.0])
        >>> posterior.mean.round(6), posterior.variance.round(6), float(log_evidence.round(6))
        (array([1.5]), array([0.75]), -2.112086)
        """
        posterior, log_evidence = linear.observe(self._batched(), matrix, _as_error(error), value)
        return _made(MultivariateNormal, posterior), log_evidence

    def _batched(self) -> Batched:
        return Batched(self._parameters, self._batch_shape)

    def _rank(self) -> UserArray:
        arguments, rank = self._parameters.arguments, self._parameters.own.factor.rank
        ranks = arguments.device.upload(np.array(rank, np.int64)) if isinstance(rank, int) else rank
        return arguments.give_view(ranks, self._batch_shape)

    def _property(self, name: str) -> UserArray:
        if name == "rank":
            return self._rank()
        parameters, core_ndim = self._parameters, len(CORES[name])
        with parameters.arguments.device.computing():
            array = operator.attrgetter(_PATHS[name])(parameters.own).astype(parameters.dtype, copy=False)
        return parameters.arguments.give_view(array, self._batch_shape + array.shape[-core_ndim:])


def _made(cls: type[G], result: Batched) -> G:
    gaussian = cls.__new__(cls)
    gaussian._hold(*result)
    return gaussian


def from_origins(loc: UserArray, origins: Origins) -> MultivariateNormal:
    """A result of the algebra from its parts on the host, which Dask and compiled code keep apart."""
    batch = common_shape(loc.shape[:-1], origins["root"].shape[:-2])
    call = values.CheckedCall(Arguments({"loc": loc}, ("loc",)), loc.dtype, batch)
    return _made(MultivariateNormal, results.from_origins(call, origins))


def _as_error(error: Any) -> Batched | None:
    if error is None or isinstance(error, Gaussian):
        return None if error is None else error._batched()
    found = f"one of {type(error).__module__}" if isinstance(error, Frozen) else type(error).__name__
    raise TypeError(f"error must be one of numkern's own Gaussians, or None, not {found}")


class MultivariateNormal(Gaussian):
    """A batch of Gaussians with full covariances. It is immutable, and can be pickled.

    Give exactly one of the matrices. It is factored once, at the shape it is given in.

    Parameters
    ----------
    loc
        The means, of shape ``(..., d)``.
    covariance_matrix, precision_matrix
        Symmetric and positive definite, of shape ``(..., d, d)``. The two triangles are averaged. One that
        is singular to within rounding is refused. A 0-d matrix, like a 0-d `loc`, stands for ``d = 1``.
    scale_tril
        The covariance's Cholesky factor: lower triangular, with a positive diagonal.
    allow_singular
        Accept a `covariance_matrix` that is only semidefinite. The Gaussian then lives on a subspace of
        `rank` dimensions, and `log_prob` is the density there and ``-inf`` off it. If any rank is short,
        there is no `precision_matrix`, `scale_tril`, KL divergence or gradient for the matrix.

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

    @opens_old_pickles
    def __init__(
        self,
        loc: ArrayLike,
        covariance_matrix: ArrayLike | None = None,
        precision_matrix: ArrayLike | None = None,
        scale_tril: ArrayLike | None = None,
        *,
        allow_singular: bool = False,
    ) -> None:
        given = one_matrix(covariance_matrix, precision_matrix, scale_tril)
        self._start({"loc": loc, **given}, singular_allowed(allow_singular, given))

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None, *, ridge: float = 0.0) -> MultivariateNormal:
        """The maximum-likelihood Gaussian of the points along the first axis. It is built from `scale_tril`.

        The covariance is divided by the total weight, and stays accurate far from the origin.

        Parameters
        ----------
        x
            The points, of shape ``(n, ..., d)``.
        weights
            Not negative, of shape ``(n, ...)``. The middle axes broadcast with those of `x`, so a mixture's
            M step is ``fit(x[:, None], responsibilities)``. A point of weight 0 is dropped, even NaN.
        ridge
            Added to each variance. Without one, a singular result or a total weight of 0 raises `ValueError`.
            With one, a Gaussian that has no weight has a mean of 0.

        Examples
        --------
        >>> import numkern as nk
        >>> fitted = nk.MultivariateNormal.fit([[0.0, 0.0], [2.0, 0.0], [0.0, 2.0]], [2, 1, 1])
        >>> fitted.mean, fitted.covariance_matrix.round(2).tolist()
        (array([0.5, 0.5]), [[0.75, -0.25], [-0.25, 0.75]])
        """
        loc, tril = fitted_parameters(x, weights, ridge, full=True)
        return cls(loc, scale_tril=tril)


class LowRankMultivariateNormal(Gaussian, LowRankProperties):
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

    def __init__(self, loc: ArrayLike, cov_factor: ArrayLike, cov_diag: ArrayLike) -> None:
        self._start({"loc": loc, FACTOR: cov_factor, DIAGONAL: cov_diag})


class DiagonalNormal(Gaussian, DiagonalProperties):
    """A batch of Gaussians with covariance ``diag(cov_diag)``. It is immutable, and can be pickled.

    Only its three matrix properties, and a KL divergence with a full Gaussian, cost ``d * d`` time or memory.

    Parameters
    ----------
    loc
        The means, of shape ``(..., d)``.
    cov_diag
        The variances, not the standard deviations: positive, of shape ``(..., d)``.

    Examples
    --------
    >>> import numkern as nk
    >>> print(nk.DiagonalNormal([1e9, 0.0], [1.0, 4.0]).log_prob([1e9 + 1, 2.0]).round(6))
    -3.531024
    """

    __module__ = "numkern"
    _PARAMETERS = "loc", DIAGONAL

    def __init__(self, loc: ArrayLike, cov_diag: ArrayLike) -> None:
        self._start({"loc": loc, DIAGONAL: cov_diag})

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None, *, ridge: float = 0.0) -> DiagonalNormal:
        """As `MultivariateNormal.fit`, with only the variances."""
        return cls(*fitted_parameters(x, weights, ridge, full=False))
