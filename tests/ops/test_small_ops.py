"""logmeanexp, entropy_logits, logdiffexp and log1mexp. `test_devices_agree` runs them on the GPU."""

import dask.array as da
import numba
import numpy as np
import pytest
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.dask as nkd

from ..kit import reference
from ..kit.accuracy import assert_accurate, assert_close, eps
from ..kit.derivatives import all_derivatives, check_op
from ..kit.devices import Cpu
from ..kit.laziness import computed
from ..kit.reference import exact, wide

SLICINGS = [((70, 12), 1), ((5, 1001), 1), ((200, 67), 0), ((1, 70_001), 1)]


@pytest.mark.parametrize(("shape", "axis"), SLICINGS, ids=str)
@pytest.mark.parametrize("scale", [0.3, 3, 40])
def test_accuracy(shape, axis, scale, dtype, rng):
    x = (scale * rng.standard_normal(shape)).astype(dtype)
    log_p, entropy = reference.log_softmax(wide(x), axis), reference.entropy_logits(wide(x), axis)
    size = np.exp(log_p) * np.abs(x)
    assert_accurate(nk.logmeanexp(x, axis), reference.logmeanexp(wide(x), axis), size.sum(axis))
    slopes = size * np.abs(log_p + np.expand_dims(entropy, axis))
    assert_accurate(nk.entropy_logits(x, axis), entropy, slopes.sum(axis))


@pytest.mark.parametrize("x", [[1e-8, 3e-8], [-1e-30, -2e-30], [1e-3] + [0] * 999, [3] + [0] * 999], ids=len)
def test_a_mean_near_zero(x, dtype):
    x = np.array(x, dtype)
    assert_accurate(nk.logmeanexp(x), np.asarray(reference.logmeanexp(exact(x)), float))


def test_special_values_of_the_reductions():
    x = np.array([[0, -inf, 0], [-inf] * 3, [inf, 1, inf], [0, nan, 0], [-1e9] * 3])
    assert_allclose(nk.logmeanexp(x, 1), [log(2 / 3), -inf, inf, nan, -1e9], 1e-15)
    assert_allclose(nk.entropy_logits(x), [log(2), 0, log(2), nan, log(3)], 1e-15)
    where = np.array([True, False, True])
    assert_allclose(
        nk.logmeanexp(x, 1, where=where, bias=[0, 0, -inf]), [-log(2), -inf, inf, -log(2), -1e9 - log(2)]
    )
    assert_allclose(nk.entropy_logits(x, where=where)[3], log(2), 1e-15)
    assert np.isnan(nk.logmeanexp([])) and np.isnan(nk.logmeanexp([1.0], where=False))  # noqa: PT018
    assert nk.entropy_logits([]) == 0


def test_the_entropy_of_a_confident_row_and_its_derivatives(dtype):
    x, v = np.array([[0, -20, -30], [1, 2, 4]], dtype)
    linear, want = (
        nk.linearize(nk.entropy_logits, x, wrt=("x",)),
        reference.Linearization(reference.entropy_logits, {"x": x}, ("x",)),
    )
    for got, wanted in zip(
        *((each.value, *all_derivatives(each, 2, (v,))) for each in (linear, want)), strict=True
    ):
        assert_allclose(got, wanted, 32 * eps(dtype))


def test_differences_over_the_whole_range(dtype, rng):
    x = -np.concatenate([np.exp(rng.uniform(-80, 4.3, 5000)), rng.uniform(0, 3, 5000)]).astype(dtype)
    assert_accurate(nk.log1mexp(x), reference.log1mexp(wide(x)), wide(x) / np.expm1(-wide(x)))
    a = (100 * rng.standard_normal(x.shape)).astype(dtype)
    b = np.minimum(a + x, np.nextafter(a, -inf))
    assert_accurate(nk.logdiffexp(a, b), reference.logdiffexp(wide(a), wide(b)), a)


def test_special_values_of_the_differences():
    assert_array_equal(nk.log1mexp([0, -inf, 1e-300, inf, nan]), [-inf, 0, nan, nan, nan])
    a, b, value, by_a, by_b = zip(
        (3, 3, -inf, inf, -inf),
        (3, -inf, 3, 1, 0),
        (-inf, -inf, -inf, 0, 0),
        (inf, 3, inf, 1, 0),
        (1e308, -1e308, 1e308, 1, 0),
        (0, 1, nan, nan, nan),
        (-inf, 0, nan, nan, nan),
        (inf, inf, nan, nan, nan),
        (0, nan, nan, nan, nan),
        strict=True,
    )
    linear = nk.linearize(nk.logdiffexp, a, b, wrt=("a", "b"))
    assert_array_equal([linear.value, *linear.vjp()], [value, by_a, by_b])


def test_derivatives(rng):
    x = rng.standard_normal((9, 40))
    check_op(Cpu(), nk.logmeanexp, {"a": x, "bias": x[0]}, axis=1, where=rng.random(40) < 0.8)
    check_op(Cpu(), nk.entropy_logits, {"x": 3 * x}, axis=0)
    check_op(Cpu(), nk.log1mexp, {"x": -0.2 - np.abs(x)})
    check_op(Cpu(), nk.logdiffexp, {"a": 0.2 + np.abs(x), "b": -np.abs(x[0])})


def test_inside_njit(rng):
    def ops(x):
        return (
            nk.logmeanexp(x[0], bias=x[1]),
            nk.entropy_logits(x),
            nk.logdiffexp(0.0, x),
            nk.log1mexp(x[0, 0]),
        )

    x = -rng.exponential(1, (2, 50))
    for got, want in zip(numba.njit(ops)(x), ops(x), strict=True):
        assert_close(got, want)


def test_in_dask(rng):
    x, where = -rng.exponential(0.5, (6, 30)), rng.random((6, 30)) < 0.8
    x[0, 3], x[1], where[2] = -inf, -inf, False
    lazy = da.from_array(x, (4, (7, 0, 20, 3)))
    for op in ("logmeanexp", "entropy_logits"):
        assert_allclose(
            computed(getattr(nkd, op)(lazy, 1, where=where)), getattr(nk, op)(x, 1, where=where), 1e-14
        )
    assert_array_equal(computed(nkd.logdiffexp(1.0, lazy)), nk.logdiffexp(1.0, x))
    assert_array_equal(computed(nkd.log1mexp(lazy)), nk.log1mexp(x))
