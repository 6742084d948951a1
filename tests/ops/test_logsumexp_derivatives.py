"""Derivatives of logsumexp, softmax and log_softmax, on each device."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit import reference
from ..kit.accuracy import assert_close, eps
from ..kit.derivatives import all_derivatives, check_op
from ..kit.devices import Cpu
from .test_logsumexp import OPS, SLICINGS

MAIN = {"logsumexp": "a", "softmax": "x", "log_softmax": "x"}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("shape", "axis"), SLICINGS, ids=str)
@pytest.mark.slow_if_emulated
def test_to_second_order(device, op, shape, axis, rng):
    check_op(device, getattr(nk, op), {MAIN[op]: 3 * rng.standard_normal(shape)}, axis=axis)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow_if_emulated
def test_with_where(device, op, rng):
    where = rng.random((6, 40)) < 0.5
    where[0] = False
    check_op(device, getattr(nk, op), {MAIN[op]: 3 * rng.standard_normal(where.shape)}, axis=1, where=where)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "axis", "keepdims"),
    [
        ((9, 70), (9, 70), 1, False),
        ((9, 70), (70,), 1, True),
        ((9, 70), (9, 1), 0, False),
        ((3000, 7), (7,), 1, False),
        ((5, 1, 12), (6, 1), (0, 1), False),
        ((40,), (), None, False),
    ],
    ids=str,
)
@pytest.mark.slow_if_emulated
def test_weights_to_second_order(device, a_shape, b_shape, axis, keepdims, rng):
    point = {"a": 3 * rng.standard_normal(a_shape), "b": np.array(rng.uniform(1, 3, b_shape))}
    check_op(device, nk.logsumexp, point, axis=axis, keepdims=keepdims)


@pytest.mark.parametrize("name", ["a", "b"])
def test_by_one_of_two_arguments_with_signed_weights(name, rng):
    both = {"a": rng.standard_normal((4, 30)), "b": rng.uniform(-1, 4, 30)}
    point = {name: both.pop(name)}
    check_op(Cpu(), nk.logsumexp, point, **both, axis=1, where=rng.random((4, 30)) < 0.9)


@pytest.mark.parametrize("op", [*OPS, "weighted"])
@pytest.mark.parametrize("x", [[-3, 41, 1, 0], [-1e9, -1e9, -1e9 - 64, -1e9]], ids=["saturated", "large"])
@pytest.mark.slow_if_emulated
def test_each_entry_keeps_its_relative_accuracy(device, op, x, dtype):
    point = {MAIN.get(op, "a"): np.array(x, dtype)}
    v = (np.array([1, -2, 4, 7], dtype),)
    if op == "weighted":
        op, point["b"], v = "logsumexp", np.array([2, 3, 1, 0.5], dtype), (*v, np.array([1, 1, 2, 3], dtype))
    g = np.array(3 if op == "logsumexp" else [-1, 9, 2, 7], dtype)
    got = all_derivatives(device.linearize(getattr(nk, op), **point, wrt=tuple(point)), g, v)
    want = all_derivatives(reference.Linearization(getattr(reference, op), point, tuple(point)), g, v)
    for result, exact in zip(got, want, strict=True):
        assert result.dtype == dtype
        assert_allclose(result, exact, rtol=32 * eps(dtype))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kept", [[1, 2], [inf, inf]], ids=["finite", "infinite"])
def test_dropped_entries_ignore_nan(device, op, kept):
    """Entries at +inf act as equal finite ones do, and leave no weight for finite entries."""
    x = np.array([[kept[0], -inf, kept[1], 5 if inf in kept else -inf], [-inf] * 4])
    v = np.array([[1, nan, 3, nan], [nan] * 4])
    g = np.array([2, nan]) if op == "logsumexp" else np.array([[2, nan, -1, nan], [nan] * 4])
    got = all_derivatives(device.linearize(getattr(nk, op), x, 1, wrt=(MAIN[op],)), g, (v,))
    exact = reference.Linearization(getattr(reference, op), {MAIN[op]: np.minimum(kept, 9)}, (MAIN[op],))
    for result, live in zip(
        got, all_derivatives(exact, g[0] if g.ndim == 1 else g[0, ::2], (v[0, ::2],)), strict=True
    ):
        want = np.zeros(result.shape)
        want[0 if result.ndim == 1 else (0, slice(None, None, 2))] = live
        assert_allclose(result, want, 1e-14, 1e-16)


@pytest.mark.parametrize("op", OPS)
def test_nan_stays_in_its_slice(device, op):
    x = np.array([[0, -900, 1], [nan, inf, 1], [0, 1, 2]])
    v = np.array([[1, nan, 1], [1, 1, 1], [1, 2, 3]])
    linear = device.linearize(getattr(nk, op), x, 1)
    for result in (linear.jvp(v), linear.hvp(np.ones(linear.value.shape), v)):
        assert np.isnan(result[:2]).all()
        assert np.isfinite(result[2]).all()


def test_zero_weights(device):
    a, b = np.array([[0, 1, nan], [0, 700, -inf]]), np.array([[1.0, 0, 0], [2, 0, 1]])
    for_a, for_b = device.linearize(nk.logsumexp, a, 1, b, wrt=("a", "b")).vjp(np.ones(2))
    assert_array_equal(for_a, [[1, 0, 0], [1, 0, 0]])
    assert_allclose(for_b, [[1, np.e, nan], [0.5, np.exp(700) / 2, 0]], 1e-14)


def test_a_zero_tangent_for_a_zero_weight_far_above_the_peak(device):
    b = np.array([0.0, 1, 1])
    linear = device.linearize(nk.logsumexp, np.array([1000.0, 1, 2]), b=b, wrt=("a", "b"))
    assert_allclose(linear.jvp((0 * b, b)), 1)


def test_infinite_entries_share_in_proportion_to_b(device):
    linear = device.linearize(nk.logsumexp, np.array([inf, 9, inf]), b=np.array([1.0, 5, 3]), wrt=("a", "b"))
    assert_array_equal(linear.vjp(np.array(1.0)), [[0.25, 0, 0.75], [0.25, 0, 0.25]])


@pytest.mark.parametrize("op", OPS)
def test_every_kind_of_array(kind, op, rng):
    x, v = rng.standard_normal((2, 9, 60))
    clean = nk.linearize(getattr(nk, op), x, 1, wrt=(MAIN[op],))
    g = rng.standard_normal(clean.value.shape)
    got = all_derivatives(
        nk.linearize(getattr(nk, op), kind.put(x), 1, wrt=(MAIN[op],)), kind.put(g), (kind.put(v),)
    )
    for result, want in zip(got, all_derivatives(clean, g, (v,)), strict=True):
        assert_close(kind.get(result), want)
