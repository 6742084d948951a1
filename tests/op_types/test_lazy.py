"""Lazy matrices: every op that takes one gives what it does on the whole matrix, which is never built."""

import itertools
import pickle
import tracemalloc

import ml_dtypes
import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from numpy import inf, nan
from numpy.exceptions import AxisError
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
from numkern._op_types.lazy import blocks

from ..kit.accuracy import eps
from ..kit.derivatives import all_derivatives, check_derivatives
from ..kit.devices import Cpu, Gpu
from ..kit.lazy import CALLS, KINDS, Matrix, assert_like_reference, calls, parts, random_matrix

each_kind = pytest.mark.parametrize("lazy", KINDS)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of four slices."""
    for name in ("CPU_TILE_BYTES", "GPU_TILE_BYTES", "_ENOUGH_SLICES"):
        monkeypatch.setattr(blocks, name, 1)


@pytest.mark.parametrize(
    ("name", "lazy", "axis"),
    [
        # Every op runs each time, and each has its turn with one kind of matrix and one axis.
        pytest.param(name, lazy, axis, marks=() if (k, j) == (n % 2, n % 2) else pytest.mark.slow)
        for n, name in enumerate(CALLS)
        for k, lazy in enumerate(KINDS)
        for j, axis in enumerate((-1, -2))
    ],
)
def test_every_op_in_blocks(name, lazy, axis, rng, small_blocks):
    matrix = random_matrix(rng, lazy, 13, 10, 3, ((2, 1), (3,)), skip_diagonal=True)
    assert_like_reference(Cpu(), *calls(rng, matrix, axis)[name], stack=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", [(3, 700, 1), (300, 5, 40), (70, 150, 300)])
@each_kind
def test_every_op_at_every_shape(name, lazy, axis, shape, dtype, rng):
    matrix = random_matrix(rng, lazy, *shape, per_column=axis == -1, dtype=dtype)
    assert_like_reference(
        Cpu(),
        *calls(rng, matrix, axis)[name],
        tolerance=400 * eps(dtype),
        stack=3,
        cancels=axis == -2 and name in ("weighted", "smoothed", "log_softmax", "kl"),
    )


@pytest.mark.slow_if_emulated
@pytest.mark.parametrize(
    ("name", "lazy"),
    [
        ("logsumexp", nk.SquaredDistances),
        *((name, nk.DotProducts) for name in CALLS[1:]),
    ],
)
def test_blocks_on_a_gpu(name, lazy, rng, small_blocks):
    matrix = random_matrix(rng, lazy, 6, 5, 3, skip_diagonal=True, dtype=np.float32)
    assert_like_reference(Gpu(), *calls(rng, matrix, -1)[name], tolerance=1e-5, stack=2)


@each_kind
def test_derivatives_agree_with_differences(lazy, rng):
    def linearize(point):
        return nk.linearize(nk.logsumexp, lazy(**point), -1, wrt=parts("a"))

    check_derivatives(linearize, random_matrix(rng, lazy, 5, 7, 3).parts)


@each_kind
def test_any_parts_may_be_differentiated(lazy, rng):
    matrix = random_matrix(rng, lazy, 5, 7, 3, per_column=False)
    for count in (1, 2):
        for wrt in itertools.combinations(parts("a"), count):
            assert_like_reference(Cpu(), nk.logsumexp, {"a": matrix, "axis": -1}, wrt)
    linear = nk.linearize(nk.logsumexp, matrix.lazy(), -1)
    assert_array_equal(linear.vjp(), nk.linearize(nk.logsumexp, matrix.lazy(), -1, wrt="a.x").vjp())


@pytest.mark.parametrize("shape", [(1, 1, 1), (50, 9000, 2), (9000, 3, 5), (70, 67, 300), (5, 3, 5000)])
@each_kind
def test_sizes_that_cut_the_sums_in_every_way(lazy, shape, rng):
    matrix = random_matrix(rng, lazy, *shape, per_column=False)
    assert_like_reference(Cpu(), nk.logsumexp, {"a": matrix, "axis": -1}, ("a.x", "a.y"), 1e-11)


@pytest.mark.parametrize("shape", [(0, 3, 2, ()), (3, 0, 2, ()), (3, 4, 0, ()), (3, 4, 2, (0,))])
@each_kind
def test_empty_parts(lazy, shape, rng):
    matrix = random_matrix(rng, lazy, *shape[:3], (shape[3], ()))
    assert_like_reference(Cpu(), nk.logsumexp, {"a": matrix, "axis": -1}, parts("a"), stack=2)


@each_kind
def test_the_op_may_broadcast_the_matrix(lazy, rng, small_blocks):
    for n, m in ((1, 6), (6, 1), (6, 6)):
        matrix = random_matrix(rng, lazy, n, m, 2, skip_diagonal=n == m)
        arguments = {"a": matrix, "axis": -1, "bias": rng.standard_normal((2, 6, 6))}
        assert_like_reference(Cpu(), nk.logsumexp, arguments, (*parts("a"), "bias"))


@pytest.mark.parametrize("d", [1, 3, 64, 1024])
@each_kind
def test_entries_are_accurate_in_tight_clusters_far_apart(device, lazy, d, rng):
    centres = 4096 * rng.standard_normal((2, d))
    x, y = (np.float32(centres[np.arange(n) % 2] + rng.standard_normal((n, d))) for n in (4, 6))
    matrix = Matrix(lazy, {"x": x, "y": y, "scale": -0.5})
    size = np.abs(
        matrix._replace(parts={"x": abs(x), "y": abs(y)} if lazy is nk.DotProducts else matrix.parts).dense()
    )
    error = device.get(matrix.lazy(device.put).toarray()) - matrix.dense()
    assert np.all(np.abs(error) <= (16 + 2 * d**0.5) * eps(x.dtype) * np.maximum(size, 1))


def test_a_cloud_far_from_the_origin_is_accurate_on_a_gpu(rng):
    """There it is safe to expand the square about the cloud's centre."""
    gpu, (x, y) = Gpu(), np.float32(1e5 + rng.standard_normal((2, 5, 64)))
    matrix = Matrix(nk.SquaredDistances, {"x": x, "y": y, "scale": -0.5})
    assert_allclose(gpu.get(matrix.lazy(gpu.put).toarray()), matrix.dense(), rtol=32 * eps(x.dtype))


