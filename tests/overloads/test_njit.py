"""The ops inside `@njit` code. Every caller here sets fastmath, which must make no difference."""

import itertools
import re
from math import inf, nan

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.exceptions import AxisError

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_accurate, assert_close
from ..kit.processes import run_script
from ..kit.reference import wide

# Any layout converts to these, so that a function compiles once.
ROW, GRID, BLOCK = (numba.types.Array(numba.float64, ndim, "A", readonly=True) for ndim in (1, 2, 4))
OUT, AXIS, FLAG = numba.float64[:, :], numba.int64, numba.boolean


class Jitted:
    """A function that is compiled at its first call, for `signature` if there is one."""

    def __init__(self, function, *signature):
        self.python, self._signature, self._compiled = function, [signature] if signature else None, None

    def __call__(self, *args):
        self._compiled = self._compiled or numba.njit(self._signature, fastmath=True)(self.python)
        return self._compiled(*args)


SLICED = {
    "logsumexp": Jitted(lambda x, axis: nk.logsumexp(x, axis), GRID, AXIS),
    "softmax": Jitted(lambda x, axis: nk.softmax(x, axis), GRID, AXIS),
    "log_softmax": Jitted(lambda x, axis: nk.log_softmax(x, axis=axis), GRID, AXIS),
    "logcumsumexp": Jitted(lambda x, axis: nk.logcumsumexp(x, axis), GRID, AXIS),
}
logsumexp = Jitted(lambda x: nk.logsumexp(x))
weighted = Jitted(lambda x, b, axis: nk.logsumexp(x, axis, b, keepdims=True), GRID, ROW, AXIS)
scan_into = Jitted(
    lambda x, axis, reverse, exclusive, out: nk.logcumsumexp(
        x, axis, reverse=reverse, exclusive=exclusive, out=out
    ),
    *(GRID, AXIS, FLAG, FLAG, OUT),
)
softmax_into = Jitted(lambda x, out: nk.softmax(x, out=out), GRID, OUT)
kl_divs = Jitted(
    lambda x, p, axis: (
        nk.kl_div(x, p, reduction="none"),
        nk.kl_div(x, p, reduction="batchmean"),
        nk.kl_div(x, p, axis=axis),
    ),
    *(GRID, GRID, AXIS),
)
SHAPES = [(1, 1), (1, 70), (2, 3), (5, 33), (37, 2), (40, 41), (3, 1100)]


def layouts(x):
    spaced = np.zeros((2 * x.shape[0], 3 * x.shape[1]))[::2, 1::3]
    spaced[...] = x
    return x, np.asfortranarray(x), spaced, x[::-1, ::-1].copy()[::-1, ::-1]


