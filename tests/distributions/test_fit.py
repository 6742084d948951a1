"""`fit`, against sums in long double."""

import functools
import pickle
import re

import autograd
import dask.array as da
import numpy as np
import pytest
import scipy.stats
from numpy import inf, nan

import numkern as nk
import numkern.autograd as nka
import numkern.dask as nkd
from numkern._distributions.factors import crossovers
from numkern._distributions.fitting import moments

from ..kit.accuracy import assert_close
from ..kit.laziness import nothing_computed
from ..kit.reference import wide

each_class = pytest.mark.parametrize("name", ["MultivariateNormal", "DiagonalNormal"])
both_ways = pytest.mark.usefixtures("linear_algebra")


def fitted(name, *arguments, module=nk, **options):
    gaussian = getattr(module, name).fit(*arguments, **options)
    return gaussian.mean, gaussian.covariance_matrix


def exact(name, x, weights, ridge=0):
    """For `x` and `weights` whose middle axes are as many."""
    x, weights = wide(x), weights.astype(np.longdouble)
    shares, gaps = (weights / weights.sum(0))[..., None], x - x[0]
    offset = (shares * gaps).sum(0)
    gaps, identity = gaps - offset, np.eye(x.shape[-1])
    covariance = np.einsum("n...i,n...j->...ij", shares * gaps, gaps) + ridge * identity
    return x[0] + offset, covariance * (identity if name == "DiagonalNormal" else 1)


def assert_fits(got, wanted, eps=16):
    for each, want in zip(got, wanted, strict=True):
        assert each.shape == want.shape
        assert abs(each - want).max() <= eps * np.finfo(each.dtype).eps * abs(want).max()


@each_class
@both_ways
@pytest.mark.parametrize("count", [20, 1031])
def test_a_mixtures_step_far_from_the_origin(device, name, dtype, count, rng):
    x = (rng.standard_normal((count, 1, 5)) + np.finfo(dtype).eps ** -0.7).astype(dtype)
    weights = rng.dirichlet(np.ones(9), count).astype(dtype)
    got = device.call(fitted, name, x, weights, ridge=0.25)
    assert [each.dtype for each in got] == [dtype, dtype]
    assert_fits(got, exact(name, x, weights, 0.25))


@each_class
@pytest.mark.parametrize(("count", "d"), [(5000, 1), (700, 18), (400, 170)])
def test_sizes_and_several_launches(name, count, d, monkeypatch, rng):
    monkeypatch.setattr(moments, "_PARTIAL_NUMBERS", (1, 1))
    x = rng.standard_normal((count * (8 if d == 1 else 1), d)) + np.linspace(0, 5, d)
    assert_fits(fitted(name, x), exact(name, x, np.ones(len(x))))


@each_class
@pytest.mark.parametrize(
    "case", ["plain", "all points", "periodic", "unsampled", "empty", "constant", "tiny weights", "gap"]
)
def test_a_large_fit_in_one_pass(name, dtype, case, monkeypatch, rng):
    """It sums about the mean of every 31st point, which must not matter where that sample misleads."""
    monkeypatch.setattr(crossovers, "kernel_fits_in_one_pass", lambda *sizes: True)
    monkeypatch.setattr(crossovers, "SAMPLED_POINTS", np.inf if case == "all points" else 0)
    x = (rng.standard_normal((2000, 1, 5)) + np.finfo(dtype).eps ** -0.7).astype(dtype)
    weights, kept = rng.random((2000, 9)).astype(dtype), np.arange(9)
    if case == "periodic":
        x[::31] += 1e4
        weights[::31] *= 1e-12
    elif case == "unsampled":
        weights[::31, 2] = 0
        weights[:, 2] *= np.finfo(dtype).tiny
    elif case == "empty":
        weights[:, 8], kept = 0, kept[:8]
    elif case == "constant":
        x[..., 1] = 0.1
    elif case == "tiny weights":
        weights *= np.finfo(dtype).tiny
    elif case == "gap":
        weights[1] = 0
    wanted = exact(name, x, weights[:, kept], 1e-20)
    x[1] = nan if case == "gap" else x[1]
    mean, covariance = fitted(name, x, weights, ridge=1e-20)
    assert_fits((mean[kept], covariance[kept]), wanted)
    np.testing.assert_allclose(covariance[kept, 1, 1], wanted[1][:, 1, 1].astype(float), 1e-5)
    assert not np.delete(mean, kept, 0).any()
    weights[1, 3] = -1
    with pytest.raises(ValueError, match="weights must not be negative"):
        fitted(name, x, weights)