@pytest.mark.parametrize("rows", [1, 3])
@each_kind
def test_a_batch_that_shares_y(lazy, rows, rng):
    matrix = random_matrix(rng, lazy, rows, 40, 9, ((2, 5), ()), per_column=False)
    assert_like_reference(Cpu(), nk.logsumexp, {"a": matrix, "axis": -1}, ("a.x", "a.y"), stack=2)


def test_gradients_are_accurate_in_tight_clusters_far_apart(rng):
    x, y = (
        np.float32(np.resize([[3e4], [-3e4]], (n, 1)) + rng.standard_normal((n, 40)) / 4) for n in (9, 30)
    )
    matrix = Matrix(nk.SquaredDistances, {"x": x, "y": y, "scale": -1.0})
    assert_like_reference(Cpu(), nk.logsumexp, {"a": matrix, "axis": -1}, ("a.x", "a.y"), 32 * eps(x.dtype))


def test_sums_over_many_blocks_do_not_stall(small_blocks):
    x = np.full((20_000, 1), 0.1, np.float32)
    gradient = nk.linearize(nk.logsumexp, nk.DotProducts(x, x[:2]), 1, wrt="a.y").vjp()
    assert_allclose(gradient, np.full((2, 1), 10_000 * float(x[0, 0])), rtol=4 * eps(x.dtype))


@pytest.mark.parametrize("spoilt", [nan, inf])
@each_kind
def test_rows_that_are_dropped_spoil_nothing(lazy, spoilt, rng):
    clean = random_matrix(rng, lazy, 5, 6, 3).parts
    clean["bias"][2] = -inf
    dirty = {name: x.copy() for name, x in clean.items()}
    dirty["x"][1] = dirty["y"][2] = dirty["scale"][2] = spoilt
    v = tuple(rng.standard_normal(x.shape) for x in clean.values())
    for op, first, options in (
        (nk.logsumexp, "a", {"axis": 1, "where": np.arange(5)[:, None] != 1}),
        (nk.cross_entropy, "input", {"target": [0, -1, 1, 3, 3], "ignore_index": -1}),
    ):
        got, want = (nk.linearize(op, lazy(**each), **options, wrt=parts(first)) for each in (dirty, clean))
        assert_array_equal(got.value, want.value)
        for result, wanted in zip(all_derivatives(got, 1, v), all_derivatives(want, 1, v), strict=True):
            assert np.isfinite(result).all()
            assert_allclose(result, wanted, atol=1e-14)


