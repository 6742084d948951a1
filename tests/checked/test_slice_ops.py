"""Any call of an op on slices, or of a derivative, gives the right answer or the documented error."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st
from numpy.exceptions import AxisError

import numkern as nk

from ..kit import reference
from . import contract
from .drawing import Drawer, Values, assert_agrees, examples, floating, wide, working_eps

# Central differences in long double: the step, and the error that it leaves in a second derivative.
STEP, NOISE = 2e-5, 1e-7


def draw_masked(draw, main="x"):
    shape = draw.shape()
    options = {"axis": draw.axes(len(shape))} | ({"where": draw.mask(shape)} if draw.one_in(3) else {})
    return {main: draw.logits(shape)}, options, [(TypeError, {"where": np.ones(())})]


def with_bias_or_groups(draw, point, options, faults):
    shape, axis = next(iter(point.values())).shape, options["axis"]
    if draw.one_in(3):
        point["bias"] = draw.logits(draw.broadcasting_to(shape))
    if "b" not in point and isinstance(axis, int) and shape[axis] and draw.one_in(2):
        labels = draw.rng.zipf(1.5, shape[axis]) % draw.choice([1, 3, 40])
        options["groups"] = np.sort(labels) if draw.one_in(2) else labels
    return point, options, faults


def draw_softmax(draw):
    return with_bias_or_groups(draw, *draw_masked(draw))


def draw_logsumexp(draw, weighted=True):
    point, options, faults = draw_masked(draw, "a")
    if weighted and draw.one_in(2):
        point["b"] = draw.weights(draw.broadcasting_to(point["a"].shape))
    return with_bias_or_groups(draw, point, options | {"keepdims": draw.one_in(2)}, faults)


def draw_logcumsumexp(draw):
    shape = draw.shape(range(1, 5))
    axis = None if len(shape) == 1 and draw.one_in(2) else draw.choice(range(-len(shape), len(shape)))
    options = {"axis": axis, "reverse": draw.one_in(2), "exclusive": draw.one_in(2)}
    options |= {"where": draw.mask(shape)} if draw.one_in(3) else {}
    no_axis = {"x": np.zeros((2, 2)), "axis": None, "bias": None, "where": None}
    return with_bias_or_groups(draw, {"x": draw.logits(shape)}, options, [(ValueError, no_axis)])


def _two_shapes(draw, ranks):
    shape = draw.shape(ranks)
    return (shape, draw.broadcasting_to(shape))[:: draw.choice([1, -1])], len(shape)


_MISMATCH = ValueError, {"input": np.zeros((2,) * 4), "target": np.zeros((3,) * 4)}


def draw_kl_div(draw):
    (first, second), rank = _two_shapes(draw, range(5))
    reduction, log_target = draw.choice(["sum", "none", "mean", "batchmean"]), draw.one_in(2)
    point = {"input": draw.logits(first), "target": (draw.logits if log_target else draw.weights)(second)}
    axis = draw.axes(rank) if reduction in ("sum", "mean") else None
    options = {"reduction": reduction, "log_target": log_target, "axis": axis}
    return point, options, [_MISMATCH, (ValueError, {"reduction": "total"})]


def draw_kl_div_logits(draw):
    (first, second), rank = _two_shapes(draw, range(1, 5))
    options = {"axis": draw.axes(rank), "temperature": draw.choice([1.0, 0.7, 3]), "keepdims": draw.one_in(2)}
    point = {"input": draw.logits(first), "target": draw.logits(second)}
    return point, options, [_MISMATCH, (ValueError, {"temperature": 0})]


DRAWS = {
    "logsumexp": draw_logsumexp,
    "logmeanexp": functools.partial(draw_logsumexp, weighted=False),
    "entropy_logits": draw_masked,
    "softmax": draw_softmax,
    "log_softmax": draw_softmax,
    "logcumsumexp": draw_logcumsumexp,
    "kl_div": draw_kl_div,
    "kl_div_logits": draw_kl_div_logits,
}


def size_of_terms(name, point, options):
    """What the rounding errors of the value are relative to, beside the value itself."""
    if name == "kl_div":
        p = np.exp(point["target"]) if options["log_target"] else point["target"]
        lowered = -np.abs(point["input"]) - 10  # under log(p), so that no terms cancel
        return np.nan_to_num(contract.kl_div(lowered, p, **options | {"log_target": False}))
    if "b" in point:  # weights of both signs may cancel
        signed, unsigned = (
            contract.weighted_sums(**point | {"b": b}, **options)[1] for b in (point["b"], np.abs(point["b"]))
        )
        return np.nan_to_num(unsigned / np.abs(signed), nan=1)
    return 1


def assert_projects_to(want, gradient, direction, size, precision):
    """`sum(gradient * direction)` is `sum(want)`, within roundings that add up at random."""
    terms, info = wide(gradient) * direction, ml_dtypes.finfo(gradient.dtype)
    if gradient.dtype == np.float16 and np.isinf(terms).any():
        return  # a sum over broadcast axes may not fit
    norm = np.linalg.norm(terms)
    stored = float(info.eps) * norm + float(info.smallest_subnormal) * np.sqrt(terms.size)
    computed = (64 * working_eps(gradient.dtype, precision) + NOISE) * (norm + np.linalg.norm(size))
    assert abs(terms.sum() - want.sum()) <= 4 * stored + computed


def check_derivatives(draw, linear, f, point, value):
    live, like = np.isfinite(f(*map(wide, point.values()))), list(point.values())
    g = draw.direction(draw.broadcasting_to(value.shape))
    # Small entries may be weights or probabilities, which must keep their sign.
    scales = [np.nan_to_num(np.minimum(np.abs(wide(x)), 1)) for x in like]
    v = tuple(draw.direction(scale.shape, scale) for scale in scales)
    jvp = draw.result(functools.partial(linear.jvp, v), value.shape, value.dtype)
    vjp = draw.results(functools.partial(linear.vjp, g), like)
    hvp = draw.results(functools.partial(linear.hvp, g, v), like)
    draw.assert_bad_directions_refused(linear, like, value.shape, value.dtype)
    if draw.values > Values.DROPPED or (value == np.inf).any():
        return  # differences say nothing here, and the ops' own tests have the rules
    if "b" in point and not live.all():
        return  # where a slice's weights are all 0, the slope along them is infinite
    precision = np.promote_types(value.dtype, np.float32)

    def slope(w, shift=0):
        ends = (
            f(*(wide(x) + shift * wide(dv) + step * dw for x, dv, dw in zip(like, v, w, strict=True)))
            for step in (STEP, -STEP)
        )
        return np.where(live, np.subtract(*ends) / (2 * STEP), 0)

    size = np.asarray(1 + np.abs(np.where(live, wide(value), 0)))
    assert_agrees(jvp, slope(list(map(wide, v))), size, precision, NOISE)
    for k, scale in enumerate(scales):  # each gradient by a random projection
        w = [draw.rng.uniform(-1, 1, x.shape) * scales[j] * (j == k) for j, x in enumerate(like)]
        for got, want in (vjp[k], slope(w)), (hvp[k], (slope(w, STEP) - slope(w, -STEP)) / (2 * STEP)):
            assert_projects_to(
                wide(g) * want, np.where(scale == 0, got.dtype.type(0), got), w[k], size[live], precision
            )


@pytest.mark.parametrize("name", DRAWS)
@examples
@given(data=st.data())
def test_any_call(name, data):
    reference.wide(0.0)  # skips where long double is no wider
    draw, op = Drawer(data), getattr(nk, name)
    point, options, faults = DRAWS[name](draw)
    note(f"{point=} {options=}")

    def f(*arrays):
        exact = getattr(contract, name)
        if "groups" in options:
            exact = functools.partial(contract.by_group, exact, reduces="a" in point)
        return np.asarray(exact(**dict(zip(point, arrays, strict=True)), **options))

    widened = {key: wide(x) for key, x in point.items()}
    want, dtype = f(*widened.values()), floating(np.result_type(*point.values()))
    value = draw.result(functools.partial(op, **point, **options), want.shape, dtype)
    if draw.values < Values.ANY_BITS:
        assert_agrees(value, want, size_of_terms(name, widened, options))
    bad_axis = {"axis": 4} | ({"reduction": "sum"} if name == "kl_div" else {})
    draw.assert_faults_refused(op, point | options, want.shape, dtype, [*faults, (AxisError, bad_axis)])
    check_derivatives(
        draw, nk.linearize(op, **point, **options, wrt=tuple(point)), f, point, np.asarray(value)
    )
