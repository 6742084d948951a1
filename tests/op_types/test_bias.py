"""`bias=`, and `where=` on the scan."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.dask as nkd

from ..kit import reference
from ..kit.accuracy import assert_close
from ..kit.derivatives import check_op
from ..kit.devices import Cpu
from ..kit.laziness import computed
from ..kit.reference import wide

MAIN = {"logsumexp": "a", "softmax": "x", "log_softmax": "x", "logcumsumexp": "x"}
SHAPES = [
    ((9, 70), (70,), 1),
    ((200, 67), (200, 1), 0),
    ((2, 9000), (2, 9000), 1),
    ((5, 1), (7,), 1),
    ((300, 3), (), 1),
]


@pytest.mark.parametrize("op", MAIN)
def test_it_is_the_op_of_the_sum(op, rng):
    for shape, bias_shape, axis in SHAPES:
        x, bias = 30 * rng.standard_normal(shape), np.array(30 * rng.standard_normal(bias_shape))
        want = getattr(reference, op)(wide(x + bias), axis)
        assert_close(getattr(nk, op)(x, axis, bias=bias), want)
        assert_close(
            computed(getattr(nkd, op)(da.from_array(x, (150, max(shape[1] // 3, 1))), axis, bias=bias)), want
        )
        check_op(Cpu(), getattr(nk, op), {MAIN[op]: x / 10, "bias": np.array(bias / 10)}, axis=axis)


def test_by_the_bias_alone_beside_weights_and_a_mask(rng):
    x, where = rng.standard_normal((6, 40)), rng.random((6, 40)) < 0.7
    check_op(Cpu(), nk.logsumexp, {"bias": x[0]}, a=x, b=rng.random((6, 1)), axis=1, where=where)
    for options in ({}, {"reverse": True, "exclusive": True}):
        check_op(Cpu(), nk.logcumsumexp, {"bias": x[0]}, x=x, axis=1, where=where, **options)


def test_a_scan_with_where_on_each_device(device):
    x, where = np.array([nan, 0, inf, 0]), np.array([False, True, False, True])
    assert_allclose(
        device.call(nk.logcumsumexp, x, bias=np.ones(4), where=where), [-inf, 1, 1, 1 + log(2)], 1e-15
    )


def test_dropped_entries_and_huge_addends(dtype):
    lowest = np.finfo(dtype).min
    x, bias = np.array([[nan, inf, -inf, 1, lowest], [-inf, -inf, nan, 0, lowest]], dtype)
    assert_array_equal(nk.softmax(x, bias=bias), [0, 0, 0, 1, 0])
    assert_array_equal(nk.softmax(x[[4, 4]], bias=bias[4]), [0.5, 0.5])
    assert nk.logsumexp(-x[4], bias=-x[4]) == -lowest


def test_a_shared_gradient_builds_nothing_of_the_inputs_size():
    x, bias = np.zeros((500, 1000)), np.zeros(1000)
    for _ in range(2):  # the first compiles
        tracemalloc.start()
        nk.linearize(nk.softmax, x, 1, bias=bias, wrt="bias").hvp(x, bias)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_errors():
    with pytest.raises(ValueError, match=r"bias of shape \(3,\)"):
        nk.softmax(np.zeros(2), bias=np.zeros(3))
    with pytest.raises(TypeError, match="a must be real"):
        nk.logsumexp([1j], bias=1.0)


def test_a_biased_softmax_may_replace_x_whatever_it_holds():
    x = np.array([[0, 1, inf], [1e308, 1e308, 0], [-inf, nan, 0], [0, log(2), 0]])
    bias = np.array([[1, 2, 3], [1e308, 0, 0], [inf, -inf, 0], [0, 0, 0]])
    assert_allclose(nk.softmax(x, 1, bias=bias, out=x), [[0, 0, 1], [1, 0, 0], [0, 0, 1], [0.25, 0.5, 0.25]])