def test_a_dropped_row_spoils_nothing_on_a_gpu():
    gpu, (x, y, bias) = Gpu(), map(np.float32, ([[1, 2]], [[3, 4], [nan, nan]], [0, -inf]))
    linear = gpu.linearize(nk.logsumexp, nk.DotProducts(gpu.put(x), gpu.put(y), bias=gpu.put(bias)), 1)
    assert_array_equal(linear.vjp(), [[3, 4]])


@each_kind
def test_nan_reaches_only_what_depends_on_it(lazy, rng):
    given = random_matrix(rng, lazy, 3, 4, 2).parts
    given["x"][1, 0] = nan
    linear = nk.linearize(nk.logsumexp, lazy(**given), 1, wrt=("a.x", "a.y"))
    by_x, by_y = linear.vjp()
    assert_array_equal(np.isnan(linear.value), [False, True, False])
    assert_array_equal(np.isnan(by_x).all(1), [False, True, False])
    assert np.isfinite(by_x[::2]).all()
    assert np.isnan(by_y).all()


def test_the_diagonal_gets_no_share_of_a_mean_or_of_smoothing(rng, small_blocks):
    x, y = rng.standard_normal((9, 2)), rng.standard_normal((6, 2))
    matrix, kept, labels = (
        nk.DotProducts(x, y, skip_diagonal=True),
        ~np.eye(9, 6, dtype=bool),
        np.arange(1, 10) % 6,
    )
    rows = [logits[own] for logits, own in zip(x @ y.T, kept, strict=True)]
    assert_allclose(nk.logmeanexp(matrix, 1), [np.log(np.exp(row).mean()) for row in rows])
    picked = (x @ y.T)[np.arange(9), labels]
    want = [
        scipy.special.logsumexp(row) - 0.8 * at - 0.2 * row.mean()
        for row, at in zip(rows, picked, strict=True)
    ]
    assert_allclose(nk.cross_entropy(matrix, labels, label_smoothing=0.2, reduction="none"), want)
    assert_array_equal(np.isneginf(matrix.toarray()), ~kept)


def test_sign_and_out(rng):
    matrix, b = random_matrix(rng, nk.DotProducts, 4, 5, 2), rng.standard_normal(5)
    got = nk.logsumexp(matrix.lazy(), 1, b, return_sign=True)
    assert_allclose(got, scipy.special.logsumexp(matrix.dense(), 1, b, return_sign=True))
    want, out = scipy.special.logsumexp(matrix.dense(), 1), matrix.parts["x"][:, 0]
    assert nk.logsumexp(matrix.lazy(), 1, out=out) is out
    assert_allclose(out, want)


def test_a_loss_gives_the_same_bits_in_any_order_and_on_any_threads(rng):
    matrix = random_matrix(rng, nk.DotProducts, 3000, 300, 20, per_column=False).lazy()
    labels = rng.integers(300, size=3000)

    def results(value_first):
        linear = nk.linearize(nk.cross_entropy, matrix, labels, wrt="input.y")
        return [
            linear.value if value_first else nk.cross_entropy(matrix, labels),
            linear.vjp(),
            linear.vjp(3),
        ]

    first, threads = results(True), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        second = results(False)
    finally:
        numba.set_num_threads(threads)
    for pair in zip(first, second, strict=True):
        assert_array_equal(*pair)
    assert_array_equal(3 * first[1], first[2])


def test_parts_as_users_hold_them():
    x, y = np.arange(6).reshape(3, 2), np.float32([[1, -1], [0.5, 0]])
    want = scipy.special.logsumexp(x @ y.T, 1)
    for held in (x.tolist(), pd.DataFrame(x), np.asfortranarray(x), x.astype(">f8"), x[::-1].copy()[::-1]):
        assert_allclose(nk.logsumexp(nk.DotProducts(held, y), 1), want)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32):
        matrix = nk.DotProducts(x.astype(dtype), y.astype(dtype), scale=1.0, bias=0)
        linear = nk.linearize(nk.logsumexp, matrix, 1, wrt=("a.x", "a.scale"))
        assert [each.dtype for each in (matrix, linear.value, *linear.vjp())] == [dtype] * 3 + [np.float64]
        assert_allclose(linear.value.astype(float), want, rtol=eps(dtype))