@each_class
def test_first_axes_align_and_middle_ones_broadcast(name, rng):
    x, weights = rng.standard_normal((30, 3, 2)), rng.random((30, 4, 1))
    assert_fits(fitted(name, x, weights), exact(name, x[:, None], weights))
    assert_fits(fitted(name, x, weights[:, 0, 0]), exact(name, x, weights[:, 0]))
    assert fitted(name, x[:, :0])[1].shape == (0, 2, 2)
    assert fitted(name, x[..., :0])[1].shape == (3, 0, 0)


@each_class
def test_single_precision_sums_do_not_stall(name, rng):
    x = np.tile(rng.standard_normal((5, 2)).astype("f4"), (60_000, 1))
    assert_fits(fitted(name, x, np.full(len(x), 0.1, "f4")), exact(name, x[:5], np.ones(5)))


@each_class
@both_ways
@pytest.mark.parametrize("number", [nan, inf, -1.7e308])
def test_a_point_of_weight_zero_is_dropped(device, name, number, rng):
    x, weights = rng.standard_normal((300, 1, 3)), rng.random((300, 9))
    x[:100], weights[:100] = number, 0
    assert_fits(device.call(fitted, name, x, weights), exact(name, x[100:], weights[100:]))


@each_class
@pytest.mark.parametrize("scale", [2.0**-1060, 2.0**1000])
def test_only_the_weights_ratios_matter(name, scale, rng):
    x, weights = rng.standard_normal((200, 3)), rng.integers(1, 9, 200)
    assert_fits(fitted(name, x, weights * scale), exact(name, x, weights))


def assert_fits_when_scaled(fit, x, weights, powers, ridge=0):
    """`fit` gives the mean and the Cholesky factor, which scale with the coordinates."""
    mean, covariance = exact("MultivariateNormal", x, weights, ridge)
    loc, tril = fit(np.ldexp(x, powers), weights)
    got = np.ldexp(loc, -powers), np.ldexp(tril, -powers[:, None])
    assert_fits(got, (mean, np.linalg.cholesky(covariance.astype(float))))


def mean_and_tril(x, weights, module=nk, **options):
    gaussian = module.MultivariateNormal.fit(x, weights, **options)
    return gaussian.mean, gaussian.scale_tril


@both_ways
@pytest.mark.parametrize("extremes", [(0.97, 0, 0), (0, -0.9, 0), (-0.53, -0.53, -0.53), (-0.9, 0.97, 0.51)])
def test_variances_need_not_be_in_range(device, dtype, extremes, rng):
    x, weights = (rng.standard_normal((300, 1, 3)) + 2).astype(dtype), rng.random((300, 9)).astype(dtype)
    powers = (np.finfo(dtype).maxexp * np.array(extremes)).astype(int)
    assert_fits_when_scaled(functools.partial(device.call, mean_and_tril), x, weights, powers)


def test_spreads_at_the_ends_of_the_range(dtype):
    limits = np.finfo(dtype)
    x = np.array([[limits.max], [-limits.max]])
    assert_close(nk.MultivariateNormal.fit(x, np.array([1, 3], dtype)).stddev, [limits.max * 0.75**0.5])
    with pytest.raises(ValueError, match=f"x has a variance that is too large for {dtype}"):
        nk.DiagonalNormal.fit(x)
    x = np.array([[0], [6 * np.sqrt(limits.smallest_subnormal)]], dtype)
    assert nk.DiagonalNormal.fit(x).variance == 9 * limits.smallest_subnormal


@pytest.mark.parametrize("ridge", [1e-60, 1e60])
def test_a_ridge_need_not_be_in_range(ridge):
    fit = nk.MultivariateNormal.fit(np.float32([[7, 0], [7, 2]]), ridge=ridge)
    assert_close(fit.stddev / np.sqrt([ridge, 1 + ridge]).astype("f4"), [1, 1])


def test_many_single_precision_coordinates(rng):
    x = (rng.standard_normal((9000, 170)) + 1e4).astype("f4")
    x[:, 7] = 0.1
    want = x.mean(0, float), np.cov(x.T, bias=True) + 1e-20 * np.eye(170)
    got = fitted("MultivariateNormal", x, ridge=1e-20)
    assert_fits(got, want)
    assert_close(got[1][7, 7] * np.float32(1e20), 1)


@each_class
@both_ways
def test_a_constant_coordinate_needs_a_ridge(name, rng):
    x, weights = rng.standard_normal((333, 9, 3)), rng.random(333)
    x[:, 4:, 1] = 0.1
    with pytest.raises(ValueError, match=r"index \(4,\) has a singular covariance.*ridge"):
        fitted(name, x, weights)
    assert_close(fitted(name, x, weights, ridge=0.25)[1][4, 1, 1], 0.25)


