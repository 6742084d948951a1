"""Reading a large `value` also does some of the gradient's work, and that changes no result."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import numkern as nk
from numkern._cpu.runtime import compiler

from ..kit.memory import kept_and_peak_bytes
from ..kit.plans import forget_plans

GRADIENTS = {
    nk.logsumexp: lambda p, g, axis: p * np.expand_dims(g, axis),
    nk.softmax: lambda p, g, axis: p * (g - (p * g).sum(axis, keepdims=True)),
    nk.log_softmax: lambda p, g, axis: g - p * g.sum(axis, keepdims=True),
}
LAYOUTS = [
    ("f4", (300, 400), 1),
    ("f4", (300, 600), 0),
    ("f8", (100, 500), 0),
    ("f8", (9000, 7), 1),
    ("f8", (2500, 40), 0),
]


def after_value(op, *arrays, **options):
    linear = nk.linearize(op, *arrays, **options)
    assert_array_equal(linear.value, op(*arrays, **options))
    return linear


@pytest.mark.parametrize(("dtype", "shape", "axis"), LAYOUTS)
@pytest.mark.parametrize("op", GRADIENTS)
def test_kept_exps_give_the_same_bits(op, dtype, shape, axis, rng):
    x = (9 * rng.standard_normal(shape)).astype(dtype)
    g = rng.standard_normal(op(x, axis).shape).astype(dtype)
    want = GRADIENTS[op](special.softmax(x.astype(float), axis), g, axis)
    assert_allclose(after_value(op, x, axis=axis).vjp(g), want, atol=200 * np.finfo(dtype).eps)

    slices = np.moveaxis(x, axis, 1)
    slices[0], slices[1, :2], slices[2, :3], slices[3, 1], slices[4, 2] = (
        -inf,
        inf,
        (nan, inf, -inf),
        -inf,
        99,
    )
    alone, linear = nk.linearize(op, x, axis=axis).vjp(g), after_value(op, x, axis=axis)
    if linear.value.ndim == 2:
        linear.value[...] = 0
    first, second = linear.vjp(g), linear.vjp(g)
    assert not np.shares_memory(first, second)
    assert_array_equal([first, second], [alone, alone])


@pytest.mark.parametrize("op", GRADIENTS)
def test_kept_exps_with_a_bias_and_a_mask(op, rng):
    x, bias = rng.standard_normal((2, 300, 400), "f4")
    options = {"axis": 1, "bias": bias[0], "where": bias > -1}
    linear = after_value(op, x, **options)
    g = rng.standard_normal(linear.value.shape, "f4")
    assert_array_equal(linear.vjp(g), nk.linearize(op, x, **options).vjp(g))


@pytest.mark.parametrize("g", [None, 1, np.ones((), "f4"), 0.3])
def test_a_mean_loss_hands_its_gradient_over_once(g, rng):
    x, labels = rng.standard_normal((300, 100), "f4"), rng.integers(100, size=300)
    want = (special.softmax(x.astype(float), 1) - np.eye(100)[labels]) / 300 * (1 if g is None else g)
    for _ in range(5):  # the later calls repeat a recording
        linear = after_value(nk.cross_entropy, x, labels)
        assert_allclose(first := linear.vjp(g), want, 1e-5)
        assert_array_equal(first, nk.linearize(nk.cross_entropy, x, labels).vjp(g))
        first[...] = 0
        assert_allclose(linear.vjp(g), want, 1e-5)


def test_another_cotangent_frees_that_gradient(rng):
    x, labels = rng.standard_normal((900, 1000), "f4"), rng.integers(1000, size=900)
    after_value(nk.cross_entropy, x, labels).vjp(0.5)  # which compiles
    forget_plans()
    linear = nk.linearize(nk.cross_entropy, x, labels)
    kept, peak = kept_and_peak_bytes(lambda: (linear.value, linear.vjp(0.5)))
    assert kept < x.nbytes < peak


def test_a_loop_that_has_no_use_for_that_gradient_stops_making_it(rng):
    x, labels = rng.standard_normal((1000, 1000), "f4"), rng.integers(1000, size=1000)
    want, out = nk.linearize(nk.cross_entropy, x, labels).vjp(), np.empty_like(x)

    def makes_it_ahead(**options):
        linear = nk.linearize(nk.cross_entropy, x, labels)
        kept, _ = kept_and_peak_bytes(lambda: linear.value)
        assert_array_equal(linear.vjp(**options), want)
        return kept >= x.nbytes

    for options in {"out": out}, {}, {"out": out}:
        found = [makes_it_ahead(**options) for _ in range(6)]
        assert found[3:] == [not options] * 3  # an earlier call may hold the copies that a recording makes


@pytest.mark.parametrize("op", [nk.logsumexp, nk.cross_entropy])
def test_later_calls_need_no_code_that_the_first_did_not(op, rng, monkeypatch):
    arrays = (
        rng.standard_normal((300, 400), "f4"),
        rng.integers(400, size=300) if op is nk.cross_entropy else 1,
    )
    monkeypatch.setattr(compiler, "_traced", {})
    counts = []
    for _ in range(5):
        linear = nk.linearize(op, *arrays)
        linear.value, linear.vjp()
        counts.append(len(compiler._traced))
    assert counts == counts[:1] * 5
