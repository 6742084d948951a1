"""Any call of an embedding op, or of a derivative, gives the right answer or the documented error."""

import functools

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import numkern as nk

from ..kit.embedding_reference import Bags, lookup
from .drawing import INDEX_DTYPES, Drawer, Values, assert_agrees, examples, floating, wide

SAMPLE = "per_sample_weights"


def draw_table(draw, shape):
    rows, columns = draw.choice([9, 1, 120]), draw.choice([5, 33, 1, 0, 16, 70])
    indices = draw.placed(np.array(draw.rng.integers(rows, size=shape), draw.choice(INDEX_DTYPES)))
    padding = draw.choice(range(-rows, rows)) if draw.one_in(2) else None
    options = {"indices": indices, "padding_idx": padding, "scale_grad_by_freq": draw.one_in(3)}
    faults = [(IndexError, {"padding_idx": rows}), (ValueError, {"weight": np.zeros(rows)})]
    if indices.size:
        faults.append((TypeError, {"indices": indices.astype(float)}))
        for bad in (-1, rows, 2**40):
            wrong = indices.astype(int)
            wrong.flat[draw.rng.integers(wrong.size)] = bad
            faults.append((IndexError, {"indices": wrong}))
    return {"weight": draw.numbers((rows, columns))}, options, faults


def draw_embedding(draw):
    point, options, faults = draw_table(draw, draw.shape(range(4), most=100))
    return point, options | {"zero_padding": not draw.one_in(3)}, faults


def draw_embedding_bag(draw):
    bags = draw.choice([3, 1, 11])
    ragged = draw.one_in(2)
    shape = (draw.choice([20, 0, 1, 1500]),) if ragged else (bags, draw.choice([4, 1, 140]))
    point, options, faults = draw_table(draw, shape)
    options["mode"] = draw.choice(["mean", "sum", "max"])
    if options["mode"] != "max" and draw.one_in(2):
        point[SAMPLE] = draw.numbers(shape)
    if ragged:
        offsets = np.append(0, np.sort(draw.rng.integers(shape[0] + 1, size=bags - 1)))
        options["offsets"] = draw.placed(offsets.astype(draw.choice(["i8", "i4", "u2"])), may_repeat=False)
        faults += [(ValueError, {"offsets": offsets + 1}), (ValueError, {"offsets": [0, shape[0] + 1]})]
    return point, options, [*faults, (ValueError, {"mode": "min"})]


def looked_up(weight, indices, padding_idx, zero_padding, **_):
    padded = zero_padding and padding_idx is not None and indices == padding_idx % len(weight)
    return np.where(np.expand_dims(padded, -1), 0, weight[indices])


def pooled(weight, indices, padding_idx, mode, offsets=None, per_sample_weights=None, **_):
    """Bag by bag, so that a NaN stays in its own."""
    rows, factors = (
        indices.ravel(),
        np.ones(indices.size) if per_sample_weights is None else per_sample_weights,
    )
    terms = weight[rows] * factors.reshape(-1, 1)
    kept = rows != (-1 if padding_idx is None else padding_idx % len(weight))
    bags = np.split(np.arange(rows.size), len(indices) if offsets is None else offsets[1:].astype(int))
    members = [terms[bag[kept[bag]]] for bag in bags]
    return np.array([getattr(np, mode if len(each) else "sum")(each, 0) for each in members])