@both_ways
def test_collinear_points_need_a_ridge(dtype, rng):
    x = rng.integers(-99, 99, (500, 2)) @ [[1, 0, 3], [0, 1, -2]]
    with pytest.raises(ValueError, match="ridge"):
        nk.MultivariateNormal.fit(x.astype(dtype))


@each_class
@both_ways
def test_a_component_with_no_points(device, name, dtype, rng):
    x, weights = (rng.standard_normal((300, 1, 3)) + 5).astype(dtype), rng.random((300, 9)).astype(dtype)
    weights[:, 4], others = 0, np.arange(9) != 4
    mean, covariance = device.call(fitted, name, x, weights, ridge=0.25)
    assert_fits((mean[4], covariance[4]), (np.zeros(3), np.eye(3) / 4))
    assert_fits((mean[others], covariance[others]), exact(name, x, weights[:, others], 0.25))


@each_class
@pytest.mark.parametrize("module", [nk, nka, nkd])
@pytest.mark.parametrize(("x", "weights"), [(np.ones((0, 2)), None), (np.full((3, 2), nan), np.zeros(3))])
def test_no_points_at_all(name, module, x, weights):
    got = fitted(name, x, weights, ridge=0.25, module=module)
    assert_fits(map(np.asarray, got), (np.zeros(2), np.eye(2) / 4))


def assert_ridge_survives(fit, dtype, ridge, rng):
    """The points lie on a plane, and across it the variance is the ridge."""
    x = rng.integers(-99, 99, (256, 1, 2)) @ [[1, 0, 3], [0, 1, -2]] + [0, 0, 1] * rng.integers(
        2, size=(256, 2, 1)
    ) * [[0], [9]]
    _, tril = map(np.asarray, fit(x.astype(dtype), None, ridge=ridge))
    wanted = exact("MultivariateNormal", x, np.ones((256, 2)), ridge)[1]
    assert_fits([tril @ tril.mT], [wanted])
    np.testing.assert_allclose(tril[0, 2, 2], (14 * ridge) ** 0.5, 1e-3)


@both_ways
@pytest.mark.parametrize("ridge", [1e-6, 1e-20])
def test_a_ridge_that_a_sum_would_round_away(device, dtype, ridge, rng):
    assert_ridge_survives(functools.partial(device.call, mean_and_tril), dtype, ridge, rng)


def test_a_ridge_that_a_chunks_sum_would_round_away(rng):
    def fit(x, weights, ridge):
        return da.compute(*mean_and_tril(da.from_array(x, (100, 2, 3)), weights, nkd, ridge=ridge))

    assert_ridge_survives(fit, np.float32, 1e-6, rng)


@each_class
@both_ways
@pytest.mark.parametrize(
    ("x", "weights", "ridge", "error", "message"),
    [
        ([1.0, 2], None, 0, ValueError, r"x must have shape \(n, \.\.\., d\), not \(2,\)"),
        ([[1.0], [2]], [1], 0, ValueError, "weights must have shape .* n = 2"),
        (np.ones((2, 3, 1)), np.ones((2, 4)), 0, ValueError, "of x and .* of weights"),
        ([[1.0], [2]], [1, -1], 0, ValueError, r"weights must not be negative.* -1.0 at \(1,\)"),
        ([[1.0], [2]], [-1, -2], 0, ValueError, "weights must not be negative"),
        ([[1.0], [2]], [nan, 1], 0, ValueError, "weights must not be negative or NaN"),
        ([[1.0], [2]], [[1, 0], [1, 0]], 0, ValueError, r"index \(1,\) has weights whose total is 0"),
        ([[1.0], [2]], [1, inf], 1, ValueError, "weights whose total is inf"),
        (np.ones((0, 2)), None, 0, ValueError, "x has no points"),
        (np.ones((0, 2)), np.ones(0), 0, ValueError, "total is 0"),
        (np.float16([[0, 0], [0, 6e-8], [1, 0]]), np.float16([99, 1, 9]), 0, ValueError, "small for float16"),
        ([[1.0], [nan]], None, 0, ValueError, "x has a point.* not finite"),
        ([[1.0], [2]], None, -1, ValueError, "ridge must be finite and not negative"),
        ([[1.0], [2]], None, "1", TypeError, "ridge must be a number"),
        ([[1j], [2]], None, 0, TypeError, "x"),
    ],
)
def test_bad_input(name, x, weights, ridge, error, message):
    with pytest.raises(error, match=message):
        fitted(name, x, weights, ridge=ridge)


