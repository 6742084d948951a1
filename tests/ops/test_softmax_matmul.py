"""softmax_matmul of an ordinary array. Lazy input is in tests/op_types/test_lazy.py."""

import numpy as np
import pytest
import scipy.special
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
from numkern._op_types.linearize import _RULES
from numkern._op_types.op import OPS

from ..kit.accuracy import eps
from ..kit.derivatives import all_derivatives, check_op
from ..kit.devices import Cpu

SHAPES = [((4, 5), (5, 3)), ((2, 1, 4, 5), (3, 5, 2)), ((2, 4, 5), (5,)), ((5,), (2, 5, 3)), ((5,), (5,))]


@pytest.fixture(autouse=True, params=["kernels", "blocks"])
def _both_ways(request, monkeypatch):
    """Small arrays as they are treated, and as large ones are."""
    if request.param == "blocks":
        op = OPS["softmax_matmul"]
        monkeypatch.setattr(op, "can_repeat", lambda call: False)
        monkeypatch.setattr(op, "call", lambda *values: op.evaluate(op.sort(values)))
        monkeypatch.setitem(_RULES, op.function, lambda *args, **given: op.rule(op.bind(*args, **given)))


def random_point(rng, shapes):
    x, values = (rng.standard_normal(shape) for shape in shapes)
    return {"x": x, "values": values, "bias": rng.standard_normal(x.shape[-1])}


@pytest.mark.parametrize("shapes", [*SHAPES, ((0, 5), (5, 3)), ((4, 5), (5, 0))])
def test_value_and_derivatives(shapes, rng):
    point, where = random_point(rng, shapes), np.arange(5) != 1
    weights = scipy.special.softmax(np.where(where, point["x"] + point["bias"], -inf), -1)
    assert_allclose(
        nk.softmax_matmul(**point, where=where), weights @ point["values"], atol=1e-15, strict=True
    )
    check_op(Cpu(), nk.softmax_matmul, point, where=where)
    for name in ("x", "values"):
        check_op(Cpu(), nk.softmax_matmul, {name: point[name]}, **{k: point[k] for k in point if k != name})


def test_nothing_to_average_and_dropped_nan(device):
    x, values = np.float32([[0, log(3), -inf], [-inf] * 3]), np.float32([[4], [8], [nan]])
    assert_allclose(device.call(nk.softmax_matmul, x, values), [[7], [0]], rtol=1e-6)
    assert_array_equal(nk.softmax_matmul(np.ones((2, 0)), np.ones((0, 3))), np.zeros((2, 3)))


def test_dropped_nan_spoils_no_derivative():
    x, values = np.array([[0, log(3), -inf], [-inf] * 3]), np.array([[4.0], [8.0], [nan]])
    linear = nk.linearize(nk.softmax_matmul, x, values, wrt=("x", "values"))
    by_x, by_values = linear.vjp()
    assert_allclose(by_x, [[-0.75, 0.75, 0], [0, 0, 0]])
    assert_allclose(by_values, [[0.25], [0.75], [0]])
    assert all(np.isfinite(each).all() for each in all_derivatives(linear, 1, (np.ones((2, 3)), values)))


def test_nan_that_is_not_dropped_counts_however_little_it_weighs():
    got = nk.softmax_matmul([[0, -1e9], [0, -inf]], [[1.0, 2.0], [3.0, nan]])
    assert_array_equal(got, [[1, nan], [1, 2]])


def test_a_long_average_is_accurate(rng):
    x, values = np.float32(rng.standard_normal((2, 10**6))), np.full((10**6, 2), 0.1, np.float32)
    x[1] = 0
    assert_allclose(nk.softmax_matmul(x, values), values[:2], rtol=8 * eps(x.dtype))


def test_a_bias_may_broadcast_x(rng):
    x, bias, values = rng.standard_normal(5), rng.standard_normal((4, 5)), rng.standard_normal((5, 2))
    assert_allclose(nk.softmax_matmul(x, values, bias=bias), scipy.special.softmax(x + bias, 1) @ values)
    check_op(Cpu(), nk.softmax_matmul, {"x": x, "values": values, "bias": bias})


@pytest.mark.parametrize(
    ("x", "values", "message"),
    [
        ((4, 5), (4, 3), r"x of shape \(4, 5\) and values"),
        ((), (1,), "do not fit"),
        ((2, 4, 5), (3, 5, 1), "batches"),
    ],
)
def test_shapes_that_do_not_fit(x, values, message):
    with pytest.raises(ValueError, match=message):
        nk.softmax_matmul(np.ones(x), np.ones(values))
