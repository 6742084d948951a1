"""A shape that was never seen runs on a plan for its pattern, and gives the bits of its own plan."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.stats import norm

import numkern as nk
from numkern._cpu import planning
from numkern._dispatch.plans import launch

from ..kit.plans import forget_plans


class Roundabout(np.ndarray):
    """Only NumPy's own class takes a shortcut, so these arrays get a plan of their own."""


@pytest.fixture
def own_plans(monkeypatch):
    """A `Roundabout` then shares no lowering with other shapes either."""
    monkeypatch.setattr(launch, "plan_by_pattern", lambda *_: None)


def roundabout(arrays):
    return {name: array.view(Roundabout) for name, array in arrays.items()}


def same_bits(found, wanted):
    assert (type(found), found.shape, found.dtype) == (type(wanted), wanted.shape, wanted.dtype)
    assert found.tobytes() == wanted.tobytes()


# Around the vectors' widths, the change of direction, a tile's size and the limit of one thread.
LENGTHS = 2, 3, 4, 7, 16, 17, 47, 48, 49, 64, 65, 95, 96, 97, 129, 1024, 1025, 2049, 5000
ROWS = [(rows, length) for rows in (2, 3, 17, 100, 1100) for length in LENGTHS if rows * length < 40_000]
SHAPES = [(n,) for n in (0, 1, *LENGTHS, 32_768, 32_769, 70_000)] + ROWS + [(1, 5), (5, 1), (0, 5), (1, 9)]
SHAPES += [(2, 3, 4), (3, 2, 70), (4, 5, 6), (3, 3, 5), (6, 6, 2)]


def logits(rng, shape, dtype):
    return np.where(rng.random(shape) < 0.05, -np.inf, 3 * rng.standard_normal(shape)).astype(dtype)


def row(rng, shape, dtype):
    return rng.random(shape[-1]).astype(dtype)


def mask(rng, shape, dtype):
    return rng.random(shape) < 0.7


def positive(rng, shape, dtype):
    return rng.random(shape).astype(dtype)