@pytest.mark.parametrize("module", [nk, nka, nkd])
def test_the_moments_of_one_variable_are_numbers(module):
    x = np.array([1.0, 2, 6])
    gaussian = pickle.loads(pickle.dumps(module.DiagonalNormal(x.mean(), x.var())))
    assert (gaussian.batch_shape, gaussian.event_shape) == ((), (1,))
    assert_close(np.asarray(gaussian.log_prob(x[:, None])), scipy.stats.norm(3, x.std()).logpdf(x))
    by_variance = nk.linearize(nk.DiagonalNormal(3.0, 4.0).entropy, wrt="cov_diag").vjp()
    assert (np.shape(by_variance), by_variance) == ((), 0.125)


def test_the_result_is_an_ordinary_gaussian(kind):
    x = np.array([[0.0, 1], [2, 0], [1, 5]])
    full, diagonal = nk.MultivariateNormal.fit(x), pickle.loads(pickle.dumps(nk.DiagonalNormal.fit(x)))
    assert_close(nk.linearize(full.entropy, wrt="scale_tril").vjp(), np.diag(1 / full.scale_tril.diagonal()))
    assert_close(nk.linearize(diagonal.entropy, wrt="cov_diag").vjp(), 0.5 / x.var(0))
    assert_close(kind.get(nk.DiagonalNormal.fit(kind.put(x)).variance), x.var(0))


@each_class
def test_autograd_fits_but_does_not_differentiate_it(name, rng):
    x = rng.standard_normal((9, 2))
    assert_fits(fitted(name, x, module=nka), exact(name, x, np.ones(9)))
    with pytest.raises(NotImplementedError, match="fit has no derivative for x"):
        autograd.grad(lambda x: getattr(nka, name).fit(x).entropy())(x)


@pytest.mark.parametrize("chunk", [1, 7])
def test_chunks_merge_whatever_their_range(dtype, chunk, rng):
    def fit(x, weights):
        return da.compute(*mean_and_tril(da.from_array(x, (chunk, 3)), weights, nkd))

    x, weights = rng.standard_normal((30, 3)).astype(dtype), rng.random(30).astype(dtype)
    weights[:7] = 0
    assert_fits_when_scaled(fit, x, weights, (np.finfo(dtype).maxexp * np.array([-0.9, 0, 0.9])).astype(int))


@each_class
class TestDask:
    def test_moments_merge(self, name, rng):
        x, weights = rng.standard_normal((90, 1, 3)) + 1e9, rng.random((90, 5))
        weights[:10, 0] = 0
        with nothing_computed():
            lazy = da.from_array(x, ((10, 0, 1, 9, 30, 20, 20), 1, 2)), da.from_array(weights, (45, 2))
            got = fitted(name, *lazy, ridge=0.5, module=nkd)
        assert_fits(da.compute(*got), exact(name, x, weights, 0.5))

    def test_points_of_unknown_number(self, name, rng):
        x = rng.standard_normal((40, 2))
        lazy, kept = da.from_array(x, (7, 2)), x[x[:, 0] > 0]
        got = da.compute(*fitted(name, lazy[lazy[:, 0] > 0], module=nkd))
        assert_fits(got, exact(name, kept, np.ones(len(kept))))

    @pytest.mark.parametrize(("shape", "index"), [((9,), (7,)), ((9, 4), (7, 3)), ((9, 5, 1), (5, 4, 0))])
    @pytest.mark.parametrize("known", [True, False])
    def test_a_bad_weight_has_its_index_in_the_whole(self, name, shape, index, known, rng):
        weights = np.ones(shape)
        weights[index] = -2
        lazy = da.from_array(rng.random((9, 5, 4, 1)), 2), da.from_array(weights, 2)
        lazy = lazy if known else [each[da.ones(9, chunks=2) > 0] for each in lazy]
        with pytest.raises(ValueError, match=re.escape(f"but has -2.0 at {index}")):
            fitted(name, *lazy, module=nkd)[0].compute()

    def test_a_singular_fit_has_its_index_in_the_whole(self, name, rng):
        x = rng.random((6, 5, 1))
        x[:, 3] = 1
        with pytest.raises(ValueError, match=r"index \(3,\) has a singular"):
            fitted(name, da.from_array(x, 2), module=nkd)[0].compute()

    def test_shapes_are_checked_at_once_and_values_later(self, name):
        with pytest.raises(ValueError, match="weights must have shape"):
            fitted(name, da.ones((4, 2)), np.ones(3), module=nkd)
        mean, _ = fitted(name, da.ones((4, 2), chunks=2), module=nkd)
        with pytest.raises(ValueError, match="ridge"):
            mean.compute()
