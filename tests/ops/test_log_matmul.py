import autograd
import dask.array as da
import mpmath
import numba
import numpy as np
import pytest
import scipy.special
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.autograd
import numkern.dask
from numkern._dispatch.devices import CPU
from numkern._dispatch.plans.matrices import run
from numkern._formulas.matmul import derivatives as formulas
from numkern._op_types.batched.matmul import derivatives, multiplying
from numkern._op_types.batched.matmul import product as matmul

from ..kit.derivatives import check_op
from ..kit.devices import Cpu
from ..kit.memory import kept_and_peak_bytes
from ..kit.reference import wide


@pytest.fixture(params=["lanes", "tiles", "library"])
def route(request, monkeypatch):
    monkeypatch.setattr(matmul, "_SMALL_WORK", 0)
    monkeypatch.setattr(matmul.MatmulPoint, "in_lanes", request.param == "lanes")
    monkeypatch.setattr(multiplying, "_LEAST_LINES", 0 if request.param == "tiles" else inf)


def terms_of(a, b):
    a, b = wide(a)[..., None], wide(b)[..., None, :, :]
    with np.errstate(invalid="ignore"):
        return np.where((a == -inf) | (b == -inf), -inf, a + b), np.maximum(abs(a), abs(b))


def assert_within_the_bound(got, a, b):
    (terms, sizes), eps = terms_of(a, b), np.finfo(a.dtype).eps
    want = np.logaddexp.reduce(terms, -2)
    live = np.isfinite(want)
    assert_array_equal(got[~live], want[~live].astype(a.dtype), strict=True)
    size = np.where(terms >= terms.max(-2, keepdims=True) + np.log(eps), sizes, 1).max(-2, initial=1)
    assert (abs(got[live] - want[live]) <= (8 + np.sqrt(a.shape[-1])) * eps * size[live]).all()


def test_against_high_precision(rng):
    a, b = rng.normal(0, 400, (3, 4)), rng.normal(0, 400, (4, 2))
    with mpmath.workdps(50):
        exp, log = np.frompyfunc(mpmath.exp, 1, 1), np.frompyfunc(mpmath.log, 1, 1)
        assert_allclose(nk.log_matmul(a, b), log(exp(a).dot(exp(b))).astype(float), 1e-15)


def test_range_that_grows_through_the_switch(route, dtype, rng):
    scales = np.geomspace(0.1, 3000, 60)[:, None, None]
    a, b = ((scales * rng.standard_normal((60, *core))).astype(dtype) for core in [(5, 19), (19, 37)])
    assert_within_the_bound(nk.log_matmul(a, b), a, b)


@pytest.mark.parametrize(("n", "k", "m"), [(1, 1, 9), (33, 129, 17), (70, 5, 49), (9, 300, 2)])
def test_tiles_at_every_edge_and_in_any_layout(n, k, m, dtype, rng):
    a, b = rng.normal(0, 3, (2, 1, n, k)).astype(dtype), rng.normal(0, 3, (3, k, m)).astype(dtype)
    for left, right in (
        (a, b),
        (np.asfortranarray(a), np.asfortranarray(b)),
        (a[::-1, :, ::-1], b[0, ::-1, ::-1]),
    ):
        assert_within_the_bound(multiplying.log_product(CPU, left, right), left, right)


@pytest.mark.parametrize("k", [64, 128, 512, 8000])
def test_long_sums_of_equal_terms_do_not_drift(k, dtype):
    a = np.zeros((12, k), dtype) + np.linspace(0.1, 0.9, 12, dtype=dtype)[:, None]
    assert_within_the_bound(nk.log_matmul(a, a.T), a, a.T)


def test_maxima_that_take_no_part_cost_no_accuracy(route, dtype, rng):
    a, b = rng.uniform(-1, 1, (2, 900, 3, 3)).astype(dtype)
    a[:, :, 0], b[:, 0] = np.linspace(0, 900, 900)[:, None], -inf
    assert_within_the_bound(nk.log_matmul(a, b), a, b)


def test_both_devices(device, route, rng):
    a, b = (rng.standard_normal((2, 3, 6, 6)) * np.array([1, 30, 300])[:, None, None]).astype("f4")
    a[0, 1], b[1, 2:] = -inf, -inf
    assert_within_the_bound(device.call(nk.log_matmul, a, b), a, b)