PAIR = {"input": logits, "target": positive}
CALLS = {
    "logsumexp": (nk.logsumexp, {"a": logits}, {"axis": -1}, "d"),
    "all axes": (nk.logsumexp, {"a": logits}, {"keepdims": True}, "d"),
    "tuple of axes": (nk.logsumexp, {"a": logits}, {"axis": (-1,)}, "d"),
    "first axis": (nk.logsumexp, {"a": logits}, {"axis": 0}, "d"),
    "bias and mask": (nk.logsumexp, {"a": logits, "bias": row, "where": mask}, {"axis": -1}, "d"),
    "softmax": (nk.softmax, {"x": logits}, {"axis": -1}, "f"),
    "scan": (nk.logcumsumexp, {"x": logits}, {"axis": -1}, "d"),
    "reverse scan": (nk.logcumsumexp, {"x": logits}, {"axis": -1, "reverse": True}, "d"),
    "mean": (nk.kl_div, PAIR, {}, "d"),
    "batchmean": (nk.kl_div, PAIR, {"reduction": "batchmean"}, "d"),
    "elementwise": (nk.kl_div, {"input": logits, "target": row}, {"reduction": "none"}, "d"),
    "two passes": (nk.kl_div_logits, {"input": positive, "target": logits}, {"temperature": 2.0}, "f"),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_shape_gives_the_bits_of_its_own_plan(call, own_plans):
    op, builders, options, dtype = CALLS[call]
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        arrays = {name: build(rng, shape, dtype) for name, build in builders.items()}
        wanted = op(**roundabout(arrays), **options)
        g = rng.standard_normal(wanted.shape).astype(dtype)
        for _ in range(2):
            same_bits(op(**arrays, **options), wanted)
        for value_first in (False, True):
            short, long = (nk.linearize(op, **each, **options) for each in (arrays, roundabout(arrays)))
            if value_first:
                same_bits(short.value, long.value)
            same_bits(short.vjp(), long.vjp())
            same_bits(short.vjp(g), long.vjp(g))
            same_bits(short.value, long.value)


def with_gaps(x):
    return np.repeat(x, 2, axis=-1)[..., ::2]


def cut_from_wider(x):
    return np.concatenate([x, x[..., :3]], axis=-1)[..., : x.shape[-1]]


LAYOUTS = {
    "C order": np.asarray,
    "Fortran order": np.asfortranarray,
    "axes swapped": lambda x: x.swapaxes(0, 1).copy().swapaxes(0, 1),
    "with gaps": with_gaps,
    "cut from wider rows": cut_from_wider,
    "backwards": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}
EXTENTS = 1, 2, 3, 5, 8, 17, 23, 24, 40, 70, 300, 1100


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_shapes_of_any_layout_are_right(layout, own_plans):
    rng = np.random.default_rng(0)
    shapes = [rng.choice(EXTENTS, ndim) for ndim in (2, 3) for _ in range(120)]
    for x in [LAYOUTS[layout](rng.standard_normal(shape)) for shape in shapes if shape.prod() < 20_000]:
        for axis in (None, *range(x.ndim), (0, -1)):
            for op, peer in (nk.logsumexp, special.logsumexp), (nk.softmax, special.softmax):
                same_bits(found := op(x, axis), op(x.view(Roundabout), axis))
                assert_allclose(found, peer(x, axis), rtol=1e-13, atol=1e-15)
        for axis in range(x.ndim):
            found = nk.logcumsumexp(x, axis, reverse=True)
            same_bits(found, nk.logcumsumexp(x.view(Roundabout), axis, reverse=True))
            wanted = np.log(np.exp(np.flip(x, axis)).cumsum(axis))
            assert_allclose(np.flip(found, axis), wanted, rtol=1e-13, atol=1e-14)
            assert_allclose(nk.linearize(nk.logsumexp, x, axis).vjp(), special.softmax(x, axis), rtol=1e-13)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_of_several_launches_give_the_bits_of_their_own_plans(layout, monkeypatch):
    def results():
        rng = np.random.default_rng(0)
        for shape in [rng.choice(EXTENTS[:7], ndim) for ndim in (2, 3) for _ in range(40)]:
            x, bias = LAYOUTS[layout](rng.standard_normal(shape)), rng.standard_normal(shape[-1])
            for axis in range(x.ndim):
                labels = rng.integers(shape[axis], size=np.delete(shape, axis))
                loss = nk.linearize(nk.cross_entropy, x, labels, axis, label_smoothing=0.1)
                total = nk.linearize(nk.logsumexp, x, axis, bias=bias, wrt="bias")
                yield from (loss.value, loss.vjp(), total.vjp(), total.jvp(bias))

    shared = list(results())
    forget_plans()
    monkeypatch.setattr(launch, "plan_by_pattern", lambda *_: None)
    for found, wanted in zip(shared, results(), strict=True):
        same_bits(found, wanted)


def test_a_result_keeps_its_inputs_order():
    for n in range(4, 9):
        assert nk.softmax(np.ones((n, 3)).T, 0).flags.f_contiguous


def test_out_is_checked_at_every_call():
    for n in (5, 6, 7, 7):
        x = np.linspace(0, 1, n + 1)
        wanted, out = special.softmax(x[1:]), np.empty(n)
        assert nk.softmax(x[1:], out=out) is out
        assert_allclose(out, wanted, rtol=1e-14)
        assert_allclose(nk.softmax(out, out=out), special.softmax(wanted), rtol=1e-14)
        assert_allclose(nk.softmax(x[1:], out=x[:-1]), wanted, rtol=1e-14)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        nk.softmax(x[1:], out=out)
    with pytest.raises(ValueError, match="out has shape"):
        nk.softmax(x[1:], out=x)


def test_a_sign_comes_with_each_new_shape():
    for n in range(3, 7):
        size, sign = nk.logsumexp(np.zeros((2, n)), 1, np.array([[1.0], [-1.0]]), return_sign=True)
        assert_allclose(size, np.log(n), rtol=1e-15)
        assert_array_equal(sign, [1, -1])


def test_the_other_derivatives_go_on_from_a_shortcuts_state():
    for n in range(3, 7):
        x, v = np.arange(n, dtype=float), np.eye(n)
        linear, p = nk.linearize(nk.logsumexp, x), np.exp(x) / np.exp(x).sum()
        assert_allclose(linear.vjp(2.0), 2 * p, rtol=1e-14)
        assert_allclose(linear.hvp(1, v, stacked=True), np.diag(p) - np.outer(p, p), rtol=1e-13)
        assert_allclose(linear.jvp(v[0]), p[0], rtol=1e-14)
        assert_array_equal(linear.vjp(out=np.empty(n)), linear.vjp())


def test_several_gradients():
    for n in range(3, 7):
        x, p = np.linspace(-2, -1, n), np.linspace(0.1, 0.5, n)
        by_input, by_target = nk.linearize(nk.kl_div, x, p, wrt=("input", "target")).vjp()
        assert_allclose(by_input, -p / n, rtol=1e-14)
        assert_allclose(by_target, (np.log(p) + 1 - x) / n, rtol=1e-14)


def test_calls_that_differ_in_one_detail_are_told_apart():
    x = np.arange(9.0).reshape(3, 3)
    arrays = x, x.T, x[::-1], x[:2], x[0], x.astype(">f8"), x.astype(np.int64), x.reshape((1,) * 62 + (3, 3))
    for _ in range(3):
        for a in arrays:
            assert_allclose(nk.logsumexp(a, -1), np.log(np.exp(a).sum(-1)), rtol=1e-15)
        for a in arrays[1], arrays[-1]:  # the second has a key that is too long
            assert_allclose(nk.logsumexp(a, b=a + 1), np.log(((a + 1) * np.exp(a)).sum()), rtol=1e-15)
            assert_allclose(nk.logsumexp(a, bias=a + 1), np.log(np.exp(2 * a + 1).sum()), rtol=1e-15)


def test_an_option_is_not_taken_for_a_dead_one_at_the_same_address():
    x, target = np.array([0.0, 1.0]), np.zeros(2)
    for _ in range(3):
        for k in range(1, 5):
            found = nk.kl_div_logits(x, target, temperature=k / 2)
            assert_allclose(found, np.log(np.cosh(1 / k)), rtol=1e-13)


def test_a_known_pattern_hides_no_error():
    for n in (3, 4):
        nk.kl_div(np.zeros(n), np.ones(n))
        linear = nk.linearize(nk.softmax, np.zeros(n))
        linear.vjp(np.ones(n))
        nk.logsumexp(np.ones((2, n)), (1,))
    with pytest.raises(TypeError, match="axis"):
        nk.logsumexp(np.ones((2, 4)), (True,))
    with pytest.raises(ValueError, match="do not broadcast"):
        nk.kl_div(np.zeros(3), np.ones(4))
    with pytest.raises(ValueError, match="g of shape"):
        linear.vjp(np.ones(3))


@pytest.fixture
def plans(monkeypatch):
    """The work that gets a plan of its own."""
    found, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda work: found.append(work) or plan(work))
    return found


