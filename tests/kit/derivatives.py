"""One check of any op's derivatives to second order, by random projections of finite differences."""

import functools

import numpy as np

import numkern as nk

STEP, TOLERANCE = 1e-3, 1e-7


def _slope(f):
    """The derivative at 0, to fourth order."""
    return (8 * (f(STEP) - f(-STEP)) - (f(2 * STEP) - f(-2 * STEP))) / (12 * STEP)


def _assert_same_sum(name, left, right):
    left, right = (np.concatenate([np.ravel(terms) for terms in side]) for side in (left, right))
    scale = np.sqrt(np.sum(left**2) + np.sum(right**2))
    assert abs(left.sum() - right.sum()) <= TOLERANCE * scale + 1e-11, (
        f"{name}: {left.sum()} != {right.sum()}"
    )


def check_derivatives(linearize, point, seed=0, nearby=None):
    """`linearize(point)` gives an object like `Linearization`, with tuples in the order of `point`.

    `point` is a dict of float64 arrays. Results at `-inf` are left out. The differences are taken by
    `nearby`, if given, in place of `linearize`.
    """
    rng = np.random.default_rng(seed)
    linear = linearize(point)
    live = np.isfinite(linear.value)
    g = rng.standard_normal(live.shape)
    # Small entries may be weights or probabilities, which must stay positive.
    v, w = (
        [rng.standard_normal(x.shape) * np.minimum(np.abs(x), 1) for x in point.values()] for _ in range(2)
    )

    @functools.cache
    def moved(step):
        return (nearby or linearize)(
            {name: x + step * dx for (name, x), dx in zip(point.items(), v, strict=True)}
        )

    def paired(gradients, directions):
        assert [np.shape(each) for each in gradients] == [x.shape for x in point.values()]
        return [gradient * direction for gradient, direction in zip(gradients, directions, strict=True)]

    forward = [g * linear.jvp(tuple(v))]
    _assert_same_sum("jvp", forward, [g * _slope(lambda step: np.where(live, moved(step).value, 0))])
    _assert_same_sum("vjp", paired(linear.vjp(g), v), forward)
    slopes = _slope(lambda step: np.concatenate([np.ravel(each) for each in paired(moved(step).vjp(g), w)]))
    _assert_same_sum("hvp", paired(linear.hvp(g, tuple(v)), w), [slopes])


def check_vjp(linearize, point, allowed, nearby):
    """For an op with no other derivative, one argument at a time.

    `allowed(name, direction)` is the part of a direction that keeps that argument valid.
    """
    rng = np.random.default_rng(0)
    linear = linearize(point)
    g = rng.standard_normal(np.shape(linear.value))
    for (name, x), gradient in zip(point.items(), linear.vjp(g), strict=True):
        np.testing.assert_array_equal(gradient, allowed(name, gradient), strict=True)
        assert gradient.shape == x.shape
        v = allowed(name, rng.standard_normal(x.shape)) / np.sqrt(x.shape[-1])
        slope = _slope(lambda step, name=name, x=x, v=v: nearby(point | {name: x + step * v}).value)
        _assert_same_sum(f"vjp for {name}", [gradient * v], [g * slope])


def check_op(device, op, point, **options):
    """Check an op's derivatives on a device by all of `point`, against differences taken on the CPU."""

    def by(linearize):
        return lambda point: linearize(op, **point, **options, wrt=tuple(point))

    check_derivatives(by(device.linearize), point, nearby=by(nk.linearize))


def all_derivatives(linear, g, v):
    return *linear.vjp(g), linear.jvp(v), *linear.hvp(g, v)
