"""The ops by their definitions, in higher precision and with none of the kernels' methods.

Each takes arrays from `exact` (200 digits, for small cases) or `wide` (long double, for large ones).
Derivatives come from differences of these, so they owe nothing to a derived formula.
"""

import mpmath
import numpy as np
import pytest

mp = mpmath.mp.clone()
mp.dps = 200
STEP = mp.mpf(10) ** -50


def exact(x):
    return np.asarray(np.frompyfunc(mp.mpf, 1, 1)(np.asarray(x, np.float64).astype(object)), object)


def require_more_digits_than(x):
    """On Windows and on Apple's processors, a reference in long double cannot judge float64's last bits."""
    if np.finfo(np.longdouble).eps > 1e-18 and np.asarray(x).dtype.itemsize > 4:
        pytest.skip("long double is no wider than float64 here")


def wide(x):
    require_more_digits_than(x)
    return np.asarray(x).astype(np.longdouble)


def _elementwise(name):
    def function(x):
        x = np.asarray(x)
        with np.errstate(all="ignore"):
            return np.asarray(
                np.frompyfunc(getattr(mp, name), 1, 1)(x) if x.dtype == object else getattr(np, name)(x)
            )

    return function


exp, log, log1p, expm1 = map(_elementwise, ("exp", "log", "log1p", "expm1"))


def _sum(x, axis):
    """NumPy adds pairwise only along the last axis, and a plain long sum would use up the extra bits."""
    axes = tuple(range(x.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    last = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = np.ascontiguousarray(last).reshape(*last.shape[: x.ndim - len(axes)], -1)
    return np.expand_dims(np.asarray(rows.sum(-1), x.dtype), axes)


def log_softmax(x, axis=None):
    gaps = x - x.max(axis, keepdims=True)
    if x.dtype == object:  # has the digits to spare
        return gaps - log(_sum(exp(gaps), axis))
    ties = _sum((gaps == 0).astype(x.dtype), axis)
    return gaps - log1p(_sum(np.where(gaps == 0, 0, exp(gaps)), axis) + (ties - 1))


def softmax(x, axis=None):
    return exp(log_softmax(x, axis))


def logsumexp(a, axis=None, b=None, keepdims=False):
    if b is None:
        value = a.max(axis, keepdims=True) - log_softmax(a, axis).max(axis, keepdims=True)
    else:
        a, b = np.broadcast_arrays(a, b)
        peak = a.max(axis, keepdims=True)
        value = peak + log(_sum(b * exp(a - peak), axis))
    return value if keepdims else value.squeeze(axis)


def logmeanexp(a, axis=None):
    value = logsumexp(a, axis)
    return value - log(a.flat[0] * 0 + a.size // np.size(value))


def entropy_logits(x, axis=-1):
    log_p = log_softmax(x, axis)
    return -_sum(exp(log_p) * log_p, axis).squeeze(axis)


def log1mexp(x):
    return np.where(x > -1, log(-expm1(x)), log1p(-exp(x)))


def logdiffexp(a, b):
    return a + log1mexp(b - a)


def logcumsumexp(x, axis=0, reverse=False, exclusive=False):
    x = np.moveaxis(np.flip(x, axis) if reverse else x, axis, 0)
    if x.dtype == object:
        sums = log(np.cumsum(exp(x), 0))
    else:
        with np.errstate(invalid="ignore"):
            sums = np.logaddexp.accumulate(x, 0)
    if exclusive:
        sums = np.concatenate([np.full_like(sums[:1], -np.inf), sums[:-1]])
    return np.flip(np.moveaxis(sums, 0, axis), axis) if reverse else np.moveaxis(sums, 0, axis)


def kl_terms(input, target, log_target=False):
    return exp(target) * (target - input) if log_target else target * (log(target) - input)


def kl_div_logits(input, target, axis=-1, temperature=1):
    log_q, log_p = (log_softmax(x / temperature, axis) for x in np.broadcast_arrays(input, target))
    return _sum(kl_terms(log_q, log_p, True), axis).squeeze(axis)


class Linearization:
    """The exact derivatives of `f(**point)` by the arguments `wrt`, as tuples of float64 arrays."""

    def __init__(self, f, point, wrt, **options):
        self._f = lambda point: np.asarray(f(**point, **options), object)
        self._point, self._wrt = {name: exact(x) for name, x in point.items()}, wrt
        self.value = self._f(self._point).astype(float)

    def _along(self, f, point, direction):
        ends = [
            point | {name: point[name] + step * v for name, v in direction.items()} for step in (STEP, -STEP)
        ]
        return (f(ends[0]) - f(ends[1])) / (2 * STEP)

    def _gradient(self, f):
        def partial(name, index):
            unit = np.zeros(self._point[name].shape, int)
            unit[index] = 1
            return float(self._along(f, self._point, {name: unit.astype(object)}))

        shapes = {name: self._point[name].shape for name in self._wrt}
        return tuple(
            np.reshape([partial(name, i) for i in np.ndindex(shape)], shape) for name, shape in shapes.items()
        )

    def _jvp(self, point, v):
        return self._along(self._f, point, dict(zip(self._wrt, map(exact, v), strict=True)))

    def jvp(self, v):
        return np.asarray(self._jvp(self._point, v), object).astype(float)

    def vjp(self, g):
        return self._gradient(lambda point: np.sum(exact(g) * self._f(point)))

    def hvp(self, g, v):
        return self._gradient(lambda point: np.sum(exact(g) * self._jvp(point, v)))