def test_a_ragged_loop_makes_few_plans(plans):
    for n in range(300, 400):
        x = np.zeros((3, n))
        assert_array_equal(nk.logsumexp(x, 1), nk.logsumexp(x[0]))
        assert_allclose(nk.linearize(nk.logsumexp, x, 1).vjp(), 1 / n, rtol=1e-15)
        assert_allclose(nk.logsumexp(x.T.copy(), 0), nk.logsumexp(np.zeros((3, 500))[:, :n], 1), rtol=1e-15)
    assert len(plans) <= 6


@pytest.mark.parametrize("rows", [7, 40])
def test_any_number_of_indices_and_bags(rows, plans):
    rng = np.random.default_rng(0)
    weight = rng.integers(-9, 9, (rows, 5)).astype(np.float32)
    padded = np.where(np.arange(rows)[:, None] == rows - 2, 0, weight)
    for n in range(8, 120):
        indices, first = rng.integers(0, rows, (n, n // 4)), np.array([0, n // 2])
        assert_array_equal(nk.embedding(indices, weight, -2), padded[indices])
        assert_array_equal(nk.embedding_bag(indices[:9], weight, mode="max"), weight[indices[:9]].max(1))
        flat = indices[:, 0].copy()
        sums = nk.embedding_bag(flat, weight, first, mode="sum")
        assert_array_equal(sums, np.add.reduceat(weight[flat], first))
    assert len(plans) < 50
    with pytest.raises(IndexError, match=rf"indices\[0, 0\] is {rows}"):
        nk.embedding(np.full((130, 3), rows), weight, -2)


def test_padding_is_checked_against_each_table():
    indices = np.zeros(9, int)
    for rows in (7, 6):
        nk.embedding(indices, np.ones((rows, 3)), 5)
    with pytest.raises(IndexError, match="padding_idx"):
        nk.embedding(indices, np.ones((5, 3)), 5)


@pytest.mark.parametrize("components", [(), (3,), (8,)])
def test_any_number_of_points(components, plans):
    rng = np.random.default_rng(0)
    loc, scales = rng.standard_normal((*components, 2)), rng.uniform(1, 2, (*components, 2))
    dist = nk.MultivariateNormal(loc, scale_tril=scales[..., None] * np.eye(2))
    for n in range(130):
        x = rng.standard_normal((n, *(1,) * len(components), 2))
        found = dist.log_prob(x)
        assert_allclose(found, norm.logpdf(x, loc, scales).sum(-1), rtol=1e-14)
        same_bits(found, dist.log_prob(x.view(Roundabout)))
    assert len(plans) < 15
