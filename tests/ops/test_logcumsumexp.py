"""logcumsumexp and its derivatives, on each device."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_accurate, assert_close, eps
from ..kit.derivatives import all_derivatives, check_op
from ..kit.devices import Cpu
from ..kit.reference import wide

# Short and long rows, a strided axis, and few slices that threads or blocks must share.
SCANS = [
    ((301, 7), 1),
    ((9, 101), 1),
    ((3, 5001), 1),
    ((40, 67), 0),
    ((300, 256), 0),
    ((6, 50, 7), 1),
    ((9000, 3), 0),
    ((110_001,), 0),
]
OPTIONS = [
    {"reverse": reverse, "exclusive": exclusive} for reverse in (False, True) for exclusive in (False, True)
]
PATTERNS = {
    "near zero": lambda rng, n: 0.3 * rng.standard_normal(n) - log(n),
    "spread": lambda rng, n: 3000 * rng.standard_normal(n),
    "one at zero": lambda rng, n: np.where(np.arange(n) == n // 3, 0, rng.uniform(-60, -30, n)),
    "steep rise": lambda rng, n: 200.0 * (np.arange(n) - n // 2),
    "steep fall": lambda rng, n: -200.0 * np.arange(n),
    "rise": lambda rng, n: 0.04 * (np.arange(n) - n // 2),
    "slow rise": lambda rng, n: np.linspace(-3, 0, n) - log(n),
    "equal": lambda rng, n: np.r_[0, np.full(n - 1, -0.1)] - log(n),
}


def assert_scan_accurate(got, x, axis, **options):
    want = reference.logcumsumexp(wide(x), axis, **options)
    with np.errstate(divide="ignore", invalid="ignore"):  # the mean of |x| under each prefix's weights
        mean = np.exp(reference.logcumsumexp(wide(x) + log(np.abs(wide(x))), axis, **options) - want)
    assert got.dtype == x.dtype
    assert_accurate(got, want, mean)


@pytest.mark.parametrize(("shape", "axis"), SCANS, ids=str)
def test_accuracy(device, shape, axis, dtype, rng):
    x = (3 * rng.standard_normal(shape)).astype(dtype)
    for options in (OPTIONS[0], OPTIONS[3]):
        assert_scan_accurate(device.call(nk.logcumsumexp, x, axis, **options), x, axis, **options)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("shape", "axis"), [((1, 30_000), 1), ((2000, 16), 0)], ids=str)
def test_every_prefix_is_accurate(device, pattern, shape, axis, dtype, rng):
    x = np.stack([PATTERNS[pattern](rng, shape[axis]) for _ in range(shape[1 - axis])], 1 - axis).astype(
        dtype
    )
    assert_scan_accurate(device.call(nk.logcumsumexp, x, axis), x, axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_entries_that_pass_an_early_peak_by_any_amount(axis, dtype, rng):
    first, rise = (each.ravel() for each in np.meshgrid(np.linspace(-9, 1, 41), np.geomspace(0.1, 14, 25)))
    x = first[:, None] + (np.arange(400) >= 40) * rise[:, None] - rng.uniform(0, 0.01, (len(first), 400))
    x[:, 1:40] = -60
    x = np.ascontiguousarray(x if axis else x.T, dtype)
    assert_scan_accurate(nk.logcumsumexp(x, axis), x, axis)


@pytest.mark.parametrize("pattern", ["near zero", "slow rise", "equal"])
def test_millions_of_float32_terms(pattern, rng):
    x = PATTERNS[pattern](rng, 3_000_000).astype("f4")
    linear, sums = nk.linearize(nk.logcumsumexp, x), np.cumsum(np.exp(x.astype(float)))
    assert_accurate(linear.value, log(sums), np.abs(x).min())
    assert_accurate(linear.vjp(), np.exp(x.astype(float)) * np.cumsum(1 / sums[::-1])[::-1])


@pytest.mark.parametrize("gap", [1, 16, 700])
@pytest.mark.parametrize("axis", [0, 1])
def test_infinities_and_nan(device, gap, axis, dtype):
    rows = np.array(
        [[-inf, -inf, 1, -inf, 1], [2, inf, 3, inf, -inf], [1, nan, inf, 2, -inf], [-inf, nan, -inf, 1, 1]]
        * 4
    )
    want = np.array(
        [[-inf, -inf, 1, 1, 1 + log(2)], [2] + [inf] * 4, [1] + [nan] * 4, [-inf] + [nan] * 4] * 4
    )
    x = np.full((16, 5 * gap), -inf, dtype)
    x[:, ::gap] = rows
    got = device.call(nk.logcumsumexp, x if axis else x.T.copy(), axis)
    assert_allclose(got if axis else got.T, np.repeat(want, gap, 1), 1e-6)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_kind_of_array(kind, options, rng):
    x = rng.standard_normal((9, 6, 53))
    for axis in range(3):
        assert_scan_accurate(kind.get(nk.logcumsumexp(kind.put(x), axis, **options)), x, axis, **options)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision(half, rng):
    x, v = rng.standard_normal((2, 3, 3000)).astype(half)
    linear, single = (
        nk.linearize(nk.logcumsumexp, each, 1, reverse=True, wrt=("x",)) for each in (x, x.astype("f4"))
    )
    for got, want in zip(
        (linear.value, *all_derivatives(linear, v, (v,))),
        (single.value, *all_derivatives(single, v, (v,))),
        strict=True,
    ):
        assert got.dtype == half
        assert_close(got, want, multiple=1)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_in_place(device, options, rng):
    host = rng.standard_normal((5, 300))
    want, x = device.call(nk.logcumsumexp, host, 1, **options), device.put(host)
    assert nk.logcumsumexp(x, 1, out=x, **options) is x
    assert_array_equal(device.get(x), want)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_empty_and_single_entries(options):
    for shape, axis in [((0,), None), ((3, 0), 1), ((3, 0), 0)]:
        assert nk.logcumsumexp(np.empty(shape), axis, **options).shape == shape
    for x in (2, [2], [[2], [2]]):
        linear = nk.linearize(nk.logcumsumexp, x, -1, **options)
        assert_array_equal(
            linear.value, np.full(np.shape(x), -inf if options["exclusive"] else 2.0), strict=True
        )
        assert_array_equal(
            linear.vjp(), np.full(np.shape(x), 0.0 if options["exclusive"] else 1.0), strict=True
        )
        assert not linear.hvp(1, x).any()


@settings(max_examples=100)
@given(
    hnp.arrays("f4", hnp.array_shapes(max_side=40), elements=st.floats(-2000, 2000, width=32)),
    st.sampled_from(OPTIONS),
    st.data(),
)
def test_any_scan(x, options, data):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    assert_scan_accurate(nk.logcumsumexp(x, axis, **options), x, axis, **options)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([[1.0]], {}, ValueError, "axis must be given"),
        ([1.0], {"axis": (0,)}, TypeError, "axis must be one integer"),
        ([1.0], {"axis": 1}, np.exceptions.AxisError, "axis 1"),
        ([1.0], {"reverse": None}, ValueError, "reverse"),
        ([1j], {}, TypeError, "x must be real"),
    ],
)
def test_errors(x, options, error, message):
    with pytest.raises(error, match=message):
        nk.logcumsumexp(x, **options)


class TestDerivatives:
    @pytest.mark.parametrize(("shape", "axis"), SCANS[:-1], ids=str)
    def test_to_second_order(self, device, shape, axis, rng):
        check_op(device, nk.logcumsumexp, {"x": 3 * rng.standard_normal(shape)}, axis=axis)

    @pytest.mark.parametrize("options", OPTIONS, ids=str)
    @pytest.mark.parametrize(
        ("shape", "axis"), [((40, 7), 1), ((4, 90), 1), ((30, 20), 0), ((110_001,), 0)], ids=str
    )
    def test_options(self, options, shape, axis, rng):
        x = np.linspace(0, 9, np.prod(shape)).reshape(shape) + rng.standard_normal(shape)
        check_op(Cpu(), nk.logcumsumexp, {"x": x}, axis=axis, **options)

    def test_options_on_each_device(self, device, rng):
        check_op(device, nk.logcumsumexp, {"x": rng.standard_normal((3, 3000))}, axis=1, exclusive=True)

    @pytest.mark.parametrize(
        "x", [[-900, -300, -299, 5, -60, 400, 399.5], [-1e9] * 5 + [-1e9 + 64] * 2], ids=["spread", "large"]
    )
    def test_against_exact_derivatives(self, device, x, dtype):
        x, g, v = np.array([x, [1, 0, 2, -3, 0, 4, 1], [2, 5, -1, 3, 1, -2, 6]], dtype)
        got = all_derivatives(device.linearize(nk.logcumsumexp, x, wrt=("x",)), g, (v,))
        want = all_derivatives(reference.Linearization(reference.logcumsumexp, {"x": x}, ("x",)), g, (v,))
        for result, exact in zip(got, want, strict=True):
            assert_allclose(result, exact, rtol=8 * eps(dtype), atol=24 * 4 * eps(dtype))  # |g * v| <= 24

    @pytest.mark.parametrize("gap", [1, 20, 40_000])
    def test_what_is_dropped_ignores_nan(self, device, gap):
        def spread(numbers, fill):
            result = np.full(6 * gap, fill, float)
            result[::gap] = numbers
            return result

        if gap > 20 and hasattr(device, "adapter"):
            gap = 700  # enough for several blocks
        linear = device.linearize(nk.logcumsumexp, spread([-inf, 0, -inf, 0, inf, 5], -inf))
        assert_allclose(linear.jvp(spread([nan, 2, nan, 4, 7, nan], nan))[::gap], [0, 2, 2, 3, 7, 7])
        assert_allclose(linear.jvp(spread([0, nan, 0, 4, 7, 1], 0))[::gap], [0, nan, nan, nan, 7, 7])
        assert_allclose(linear.vjp(spread([nan, 1, 2, 4, 1, nan], 0))[::gap], [0, 5, 0, 2, nan, 0])
        g, v = spread([nan, 1, 2, 4, 1, 3], 0), spread([nan, 2, nan, 4, 7, nan], nan)
        assert_allclose(linear.hvp(g, v)[::gap], [0, -2, 0, 2, 0, 0], atol=1e-14)

    def test_nan_reaches_across_any_finite_gap(self, device):
        linear = device.linearize(nk.logcumsumexp, np.array([0.0, 5000, 1]))
        assert_array_equal(linear.vjp(np.array([1, nan, 0])), [nan, nan, 0])
        assert_array_equal(linear.jvp(np.array([nan, 1, 1])), [nan] * 3)

    @pytest.mark.parametrize("exclusive", [False, True])
    def test_out_may_be_the_tangent(self, exclusive, rng):
        x, g, v = rng.standard_normal((3, 4, 90))
        linear = nk.linearize(nk.logcumsumexp, x, 1, exclusive=exclusive)
        want = linear.hvp(g, v)
        assert_array_equal(linear.hvp(g, v, out=np.empty_like(v)), want)
        assert_array_equal(linear.hvp(g, v, out=v), want)

    def test_two_temporaries_at_most(self):
        x, out = np.zeros((2, 200, 1000))
        nk.linearize(nk.logcumsumexp, x, 1).hvp(x, x, out=out)
        tracemalloc.start()
        linear = nk.linearize(nk.logcumsumexp, x, 1)
        for derive, directions in [(linear.vjp, (x,)), (linear.jvp, (x,)), (linear.hvp, (x, x))]:
            derive(*directions, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2.1 * x.nbytes