def check_derivatives(draw, op, point, options, value):
    like, sparse = list(point.values()), draw.one_in(3)
    linear = nk.linearize(op, **point, **options, sparse=sparse, wrt=tuple(point))
    g, v = draw.direction(draw.broadcasting_to(value.shape)), tuple(draw.direction(x.shape) for x in like)
    jvp = draw.result(functools.partial(linear.jvp, v), value.shape, value.dtype)
    if sparse:
        vjp, hvp = ([table.toarray(), *rest] for table, *rest in (linear.vjp(g), linear.hvp(g, v)))
        draw.assert_unchanged()
    else:
        vjp = draw.results(functools.partial(linear.vjp, g), like)
        hvp = draw.results(functools.partial(linear.hvp, g, v), like)
        draw.assert_bad_directions_refused(linear, like, value.shape, value.dtype)
    if draw.values > Values.DROPPED or not options["indices"].size or not value.size:
        return  # the dense reference would spread a NaN everywhere
    shared = {name: option for name, option in (point | options).items() if name != "zero_padding"}
    maps, precision = (lookup if op is nk.embedding else Bags)(**shared), value.dtype
    g, size = np.broadcast_to(g, value.shape).reshape(-1, value.shape[-1]), np.sqrt(options["indices"].size)
    assert_agrees(jvp, maps.jvp(*v).reshape(value.shape), size, precision)
    mixed = maps.gradients(g, *v) if SAMPLE in point else [np.zeros(like[0].shape)]
    for got, want in [*zip(vjp, maps.gradients(g), strict=False), *zip(hvp, mixed, strict=True)]:
        assert_agrees(got, want, size, precision)


@pytest.mark.parametrize(
    ("op", "draw_call", "formula"),
    [(nk.embedding, draw_embedding, looked_up), (nk.embedding_bag, draw_embedding_bag, pooled)],
    ids=["embedding", "embedding_bag"],
)
@examples
@given(data=st.data())
def test_any_call(op, draw_call, formula, data):
    draw = Drawer(data)
    point, options, faults = draw_call(draw)
    note(f"{point=} {options=}")
    want = formula(**{name: wide(x) for name, x in point.items()}, **options)
    dtype = floating(np.result_type(*point.values()))
    value = draw.result(functools.partial(op, **point, **options), want.shape, dtype)
    if draw.values < Values.ANY_BITS:
        assert_agrees(value, want, np.sqrt(options["indices"].size))
    draw.assert_faults_refused(op, point | options, want.shape, dtype, faults)
    check_derivatives(draw, op, point, options, value)


@examples
@given(data=st.data())
def test_finite_where_the_exact_result_is(data):
    """Huge tables and cotangents, and infinite weights in bags that the cotangent leaves out."""
    draw = Drawer(data)
    rng, dtype, shape = draw.rng, draw.choice(["f4", "f8"]), (9, draw.choice([3, 20, 140]))
    huge, mode = np.finfo(dtype).max, draw.choice(["mean", "sum"])
    table, g, v = ((huge * rng.uniform(-0.5, 1, (9, 5))).astype(dtype) for _ in range(3))
    g /= draw.choice([1, huge])
    factors, v_factors = rng.uniform(-0.5, 1, (2, *shape)).astype(dtype)
    options = {"indices": rng.integers(9, size=shape), "mode": mode, "scale_grad_by_freq": draw.one_in(2)}
    want, sizes = (Bags(weight=f(table), per_sample_weights=f(factors), **options) for f in (np.array, abs))
    g[0] = 0

    def check(got, exact, size):
        assert np.isfinite(got[abs(exact) + 64 * np.finfo(dtype).eps * size < huge]).all()
        settled = 64 * np.finfo(dtype).eps * size < huge  # or rounding alone may overflow
        assert_agrees(got[settled], exact[settled], size[settled])

    linear = nk.linearize(
        nk.embedding_bag, weight=table, **{SAMPLE: factors}, **options, wrt=("weight", SAMPLE)
    )
    check(nk.embedding_bag(weight=table, per_sample_weights=factors, **options), want.value(), sizes.value())
    check(linear.jvp((v, v_factors)), want.jvp(v, v_factors), sizes.jvp(abs(v), abs(v_factors)))
    factors[0] = v_factors[0] = np.inf
    finite = np.where(np.isinf(v_factors), 0, v_factors)
    exact = *want.gradients(g), *want.gradients(g, v, finite)
    bounds = *sizes.gradients(abs(g)), *sizes.gradients(abs(g), abs(v), abs(finite))
    for each in zip((*linear.vjp(g), *linear.hvp(g, (v, v_factors))), exact, bounds, strict=True):
        check(*each)