@each_kind
def test_attributes_and_pickles(lazy, rng):
    matrix = random_matrix(rng, lazy, 4, 5, 2, ((2, 1), (3,)), skip_diagonal=True)
    held = matrix.lazy()
    assert (held.shape, held.ndim, held.dtype) == ((2, 3, 4, 5), 4, np.float64)
    assert_allclose(pickle.loads(pickle.dumps(held)).toarray(), matrix.dense())
    matrix.parts["x"][:] = 0
    assert_allclose(held.toarray(), matrix.dense())


X, Y = np.ones((4, 2)), np.ones((3, 2))
LAZY = nk.DotProducts(X, Y)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.DotProducts(X[0], Y), ValueError, r"x has shape \(2,\).*x\[:, None\]"),
        (lambda: nk.SquaredDistances(X, Y.T), ValueError, r"x of shape \(4, 2\) and y of shape \(2, 3\)"),
        (lambda: nk.DotProducts(X, Y, scale=X[:, :1]), ValueError, r"scale has shape \(4, 1\).*3 rows of y"),
        (lambda: nk.DotProducts(X, Y, bias=np.ones(4)), ValueError, r"bias has shape \(4,\)"),
        (lambda: nk.DotProducts([X] * 2, [Y] * 3), ValueError, "batches of x .* and y"),
        (lambda: nk.DotProducts(X, 1j * Y), TypeError, "y must be real"),
        (lambda: nk.DotProducts(scipy.sparse.csr_array(X), Y), TypeError, "x is a sparse matrix"),
        (lambda: nk.DotProducts(X, Y, scale=None), TypeError, "scale must hold numbers"),
        (lambda: nk.DotProducts(X, Y, skip_diagonal="no"), ValueError, "skip_diagonal"),
        (lambda: nk.logsumexp(LAZY), ValueError, "axis must be one of a lazy matrix's last two"),
        (lambda: nk.softmax(nk.DotProducts([X] * 2, Y), 0), ValueError, "axis must be.*toarray"),
        (lambda: nk.softmax(LAZY, 2), AxisError, "axis 2"),
        (lambda: nk.logsumexp(LAZY, 1, bias=X), ValueError, r"a of shape \(4, 3\) and bias of shape"),
        (lambda: nk.logsumexp(LAZY, 1, b=1j), TypeError, "b must be real"),
        (lambda: nk.logsumexp(LAZY, 1, groups=[0, 0, 1]), TypeError, "^a .*toarray"),
        (lambda: nk.logsumexp(LAZY, 1, bias=LAZY), TypeError, "^bias .*toarray"),
        (lambda: nk.cross_entropy(LAZY, LAZY), TypeError, "^target .*toarray"),
        (lambda: nk.cross_entropy(LAZY, [0, 1, 2, 3]), IndexError, r"target\[3\] is 3"),
        (lambda: nk.logcumsumexp(LAZY, 1), TypeError, "^x .*toarray"),
        (lambda: nk.log_matmul(LAZY, Y), TypeError, "^a .*toarray"),
        (lambda: np.asarray(LAZY), TypeError, "toarray"),
        (lambda: nk.linearize(nk.logsumexp, LAZY, 1, wrt="a"), NotImplementedError, "a.x, a.y"),
        (lambda: nk.linearize(nk.logsumexp, LAZY, 1, wrt="a.bias"), ValueError, "no a.bias was given"),
        (lambda: nk.linearize(nk.logsumexp, LAZY, 1, return_sign=True), ValueError, "return_sign"),
        (lambda: nk.softmax(nk.DotProducts(*[np.ones((10**6, 1))] * 2), 1), MemoryError, None),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("axis", [0, 1])
def test_the_matrix_is_never_built(axis, rng, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_TILE_BYTES", 2**20)
    x = rng.standard_normal((3000, 3))

    def derivatives(x):
        linear = nk.linearize(nk.logsumexp, nk.SquaredDistances(x, x, scale=-1.0), axis, wrt=("a.x", "a.y"))
        return all_derivatives(linear, 1, (x, x))

    derivatives(x[:600])
    tracemalloc.start()
    try:
        derivatives(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(x) ** 2 * x.itemsize / 5
