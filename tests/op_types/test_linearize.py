"""What `linearize` promises for every op."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

X = np.array([[0.0, 1, 2], [3, 5, 4]])


def test_g_defaults_to_ones_and_broadcasts():
    linear = nk.linearize(nk.log_softmax, X, axis=1)
    assert_array_equal(linear.vjp(), linear.vjp(np.ones((2, 3))))
    assert_array_equal(linear.vjp([1, 2, 3]), linear.vjp(np.array([[1.0, 2, 3]] * 2)))
    assert_array_equal(linear.hvp(None, X), linear.hvp(np.ones((2, 3), bool), X.astype(np.uint8)))


def test_a_gradient_has_its_arguments_shape_and_floating_dtype():
    for_a, for_b = nk.linearize(nk.logsumexp, X.astype("f2"), 1, [[1], [2]], wrt=("a", "b")).vjp()
    assert (for_a.shape, for_a.dtype, for_b.shape, for_b.dtype) == ((2, 3), "f2", (2, 1), "f8")
    assert_allclose(for_b, [[1], [0.5]])
    assert_allclose(nk.linearize(nk.logsumexp, X, 1, 4.0, wrt="b").vjp(), 0.5)


def test_wrt_sets_the_order():
    forward, backward = (
        nk.linearize(nk.logsumexp, X, b=X[0], wrt=wrt).vjp() for wrt in (("a", "b"), ("b", "a"))
    )
    assert [each.tolist() for each in forward] == [each.tolist() for each in backward[::-1]]


@pytest.mark.parametrize("op", [nk.logsumexp, nk.softmax, nk.log_softmax])
def test_value_is_kept_and_writing_to_it_changes_nothing(op):
    want = nk.linearize(op, X, 1).hvp(2.0, X)
    linear = nk.linearize(op, X, 1)
    assert_array_equal(linear.value, op(X, 1))
    linear.value[...] = 7
    assert np.all(linear.value == 7)
    assert_array_equal(linear.hvp(2.0, X), want)


@pytest.mark.parametrize("before", [(nk.softmax,), (nk.embedding, [3])], ids=["softmax", "embedding"])
def test_an_input_reshaped_afterwards_is_an_error_and_no_crash(before):
    x = np.zeros((4, 6))
    linear = nk.linearize(*before, x)
    x.resize((2, 2), refcheck=False)
    with pytest.raises(ValueError, match="shape"):
        linear.vjp()


def test_out(device):
    x = device.put(X.copy())
    linear = nk.linearize(nk.softmax, x, 1)
    want, v = device.get(linear.jvp(x)), device.put(X.copy())
    assert linear.jvp(v, out=v) is v
    assert_array_equal(device.get(v), want)


def test_out_for_several_gradients_may_overlap_the_tangents():
    linear = nk.linearize(nk.logsumexp, X, 1, X + 1, wrt=("a", "b"))
    v = X.copy(), X[::-1].copy()
    want = linear.hvp(1.0, v)
    assert_array_equal(linear.hvp(1.0, v, out=(np.empty((2, 3)), np.empty((2, 3)))), want)
    assert linear.hvp(1.0, v, out=v)[1] is v[1]
    assert_array_equal(v, want)


def test_one_bad_out_leaves_the_other_as_it_was():
    first = np.zeros((2, 3))
    with pytest.raises(ValueError, match="out has dtype float32"):
        nk.linearize(nk.logsumexp, X, 1, X, wrt=("a", "b")).vjp(out=(first, np.zeros((2, 3), "f4")))
    assert not first.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.linearize(np.exp, X), NotImplementedError, "exp"),
        (lambda: nk.linearize(X), TypeError, "f must be"),
        (lambda: nk.linearize(nk.softmax, X, out=X.copy()), ValueError, "out="),
        (lambda: nk.linearize(nk.logsumexp, X, return_sign=True), ValueError, "return_sign"),
        (lambda: nk.linearize(nk.softmax, X, axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda: nk.linearize(nk.softmax, X, axes=1), TypeError, "axes"),
        (lambda: nk.linearize(nk.softmax, X + 1j), NotImplementedError, "complex"),
        (lambda: nk.linearize(nk.kl_div, X, X + 1j), NotImplementedError, "complex"),
        (lambda: nk.linearize(nk.softmax, X, wrt="a"), ValueError, "wrt='a'"),
        (lambda: nk.linearize(nk.softmax, X, wrt="where"), NotImplementedError, "where"),
        (lambda: nk.linearize(nk.softmax, X, wrt=("x", "x")), ValueError, "different names"),
        (lambda: nk.linearize(nk.logsumexp, X, wrt="b"), ValueError, "no b was given"),
        (lambda: nk.linearize(nk.logsumexp, X, 1).vjp([1, 2, 3]), ValueError, r"g of shape \(3,\)"),
        (lambda: nk.linearize(nk.logsumexp, X, 1).vjp("1"), TypeError, "g must hold numbers"),
        (lambda: nk.linearize(nk.logsumexp, X, 1).jvp(X.T), ValueError, r"v has shape \(3, 2\)"),
        (lambda: nk.linearize(nk.logsumexp, X, 1).jvp(None), TypeError, "v for a"),
        (lambda: nk.linearize(nk.logsumexp, X, b=X, wrt=("a", "b")).jvp(X), ValueError, "tuple of 2"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