@pytest.mark.parametrize("width", [1, 100], ids=["banded", "triangular"])
def test_patterns_of_minus_infinity_stay_on_the_quick_path(width, dtype, rng, monkeypatch):
    i, j = np.indices((40, 40))
    a = np.where((j >= i) & (j <= i + width), rng.standard_normal(i.shape), -inf).astype(dtype)
    assert_within_the_bound(nk.log_matmul(a, a), a, a)
    with monkeypatch.context() as patch:
        patch.delattr(multiplying, "_finish")
        nk.log_matmul(a, a)
    monkeypatch.delattr(formulas, "mended_vjp")
    assert (nk.linearize(nk.log_matmul, a, a).vjp()[a == -inf] == 0).all()


def test_special_values(route, dtype):
    kinds = [-inf, np.finfo(dtype).min / 2, -1e9, 0, 3, inf, nan]
    a = np.array([(x, y) for x in kinds for y in kinds], dtype)
    with np.errstate(invalid="ignore"):
        assert_within_the_bound(nk.log_matmul(a, a.T.copy()), a, a.T)


SHAPES = [
    ((4,), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((3, 0), (0, 2)),
    ((0, 3, 4), (4, 2)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_matmuls_shapes(left, right, rng):
    a, b = rng.standard_normal(left), rng.standard_normal(right)
    got = nk.log_matmul(a, b)
    assert (type(got), got.shape) == (type(a @ b), (a @ b).shape)
    assert_allclose(np.exp(got), np.exp(a) @ np.exp(b), 1e-14)
    lazy = numkern.dask.log_matmul(da.from_array(a, 2), da.from_array(b, 3))
    assert (lazy.shape, lazy.dtype) == (got.shape, got.dtype)
    assert_allclose(lazy.compute(), got, 1e-14)


@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_derivatives_of_every_shape(left, right, rng):
    check_op(Cpu(), nk.log_matmul, {"a": rng.standard_normal(left), "b": rng.standard_normal(right)})


@pytest.mark.parametrize("depth", [0, 500], ids=["quick", "exact"])
def test_derivatives(device, route, depth, rng):
    a, b = rng.standard_normal((2, 3, 4)), rng.standard_normal((4, 5))
    a[..., :2] -= depth
    b[2:] -= depth
    a[0, 0], b[1, 1] = -inf, -inf
    check_op(device, nk.log_matmul, {"a": a, "b": b})


@pytest.mark.parametrize("scale", [1, 5, 12, 100])
def test_small_gradients_keep_their_relative_accuracy(route, scale, rng, monkeypatch):
    if scale < 100:  # float64 then has room for the factors
        monkeypatch.delattr(formulas, "mended_vjp")
    a, b = rng.normal(0, scale, (2, 9, 9)).astype("f4")
    weights = scipy.special.softmax(terms_of(a, b)[0].astype(float), 1)
    got = nk.linearize(nk.log_matmul, a, b, wrt=("a", "b")).vjp()
    for gradient, want in zip(got, (weights.sum(2), weights.sum(0)), strict=True):
        assert_allclose(gradient, want, 1e-5, 1e-36)


def exact_derivatives(a, b, g, v_a, v_b):
    """The jvp, both vjps and both hvps from all the terms, each with the sum of its terms' sizes."""
    weights = scipy.special.softmax(terms_of(a, b)[0], -2)
    moves = v_a.astype(weights.dtype)[..., None] + v_b[..., None, :, :]
    tangent, size = (weights * moves).sum(-2, keepdims=True), (weights * abs(moves)).sum(-2, keepdims=True)
    first = weights * g[..., None, :]
    second, second_size = first * (moves - tangent), abs(first) * (abs(v_a)[..., None] + abs(v_b) + size)
    return [
        (tangent[..., 0, :], (weights * (abs(v_a)[..., None] + abs(v_b))).sum(-2)),
        *((first.sum(axis), abs(first).sum(axis)) for axis in (-1, -3)),
        *((second.sum(axis), second_size.sum(axis)) for axis in (-1, -3)),
    ]


@pytest.mark.parametrize("spread", [1, 12, 25])
@pytest.mark.parametrize(("g_scale", "v_scale"), [(1, 1), (1e-25, 1), (1, 1e-25), (1e25, 1), (1, 1e25)])
def test_derivatives_at_any_scale(route, spread, g_scale, v_scale, rng):
    a, b = (rng.normal(0, spread, shape).astype("f4") for shape in [(20, 6), (6, 21)])
    g = (g_scale * rng.standard_normal((20, 21))).astype("f4")
    v = tuple(
        (v_scale * rng.standard_normal(x.shape) * (rng.random(x.shape) < 0.3)).astype("f4") for x in (a, b)
    )
    linear = nk.linearize(nk.log_matmul, a, b, wrt=("a", "b"))
    lost = [v_scale, *[g_scale] * 2, *[g_scale * v_scale] * 2]  # with the weights that underflow
    found = linear.jvp(v), *linear.vjp(g), *linear.hvp(g, v)
    for got, (want, size), scale in zip(found, exact_derivatives(a, b, g, *v), lost, strict=True):
        assert (abs(got - want) <= 1e-5 * size + 1e-36 * max(scale, 1)).all()


def test_a_small_tangent_of_a_term_far_below_the_maxima(route):
    linear = nk.linearize(nk.log_matmul, np.float32([[0, -38, -inf]]), np.float32([[-inf], [-38], [0]]))
    assert_allclose(linear.jvp(np.full((1, 3), 1e-13, "f4")), [[1e-13]], 1e-6)


@pytest.mark.parametrize("low", [-100, -1000, -1e9])
def test_only_the_entries_that_need_it_go_term_by_term(low, dtype, rng, monkeypatch):
    doubted = []

    def counting(device, kernel, *arrays):
        doubted.append(int(arrays[-2 if kernel is formulas.mended_tangents else -3].sum()))
        return run(device, kernel, *arrays)

    monkeypatch.setattr(derivatives, "run", counting)
    a, b, g, *v = rng.standard_normal((5, 40, 40)).astype(dtype)
    a[0, 0] = low
    for expected in [], [1] * 5:
        linear = nk.linearize(nk.log_matmul, a, b, wrt=("a", "b"))
        found = linear.jvp(v), *linear.vjp(g), *linear.hvp(g, v)
        assert doubted == expected
        for got, (want, size) in zip(found, exact_derivatives(a, b, g, *v), strict=True):
            assert (abs(got - want) <= 1e3 * np.finfo(dtype).eps * size + 1e3 * np.finfo(dtype).tiny).all()
        a[3, :20] = b[20:, 5] = -500  # which leaves one entry with no term near the maxima


@pytest.mark.parametrize(("spread", "used"), [(30, []), (1000, ["float32"] * 2)])
def test_float64_serves_only_where_it_has_room_for_the_factors(spread, used, rng, monkeypatch):
    dtypes = []
    monkeypatch.setattr(derivatives, "run", lambda *args: dtypes.append(args[2].dtype) or run(*args))
    a, b = rng.normal(0, spread, (2, 40, 40)).astype("f4")
    weights = scipy.special.softmax(terms_of(a, b)[0], 1).astype(float)
    got = nk.linearize(nk.log_matmul, a, b, wrt=("a", "b")).vjp()
    assert_allclose(got, (weights.sum(2), weights.sum(0)), 1e-5, 1e-36)
    assert dtypes == used


def test_long_sums_in_the_kernels_for_one_item_do_not_drift(monkeypatch):
    monkeypatch.setattr(matmul.MatmulPoint, "in_lanes", True)
    a = np.float32([[0.3] * 100_000, [0.7] * 100_000])
    assert_within_the_bound(nk.log_matmul(a, a.T), a, a.T)


def test_an_impossible_batch_is_refused_at_once():
    a = np.broadcast_to(0.0, (10**7, 1, 40, 2))
    with pytest.raises(MemoryError, match=r"10000000, 10000000, 40, 40"):
        nk.log_matmul(a, a[:, 0].mT)


def test_weights_beside_a_huge_mask(route):
    a, b = np.float32([[-1e9, -1e9, -1e9]]), np.float32([[0], [np.log(3)], [-100]])
    assert_allclose(nk.linearize(nk.log_matmul, a, b).vjp(), [[0.25, 0.75, 0]], 1e-6, 1e-37)


def test_nan_reaches_only_what_depends_on_it(route):
    a, b = np.array([[0, -inf], [-inf, -inf], [nan, 0]]), np.array([[0, -inf], [nan, 0.0]])
    linear = nk.linearize(nk.log_matmul, a, b)
    assert_array_equal(linear.value, [[0, -inf], [-inf, -inf], [nan, 0]])
    assert_array_equal(linear.vjp([[2, nan], [nan, nan], [1, 1]]), [[2, 0], [0, 0], [nan, nan]])
    assert_array_equal(linear.jvp([[3, nan], [nan, nan], [1, 5]]), [[3, 0], [0, 0], [nan, 5]])


def test_no_array_of_all_the_terms(rng):
    a, b = rng.normal(0, 300, (100, 1, 100)), rng.normal(0, 300, (100, 100))
    linear = nk.linearize(nk.log_matmul, a, b, wrt=("a", "b"))
    linear.hvp(1, (a, b))
    _, peak = kept_and_peak_bytes(lambda: linear.hvp(1, (a, b)))
    assert peak < 30 * a.nbytes


def test_plans_do_not_grow_with_the_batch():
    a, b = np.zeros((5020, 40, 2)), np.zeros((5020, 2, 1))
    nk.log_matmul(a, b)
    kept, _ = kept_and_peak_bytes(lambda: [nk.log_matmul(a[:n], b[:n]).shape for n in range(5000, 5010)])
    assert kept < 200_000


def test_dtypes_and_out():
    a = np.arange(4).reshape(2, 2)
    want = np.log(np.exp(a) @ np.exp(a))
    assert_allclose(nk.log_matmul(a.tolist(), a), want, 1e-15)
    linear = nk.linearize(nk.log_matmul, a.astype("f2"), a.astype("i1"), wrt=("a", "b"))
    assert [x.dtype for x in (linear.value, *linear.vjp())] == ["f2", "f2", "f8"]
    x = a.astype(float)
    assert nk.log_matmul(x, x, out=x) is x
    assert_allclose(x, want, 1e-15)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (1.0, [1.0], ValueError, r"a must have shape \(\.\.\., rows, terms\), not \(\)"),
        (
            np.ones((2, 3)),
            np.ones((2, 3)),
            ValueError,
            r"a has 3 terms, so b must end in \(3, columns\).*\(2, 3\)",
        ),
        (np.ones((2, 1, 1)), np.ones((3, 1, 1)), ValueError, "do not broadcast"),
        ([1.0], [1j], TypeError, "b must be real"),
    ],
)
def test_bad_arguments(a, b, error, message):
    for op in (nk.log_matmul, numkern.dask.log_matmul):
        with pytest.raises(error, match=message):
            op(a, b)


def test_small_product_in_njit_needs_no_python(rng, monkeypatch):
    compiled = numba.njit(lambda a, b: nk.log_matmul(a, b), fastmath=True)
    a, b = rng.normal(0, 100, (2, 50, 50)).astype("f4")
    a[0], b[1, :2] = -inf, nan
    with np.errstate(invalid="ignore"):
        assert_within_the_bound(compiled(a, b), a, b)
        with pytest.raises(ValueError, match="a has 50 terms, so b"):
            compiled(a[:1], b[:3])
        monkeypatch.delattr("numkern._op_types.batched.op.BatchedRule")
        a, b = a[:3, :4].copy(), b[:4, :5].copy()
        assert_within_the_bound(compiled(a, b), a, b)


def test_njit_and_autograd(rng):
    @numba.njit
    def both(a, out):
        nk.log_matmul(a, a, out=out)
        return nk.log_matmul(a, a[0]), nk.log_matmul(a[0], a[1])

    a, out = rng.standard_normal((3, 3)), np.empty((3, 3))
    x = np.exp(a)
    for got, want in zip((*both(a, out), out), (x @ x[0], x[0] @ x[1], x @ x), strict=True):
        assert_allclose(np.exp(got), want, 1e-14)
    with pytest.raises(numba.TypingError, match=r"b must have shape .*, but is 0-D"):
        numba.njit(lambda a: nk.log_matmul(a, 1.0))(a)
    gradient = autograd.grad(lambda v: numkern.autograd.log_matmul(v, a[1]))(a[0])
    assert_allclose(gradient, scipy.special.softmax(a[0] + a[1]), 1e-14)
