"""kalman_log_prob, kalman_filter and kalman_smooth."""

from __future__ import annotations

from .._formulas.state_space import kernels
from .._ir.typing import ArrayLike, UserArray
from .._op_types.batched.state_space import examples
from .._op_types.batched.state_space.op import KalmanOp


def kalman_log_prob(
    y: ArrayLike,
    transition: ArrayLike,
    transition_cov: ArrayLike,
    observation: ArrayLike,
    observation_cov: ArrayLike,
    initial_mean: ArrayLike,
    initial_cov: ArrayLike,
    *,
    transition_offset: ArrayLike | None = None,
    observation_offset: ArrayLike | None = None,
    time_varying: str | tuple[str, ...] = (),
    out: UserArray | None = None,
) -> UserArray:
    """Each step's log-density, given the earlier steps, in a linear Gaussian state-space model.

    Their sum is the log-likelihood. The state at the first step is ``N(initial_mean, initial_cov)``. The next
    is ``transition @ state + transition_offset`` plus noise of `transition_cov`, and ``y[t]`` is
    ``observation @ state + observation_offset`` plus noise of `observation_cov`. `linearize` gives `vjp` and
    `jvp` for every array.

    The arrays' leading axes are a batch, and broadcast together. A number stands for a vector or a matrix of
    one entry. The covariances may be singular or 0.

    Parameters
    ----------
    y
        Of shape ``(..., T, m)``, or ``(T,)`` for one measurement a step. NaN is a missing value.
    transition, transition_cov
        Of shape ``(..., d, d)``, for a state of `d` numbers.
    observation
        Of shape ``(..., m, d)``, or ``(d,)`` for one row.
    observation_cov
        Of shape ``(..., m, m)``.
    initial_mean, initial_cov
        Of shapes ``(..., d)`` and ``(..., d, d)``.
    transition_offset, observation_offset
        Of shapes ``(..., d)`` and ``(..., m)``. The default is zeros.
    time_varying
        The name, or a tuple of the names, of the arguments that have an axis of time just before their own
        axes. It is ``T`` long for the three of the observation, and ``T - 1`` for the three of the
        transition.
    out
        An array of the result's shape and dtype to store it in.

    Returns
    -------
    An array of shape ``(..., T)``. A step with nothing seen has 0.

    Raises
    ------
    ValueError
        If an array of the model is not finite, a covariance is not symmetric and positive semidefinite, or
        what is seen at a step has a singular predicted covariance.

    Examples
    --------
    A random walk that is measured with noise, where every variance is 1:

    >>> import numpy as np, numkern as nk
    >>> nk.kalman_log_prob([2.0, np.nan, 5.0], 1.0, 1.0, 1.0, 1.0, 0.0, 1.0).round(3)
    array([-2.266,  0.   , -3.831])
    """
    return _LOG_PROB.call(
        y,
        transition,
        transition_cov,
        observation,
        observation_cov,
        initial_mean,
        initial_cov,
        transition_offset,
        observation_offset,
        time_varying,
        out,
    )


def kalman_filter(
    y: ArrayLike,
    transition: ArrayLike,
    transition_cov: ArrayLike,
    observation: ArrayLike,
    observation_cov: ArrayLike,
    initial_mean: ArrayLike,
    initial_cov: ArrayLike,
    *,
    transition_offset: ArrayLike | None = None,
    observation_offset: ArrayLike | None = None,
    time_varying: str | tuple[str, ...] = (),
) -> tuple[UserArray, UserArray]:
    """The mean and covariance of each state, given the steps up to and including its own.

    The arguments are those of `kalman_log_prob`. Rows of NaN at the end of `y` make a forecast.

    Returns
    -------
    tuple
        The means and covariances, of shapes ``(..., T, d)`` and ``(..., T, d, d)``.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> mean, cov = nk.kalman_filter([2.0, np.nan, np.nan], 1.0, 1.0, 1.0, 1.0, 0.0, 1.0)
    >>> mean.ravel().round(3), cov.ravel().round(3)
    (array([1., 1., 1.]), array([0.5, 1.5, 2.5]))
    """
    means, covariances = _FILTER.call(
        y,
        transition,
        transition_cov,
        observation,
        observation_cov,
        initial_mean,
        initial_cov,
        transition_offset,
        observation_offset,
        time_varying,
    )
    return means, covariances


def kalman_smooth(
    y: ArrayLike,
    transition: ArrayLike,
    transition_cov: ArrayLike,
    observation: ArrayLike,
    observation_cov: ArrayLike,
    initial_mean: ArrayLike,
    initial_cov: ArrayLike,
    *,
    transition_offset: ArrayLike | None = None,
    observation_offset: ArrayLike | None = None,
    time_varying: str | tuple[str, ...] = (),
) -> tuple[UserArray, UserArray]:
    """The mean and covariance of each state, given all the steps.

    The arguments are those of `kalman_log_prob`.

    Returns
    -------
    tuple
        The means and covariances, of shapes ``(..., T, d)`` and ``(..., T, d, d)``.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> mean, cov = nk.kalman_smooth([2.0, np.nan, 5.0], 1.0, 1.0, 1.0, 1.0, 0.0, 1.0)
    >>> mean.ravel().round(3)
    array([1.571, 2.714, 3.857])
    """
    means, covariances = _SMOOTH.call(
        y,
        transition,
        transition_cov,
        observation,
        observation_cov,
        initial_mean,
        initial_cov,
        transition_offset,
        observation_offset,
        time_varying,
    )
    return means, covariances


_STATES = "(steps,states),(steps,states,states)"
_LOG_PROB = KalmanOp(
    kalman_log_prob, "(steps)", [examples.FIXED, examples.VARYING], kernels.log_prob, kernels.vjp, kernels.jvp
)
_FILTER = KalmanOp(kalman_filter, _STATES, [examples.FIXED], kernels.filtered)
_SMOOTH = KalmanOp(kalman_smooth, _STATES, [examples.FIXED], kernels.smoothed)
