"""Values of logsumexp, softmax and log_softmax, on each device."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_accurate, assert_close
from ..kit.devices import Cpu
from ..kit.reference import wide

OPS = ["logsumexp", "softmax", "log_softmax"]

# Short and long rows, a strided axis, one huge vector and scattered axes: every tiling and launch shape.
SLICINGS = [
    ((1,), 0),
    ((301, 3), 1),
    ((70, 12), 1),
    ((37, 101), 1),
    ((9, 1000), 1),
    ((3, 4001), 1),
    ((2, 9000), 1),
    ((70_001,), None),
    ((2, 34_000), 1),
    ((5, 300), 0),
    ((200, 67), 0),
    ((40, 512), 0),
    ((6000, 3), 0),
    ((700, 40), 0),
    ((6, 50, 7), 1),
    ((40, 3, 2), 1),
    ((9, 8, 70), (0, 2)),
    ((60, 4, 3), (0, 2)),
]


def assert_op_accurate(device, op, x, axis):
    logs = reference.log_softmax(wide(x), axis)
    weights, size = reference.exp(logs), np.where(np.isfinite(x), np.abs(wide(x)), 0)
    mean = (weights * size).sum(axis, keepdims=True)
    # At a dominant entry `mean - weights * size` would cancel, even in long double.
    others = np.where(
        weights > 0.5,
        np.where(weights > 0.5, 0, weights * size).sum(axis, keepdims=True),
        mean - weights * size,
    )
    per_log = -reference.expm1(logs) * size + others
    want, sensitivity = {
        "logsumexp": (reference.logsumexp(wide(x), axis), mean.squeeze(axis)),
        "softmax": (weights, weights * per_log),
        "log_softmax": (logs, per_log),
    }[op]
    got = device.call(getattr(nk, op), x, axis)
    assert got.dtype == x.dtype
    assert_accurate(got, want, sensitivity)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("shape", "axis"), SLICINGS, ids=str)
def test_accuracy(device, op, shape, axis, dtype, rng):
    for scale in (0.01, 30):
        assert_op_accurate(device, op, (scale * rng.standard_normal(shape)).astype(dtype), axis)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("pattern", ["equal", "ramp", "one dominant", "far from zero"])
def test_long_sums_do_not_stall(device, op, axis, pattern, dtype):
    n = 30_000 if axis else 5000
    row = {
        "equal": np.r_[0, np.full(n - 1, -0.1)],
        "ramp": np.linspace(-0.1, 0, n),
        "one dominant": np.where(np.arange(n) == 1234, 0, -40.0),
        "far from zero": np.linspace(-1e9, -1e9 + 500, n),
    }[pattern].astype(dtype)
    assert_op_accurate(device, op, np.stack([row] * (16 if axis == 0 else 1), 1 - axis), axis)


def test_millions_of_terms(dtype, rng):
    x = (0.01 * rng.standard_normal(5_000_000)).astype(dtype)
    assert_accurate(nk.softmax(x), reference.softmax(wide(x)))


SPECIAL = [
    # slice, logsumexp, softmax
    ([-inf, -inf, -inf], -inf, [0, 0, 0]),
    ([2, -inf, 2], 2 + log(2), [0.5, 0, 0.5]),
    ([1, inf, -inf], inf, [0, 1, 0]),
    ([inf, 3e38, inf], inf, [0.5, 0, 0.5]),
    ([nan, 1, -inf], nan, [nan, nan, 0]),
    ([-inf, nan, -inf], nan, [0, nan, 0]),
    ([inf, 1, nan], nan, [nan, nan, nan]),
    ([nan, nan, nan], nan, [nan, nan, nan]),
]


@pytest.mark.parametrize(
    ("gap", "order"), [(1, "C"), (16, "C"), (512, "C"), (3000, "C"), (1, "F"), (200, "F")]
)
def test_infinities_and_nan(device, gap, order, dtype):
    """The three entries lie `gap` apart among -inf: in one vector, in one lane, and in separate blocks."""
    slices, values, weights = (np.array(column * 2, dtype) for column in zip(*SPECIAL, strict=True))
    x, want = np.full((len(slices), 3 * gap), -inf, dtype, order), np.zeros((len(slices), 3 * gap))
    x[:, ::gap], want[:, ::gap] = slices, weights
    assert_allclose(device.call(nk.logsumexp, x, 1), values, 1e-6)
    assert_allclose(device.call(nk.logsumexp, x, 1, np.ones(1, dtype)), values, 1e-6)
    assert_array_equal(device.call(nk.softmax, x, 1), want)
    with np.errstate(divide="ignore"):
        assert_allclose(device.call(nk.log_softmax, x, 1), log(want), 1e-6)


def test_the_ends_of_the_range(device, dtype):
    top = np.finfo(dtype).max
    x = np.array([[top, top], [-top, -top], [-top, top], [-top, -inf]], dtype)
    assert_array_equal(device.call(nk.logsumexp, x, 1), [top, -top, top, -top])
    assert_array_equal(device.call(nk.softmax, x, 1), [[0.5, 0.5], [0.5, 0.5], [0, 1], [1, 0]])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("axis", [None, 1, 2, (0, 1)], ids=str)
@pytest.mark.parametrize("mask_shape", [(5, 6, 70), (70,), (5, 1, 70), (6, 1), ()], ids=str)
def test_where_drops_entries(device, op, axis, mask_shape, rng):
    x, where = rng.standard_normal((5, 6, 70)).astype("f4"), np.asarray(rng.random(mask_shape) < 0.6)
    got = device.call(getattr(nk, op), np.where(where, x, np.float32(nan)), axis, where=where)
    assert_close(got, getattr(nk, op)(np.where(where, x, -inf).astype(float), axis))


@pytest.mark.parametrize("op", OPS)
def test_every_kind_of_array(kind, op, rng):
    x = rng.standard_normal((7, 20, 53))
    for axis in (None, 0, 1, 2, (0, 2)):
        assert_close(kind.get(getattr(nk, op)(kind.put(x), axis)), getattr(scipy.special, op)(x, axis))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["logsumexp", "softmax"])
def test_half_precision_is_computed_in_float32(device, op, half, rng):
    for shape, axis in [((3, 4000), 1), ((30, 13), 1), ((50, 20), 0)]:
        x = rng.standard_normal(shape).astype(half)
        got = device.call(getattr(nk, op), x, axis)
        assert got.dtype == half
        assert_accurate(got, getattr(reference, op)(wide(x.astype("f4")), axis), multiple=0.51)


@pytest.mark.parametrize("integer", ["?", "u1", "i8"])
def test_integers_become_float64(device, integer):
    x = np.array([[0, 1, 1], [1, 0, 0]], integer)
    assert_accurate(device.call(nk.softmax, x, 1), reference.softmax(wide(x.astype("f4")), 1))


def test_empty_and_scalar_input(device):
    assert_array_equal(device.call(nk.logsumexp, np.empty((2, 0)), 1), [-inf, -inf], strict=True)
    assert_array_equal(device.call(nk.logsumexp, np.empty((0, 40)), 0, np.ones(40)), [-inf] * 40, strict=True)
    assert device.call(nk.logsumexp, np.empty((0, 3)), 1).shape == (0,)
    assert device.call(nk.softmax, np.empty((2, 0)), 1).shape == (2, 0)
    assert device.call(nk.logsumexp, np.array(3.0)) == 3
    assert device.call(nk.softmax, np.array(3.0), -1) == 1
    assert_array_equal(device.call(nk.logsumexp, np.array([1.0, 2]), ()), [1, 2])


class TestWeights:
    @pytest.mark.parametrize(("shape", "axis"), SLICINGS, ids=str)
    def test_accuracy(self, device, shape, axis, dtype, rng):
        a = (5 * rng.standard_normal(shape)).astype(dtype)
        for b_shape in (shape, shape[-1:], (shape[0],) + (1,) * (len(shape) - 1)):
            b = rng.uniform(0.1, 9, b_shape).astype(dtype)
            size = (reference.softmax(wide(a) + log(wide(b)), axis) * np.abs(a)).sum(axis)
            assert_accurate(
                device.call(nk.logsumexp, a, axis, b), reference.logsumexp(wide(a), axis, wide(b)), size + 1
            )

    @pytest.mark.parametrize("gap", [1, 20_000])
    def test_weights_of_any_size(self, device, gap, dtype):
        top, tiny = np.finfo(dtype).max, np.finfo(dtype).tiny
        pairs = np.array([[0, 0], [0, 0], [0, 1.5 * log(tiny)], [0, -40], [3, 2]], dtype)
        weights = np.array([[top, top], [tiny / 8, tiny / 4], [tiny, top], [1, 1], [tiny, tiny]], dtype)
        a, b = np.full((5, 2 * gap), -inf, dtype), np.ones((5, 2 * gap), dtype)
        a[:, ::gap], b[:, ::gap] = pairs, weights
        want = reference.logsumexp(reference.exact(pairs), 1, reference.exact(weights)).astype(float)
        for row in range(5):  # one at a time, so that none sends its neighbours down the careful path
            assert_accurate(
                device.call(nk.logsumexp, a[row], 0, b[row]), want[row], pairs[row, 1] * (row != 3), 16
            )

    def test_zero_drops_an_entry(self, device):
        a = np.array([[nan, 1], [inf, 1], [1e9, 1], [1, 2], [-inf, 1]])
        b = np.array([[0, 2], [0, 2], [0, 2], [0, 0], [nan, 2]])
        for row, want in enumerate([1 + log(2)] * 3 + [-inf, 1 + log(2)]):
            assert_allclose(device.call(nk.logsumexp, a[row], 0, b[row]), want, 1e-15)

    def test_signs(self, device):
        a = np.array([[0, 0, -inf], [1, 1, -40], [0, 0, -inf], [inf, 0, 0], [inf, inf, 0], [nan, 0, 0]])
        b = np.array([[1, -3, 1], [1, -1, 1], [1, -1, 1], [-1, 1, 1], [1, -1, 1], [1.0, 1, 1]])
        value, sign = device.call(nk.logsumexp, a, 1, b, return_sign=True)
        assert_allclose(value, [log(2), -40, -inf, inf, nan, nan], 1e-15)
        assert_array_equal(sign, [-1, 1, 0, -1, nan, nan])
        assert_allclose(device.call(nk.logsumexp, a, 1, b), [nan, -40, -inf, nan, nan, nan], 1e-15)

    def test_sign_without_weights(self, device):
        a = np.array([[0, 0], [-inf, -inf], [nan, 0], [inf, 0]])
        assert_array_equal(device.call(nk.logsumexp, a, 1, return_sign=True)[1], [1, 0, nan, 1])

    def test_weights_can_widen_the_input(self, device, rng):
        a, b = rng.standard_normal((4, 1, 6)), rng.random((5, 1))
        for axis in (None, 1, (0, 2)):
            assert_close(
                device.call(nk.logsumexp, a, axis, b, True), scipy.special.logsumexp(a, axis, b, True)
            )


class TestComplex:
    @pytest.mark.parametrize("op", OPS)
    @pytest.mark.parametrize("axis", [None, 0, (0, 2)], ids=str)
    def test_agrees_with_scipy(self, op, axis, rng):
        z = rng.standard_normal((3, 4, 5)) + 4j * rng.standard_normal((3, 4, 5))
        got, want = getattr(nk, op)(z, axis), getattr(scipy.special, op)(z, axis)
        assert_allclose(*((np.exp(got), np.exp(want)) if op == "log_softmax" else (got, want)), 1e-12)
        assert getattr(nk, op)(z.astype("c8"), axis).dtype == "c8"

    def test_weights_sign_and_where(self, rng):
        z, b, where = (
            rng.standard_normal(9) * (1 + 2j),
            rng.standard_normal(9) * (2 - 1j),
            rng.random(9) < 0.7,
        )
        value, sign = nk.logsumexp(z, b=b, where=where, return_sign=True)
        assert value.dtype == "f8"
        assert_allclose(sign * np.exp(value), np.sum(b * np.exp(z), where=where), 1e-13)

    def test_infinite_and_empty_sums(self):
        z = np.array([[complex(inf, 2), 1], [complex(-inf, 1), -inf], [nan, 1j]])
        assert_allclose(nk.logsumexp(z, 1), scipy.special.logsumexp(z, 1))
        assert nk.logsumexp(np.empty(0, complex)) == -inf

    def test_result_near_zero(self):
        assert_allclose(nk.logsumexp([0, -40 + 1j]), np.exp(-40 + 1j), 1e-14)


@st.composite
def slicings(draw):
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=4, max_side=19))
    axis = draw(st.none() | hnp.valid_tuple_axes(len(shape), min_size=1))
    values = st.floats(-80, 80, width=32) | st.sampled_from([0.0, -1e9, 2.0**-100])
    x = draw(hnp.arrays(draw(st.sampled_from(["f4", "f8"])), shape, elements=values))
    order = draw(st.permutations(range(len(shape))))
    return x.transpose(order).copy().transpose(np.argsort(order)), axis


@settings(max_examples=150)
@given(slicings(), st.sampled_from(OPS))
def test_any_slicing(slicing, op):
    assert_op_accurate(Cpu(), op, *slicing)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [3, 300])
def test_a_nan_weight_is_not_lost_beside_infinity(device, order, rows):
    a, b = np.zeros((rows, 40), order=order), np.ones((rows, 40), order=order)
    a[0], a[-1, 1], b[-1, :2] = np.inf, -np.inf, np.nan
    np.testing.assert_array_equal(device.call(nk.logsumexp, a, 0, b), [np.nan] + [np.inf] * 39)


@pytest.mark.parametrize(("shape", "axis"), [((2500, 24), 0), ((6, 40_000), 1)], ids=str)
def test_a_long_softmax_that_keeps_its_exps_in_the_result(shape, axis, rng):
    x = rng.normal(0, 3, shape)
    slices = np.moveaxis(x, axis, -1)
    slices[0], slices[1, ::2], slices[2, [3, -3]], slices[3, -1], slices[4, -7] = -inf, -inf, inf, nan, 60
    got = nk.softmax(x, axis)
    found, want = np.moveaxis(got, axis, -1), reference.softmax(wide(slices[[1, 4, 5]]), 1)
    assert_close(found[[1, 4, 5]], want, 64)
    assert_array_equal(found[[0, 2]], [0 * found[1], (slices[2] == inf) / 2])
    assert np.isnan(found[3]).all()
    linear, g = nk.linearize(nk.softmax, x, axis), (x == 60).astype(float)
    assert_array_equal(linear.value, got)
    assert_close(linear.vjp(g)[x == 60], [np.delete(want[1], -7).sum()], 64)
    assert_allclose(nk.softmax(x, axis, bias=0.0, where=x != 1e9), got, 1e-14)
    assert_allclose(nk.softmax(x, axis, out=np.empty(shape, order="F")), got, 1e-14)
    assert_array_equal(nk.softmax(x, axis, out=x), got)