def assert_like_python(function, *args):
    got, want = function(*args), function.python(*args)
    for ours, theirs in zip(
        *(each if isinstance(each, tuple) else (each,) for each in (got, want)), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.parametrize("op", SLICED)
def test_any_axis_and_layout(op, rng):
    for shape, axis in itertools.product(SHAPES, (0, 1, -1, -2)):
        x = 3 * rng.standard_normal(shape)
        want = getattr(reference, op)(wide(x), axis)
        for view in layouts(x):
            assert_close(SLICED[op](view, axis), want)
    assert_like_python(SLICED[op], np.broadcast_to(x[0], (4, x.shape[1])), 0)


@pytest.mark.parametrize("op", SLICED)
def test_special_values_and_empty_slices(op):
    rows = np.array(list(itertools.product([0.5, -1e9, -inf, inf, nan], repeat=3)))
    for x in (rows, np.repeat(rows, 11, axis=1), np.empty((0, 3)), np.empty((20, 0)), np.empty((1, 0))):
        for args in ((x, 1), (x.T.copy(), 0)):
            np.testing.assert_allclose(SLICED[op](*args), SLICED[op].python(*args), rtol=1e-15)


def test_rows_of_each_length(dtype, rng):
    for length in range(1, 70):
        x = rng.standard_normal(length).astype(dtype)
        assert_accurate(dtype.type(logsumexp(x)), reference.logsumexp(wide(x)), np.abs(x).max())
    for length, (first, others, want) in itertools.product(
        (2, 40), [(1, -inf, 1), (-inf, -inf, -inf), (inf, 0, inf), (inf, nan, nan), (0, nan, nan)]
    ):
        np.testing.assert_equal(logsumexp(np.array([first] + [others] * (length - 1), dtype)), want)
    assert logsumexp(np.empty(0, dtype)) == -inf
    assert_accurate(dtype.type(logsumexp(np.array([0, -40], dtype))), np.exp(-40.0))


def test_long_float32_sums_do_not_stall(rng):
    x = rng.uniform(-1, 0, 3_000_000).astype(np.float32)
    p = np.exp(x / 2)
    ops = Jitted(lambda x, p: (nk.softmax(x), nk.logcumsumexp(x), nk.kl_div(x, p, reduction="sum")))
    weights, prefixes, divergence = ops(x, p)
    assert weights.dtype == prefixes.dtype == np.float32
    sums = np.cumsum(np.exp(x.astype(float)))
    assert_accurate(np.float32(logsumexp(x)), np.log(sums[-1]))
    assert_accurate(weights, np.exp(x.astype(float)) / sums[-1])
    assert_accurate(prefixes, np.log(sums), 1)
    assert_accurate(np.float32(divergence), reference.kl_terms(wide(x), wide(p)).sum())


def test_integers():
    x = np.arange(-40, 40, dtype=np.int16)[::-2]
    assert_accurate(logsumexp(x), reference.logsumexp(wide(x)))


def test_weights(rng):
    for shape, axis in itertools.product(SHAPES, (0, 1)):
        x, b = rng.standard_normal(shape), rng.uniform(0.5, 2, shape[1])
        assert_close(weighted(x, b, axis), reference.logsumexp(wide(x), axis, wide(b), keepdims=True))
    for b in ([0.0, 1e300], [1.0, -2.0], [0.0, 0.0]):
        assert_like_python(weighted, np.array([[nan, 1], [0, 0], [inf, -inf]]), np.array(b), 1)
    assert weighted(np.empty((2, 0)), np.empty(0), 1).tolist() == [[-inf], [-inf]]


@pytest.mark.parametrize(("reverse", "exclusive"), list(itertools.product((False, True), repeat=2)))
def test_scan_options_and_out(reverse, exclusive, rng):
    for shape, axis in itertools.product(SHAPES, (0, 1)):
        x = 3 * rng.standard_normal(shape)
        want = reference.logcumsumexp(wide(x), axis, reverse, exclusive)
        same, mirrored = x.copy(), x.copy()
        pairs = [(same, same), (mirrored, mirrored[::-1, ::-1]), *((x, out) for out in layouts(0 * x))]
        for given, out in pairs:
            assert np.shares_memory(scan_into(given, axis, reverse, exclusive, out), out)
            assert_close(out, want)


def test_no_axis_is_one_slice(rng):
    for shape in SHAPES:
        x = rng.standard_normal(shape)
        for view, out in itertools.product(layouts(x), layouts(0 * x)):
            assert_close(softmax_into(view, out), reference.softmax(wide(x)))


def test_kl_div(rng):
    for shape, axis in itertools.product(SHAPES, (0, -1)):
        x, p = rng.uniform(-5, -3, shape), rng.uniform(0.1, 1, shape)
        for view, target in zip(layouts(x), (p, p[:1], p[:, :1], p), strict=True):
            terms = reference.kl_terms(wide(x), wide(target))
            wanted = terms, terms.sum() / shape[0], terms.mean(axis)
            for got, want in zip(kl_divs(view, target, axis), wanted, strict=True):
                assert_close(got, want)
    assert_like_python(kl_divs, np.array([[nan, -inf, 0, -1]]), np.array([[0, 1, -1, 0.5]]), 0)
    for axis in (0, 1):
        assert_like_python(kl_divs, np.empty((0, 2)), np.empty((0, 2)), axis)


def test_log_target_and_a_number_as_input(rng):
    log_p = rng.uniform(-2, 0, 50)
    got = Jitted(lambda log_p: nk.kl_div(-4.0, log_p, log_target=True))(log_p)
    assert_close(got, reference.kl_terms(-4, wide(log_p), log_target=True).mean())


def test_kl_div_logits(rng):
    divergence = Jitted(
        lambda x, t, axis, T: nk.kl_div_logits(x, t, axis, temperature=T), GRID, GRID, AXIS, numba.float64
    )
    for shape, axis in itertools.product(SHAPES, (0, -1)):
        x, t = 3 * rng.standard_normal((2, *shape))
        for view in layouts(x):
            assert_close(divergence(view, t, axis, 1.7), reference.kl_div_logits(wide(x), wide(t), axis, 1.7))
    assert_like_python(divergence, np.array([[0, -1e308, 1], [0, -inf, 0]]), np.array([[0, -1e9, 0]]), 1, 0.5)
    with pytest.raises(ValueError, match="temperature must be a positive"):
        divergence(x, t, 0, 0.0)


def test_where(rng):
    masked = Jitted(lambda x, where, axis: nk.log_softmax(x, axis, where=where))
    for shape, axis in itertools.product(SHAPES, (0, 1)):
        where = rng.random(shape[1]) < 0.7
        assert_like_python(masked, np.where(where, rng.standard_normal(shape), nan), where, axis)
    with pytest.raises(ValueError, match=r"where of shape \(3,\) does not broadcast"):
        masked(np.zeros((2, 1)), np.ones(3, bool), 1)


def test_many_dimensions_and_axes(rng):
    one = Jitted(lambda x, axis: nk.logsumexp(x, axis), BLOCK, AXIS)
    two = Jitted(
        lambda x, i, j: (nk.softmax(x, (i, j)), nk.logsumexp(x, (i, j), keepdims=True)), BLOCK, AXIS, AXIS
    )
    whole = Jitted(lambda x: nk.logsumexp(x), BLOCK)
    for shape in (2, 3, 4, 5), (3, 1, 40, 2), (1, 70, 2, 50), (2, 0, 3, 2):
        x = rng.standard_normal(shape)
        for view in x, x.T, x[:, ::-1, ::2], x.transpose(2, 0, 3, 1), np.broadcast_to(x[:1], shape):
            assert_like_python(whole, view)
            for axis in range(-4, 4):
                assert_like_python(one, view, axis)
            for pair in (0, 1), (3, 1), (-1, -2), (0, 3):
                assert_like_python(two, view, *pair)
    assert_close(one(x := rng.standard_normal((2, 3, 4, 5)), 2), reference.logsumexp(wide(x), 2))
    with pytest.raises(ValueError, match="same axis twice"):
        two(x, 1, -3)


def test_return_sign():
    signed = Jitted(lambda x, b: nk.logsumexp(x, b=b, return_sign=True))
    np.testing.assert_allclose(signed(np.zeros(2), np.array([1.0, -3])), (np.log(2), -1), 1e-15)


def test_a_reduction_may_overwrite_its_bias(rng):
    step = Jitted(lambda moves, alpha: nk.logsumexp(moves, 1, bias=alpha, out=alpha))
    moves, alpha = rng.standard_normal((40, 40)), rng.standard_normal(40)
    want = reference.logsumexp(wide(moves) + alpha, 1)
    assert_close(step(moves, alpha), want)


def test_an_error_can_be_caught():
    @numba.njit
    def guarded(x, axis):
        try:
            return nk.logsumexp(x, axis)
        except Exception:
            return 7.0

    assert (guarded(np.zeros(1), 0), guarded(np.zeros(1), 1)) == (0, 7)


def test_bad_axes_and_shapes_raise_and_leave_out_alone():
    x, out = np.zeros((2, 3)), np.zeros((3, 2))
    with pytest.raises(AxisError, match="axis -3 is out of bounds for array of dimension 2"):
        SLICED["softmax"](x, -3)
    with pytest.raises(ValueError, match="shapes of a and b"):
        weighted(x, np.ones(2), 1)
    with pytest.raises(ValueError, match=r"out has shape \(3, 2\), but the result has shape \(2, 3\)"):
        softmax_into(x, out)
    assert not out.any()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, flag: nk.logsumexp(x, where=x), "where must be boolean"),
        (lambda x, flag: nk.kl_div_logits(x, x, temperature="1"), "temperature must be a number"),
        (lambda x, flag: nk.logsumexp(x, keepdims=flag), "keepdims must be a constant"),
        (lambda x, flag: nk.logsumexp(x, (0, 1.0)), "axis must be None, an integer or a tuple"),
        (lambda x, flag: nk.logsumexp([1.0]), "a must be a real array or a number"),
        (lambda x, flag: nk.softmax(x * 1j), "x must be a real array"),
        (lambda x, flag: nk.softmax(x, out=x[0]), "out must be a writable 2-D array of float64"),
        (lambda x, flag: nk.logcumsumexp(x), "axis must be given"),
        (lambda x, flag: nk.logcumsumexp(x, 0, reverse="yes"), "reverse must be True or False"),
        (lambda x, flag: nk.kl_div(x, x, reduction="max"), "reduction must be one of 'none'"),
        (lambda x, flag: nk.kl_div(x, x, reduction="none", axis=0), "axis is for the reductions"),
    ],
)
def test_what_is_unsupported_is_named(use, message):
    with pytest.raises(TypingError, match=f"in @njit code: {message}"):
        numba.njit(use)(np.zeros((2, 2)), True)


