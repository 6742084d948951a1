"""`stacked=True` equals a loop over the directions, for every op."""

import numpy as np
import pytest

import numkern as nk
from numkern._commands.cases import CASES

from ..kit.accuracy import assert_close

COUNT = 3


def assert_like_a_loop(linear, point, rng, g_shape=None):
    shape = np.shape(linear.value) if g_shape is None else g_shape
    g, *v = (rng.standard_normal((COUNT, *own)) for own in (shape, *map(np.shape, point)))
    each = [tuple(x[k, ...] for x in v) for k in range(COUNT)]
    got = (
        *linear.vjp(g, stacked=True),
        linear.jvp(tuple(v), stacked=True),
        *linear.hvp(g[0, ...], tuple(v), stacked=True),
    )
    looped = [
        (*linear.vjp(g[k, ...]), linear.jvp(each[k]), *linear.hvp(g[0, ...], each[k])) for k in range(COUNT)
    ]
    for result, want in zip(got, zip(*looped, strict=True), strict=True):
        assert_close(result, np.stack(want), 64)


@pytest.mark.parametrize(
    "name", [name for name in CASES if CASES[name].order > 1 and not name.startswith("gaussian")]
)
def test_every_op(name, rng):
    case = CASES[name]
    shape = case.shapes[-1] if case.shapes else (COUNT, 70)
    arrays = case.build(shape, float)
    assert_like_a_loop(case.linearize(arrays, case.settings(shape, 1, np.asarray)), arrays.values(), rng)


@pytest.mark.parametrize("op", [nk.logsumexp, nk.log_softmax, nk.logcumsumexp])
@pytest.mark.parametrize("groups", [None, [1, 0, 1]], ids=["dense", "groups"])
@pytest.mark.parametrize("g_shape", [(), (1,), None], ids=str)
def test_the_stack_is_split_off_before_anything_broadcasts(op, groups, g_shape, rng):
    x, bias = rng.standard_normal((COUNT, COUNT, COUNT)), rng.standard_normal(COUNT)
    options = {"exclusive": True} if op is nk.logcumsumexp else {}
    wrt = "a" if op is nk.logsumexp else "x", "bias"
    assert_like_a_loop(
        nk.linearize(op, x, 1, bias=bias, groups=groups, **options, wrt=wrt), (x, bias), rng, g_shape
    )


def test_on_each_device(device, rng):
    x, table = rng.standard_normal((2, 4, 12))
    assert_like_a_loop(device.linearize(nk.logsumexp, x, 1, wrt=("a",)), [x], rng)
    assert_like_a_loop(device.linearize(nk.embedding, np.array([3, 0]), table, wrt=("weight",)), [table], rng)


def test_out_and_no_directions():
    linear, out = nk.linearize(nk.logsumexp, [0.0, 0], wrt=("a",)), np.eye(2)
    assert linear.hvp(1.0, (out,), stacked=True, out=(out,))[0] is out
    assert out.tolist() == [[0.25, -0.25], [-0.25, 0.25]]
    assert linear.jvp((np.empty((0, 2)),), stacked=True).shape == (0,)


def test_errors():
    linear = nk.linearize(nk.kl_div, np.zeros(2), np.ones(2), wrt=("input", "target"))
    with pytest.raises(ValueError, match=r"stacked=True needs .* g has shape \(\)"):
        linear.vjp(stacked=True)
    with pytest.raises(ValueError, match=r"v for target has shape \(4, 2\)"):
        linear.jvp((np.ones((3, 2)), np.ones((4, 2))), stacked=True)
    with pytest.raises(ValueError, match="behind its first axis"):
        linear.jvp((np.ones(2), np.ones(2)), stacked=True)
    with pytest.raises(ValueError, match="sparse"):
        nk.linearize(nk.embedding, [0], np.ones((1, 1)), sparse=True).vjp([1.0], stacked=True)