def test_lazy_matrices_and_making_groups_are_refused():
    x = np.zeros((2, 2))
    with pytest.raises(TypingError, match="DotProducts in @njit code: lazy matrices are not supported"):
        numba.njit(lambda x: nk.logsumexp(nk.DotProducts(x, x), 1))(x)
    with pytest.raises(TypingError, match="SquaredDistances in @njit code: lazy matrices are not supported"):
        numba.njit(lambda x: nk.logsumexp(x, 1))(nk.SquaredDistances(x, x))
    for use in lambda x: nk.Groups(x), lambda x: nk.Groups.from_lengths(x):
        with pytest.raises(TypingError, match="make it in Python and pass it in"):
            numba.njit(use)(np.zeros(2, int))


def test_a_row_needs_no_allocation_and_no_planning():
    function, x = numba.njit(lambda x: nk.logsumexp(x)), np.zeros(3)
    function(x)
    assert not re.search("malloc|MemInfo_alloc|drive_", function.inspect_llvm((numba.typeof(x),)))


CACHED = """
import numba, numpy as np, numkern as nk

@numba.njit(cache=True, parallel=True, fastmath=True)
def by_rows(x):
    out = np.empty(len(x))
    for k in numba.prange(len(x)):
        linear = nk.linearize(nk.logsumexp, x[k])
        out[k] = linear.value * linear.vjp().sum()
    return out

@numba.njit(cache=True)
def inner(x, axis):
    return nk.logsumexp(x, axis)

@numba.njit(cache=True)
def by_axis(x, axis):
    return inner(x, axis)
"""


def test_prange_and_the_cache_with_either_import_first(tmp_path):
    (tmp_path / "user.py").write_text(CACHED)
    check = """
        import numpy as np, user
        x = np.random.default_rng(0).standard_normal((500, 7))
        for got in (user.by_rows(x), user.by_axis(x, 1)):
            np.testing.assert_allclose(got, np.log(np.exp(x).sum(1)), atol=1e-14)
        print([len(f.stats.cache_hits) for f in (user.by_rows, user.by_axis)])
    """
    numba_first = "import numba; numba.njit(lambda: 1)()"
    assert run_script(f"\n        {numba_first}{check}", tmp_path) == "[0, 0]"
    assert run_script(f"\n        import numkern{check}", tmp_path) == "[1, 1]"
