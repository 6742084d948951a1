"""The Gaussians on singular matrices, at the ends of the dtype's range, and under weights of 0."""

import itertools
import pickle

import autograd
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy import inf, nan

import numkern as nk
import numkern.autograd as nka
import numkern.dask as nkd
from numkern._distributions.factors import crossovers

from ..kit import gaussians as reference
from ..kit.accuracy import assert_close
from ..kit.gaussians import FORMS, build, pair, random_parameters, rescaled

each_form = pytest.mark.parametrize("form", FORMS)
both_ways = pytest.mark.usefixtures("linear_algebra")


def equicorrelated(d, smallest, dtype):
    """Its smallest eigenvalue is exactly `smallest`, a whole multiple of eps."""
    return (np.full((d, d), 1 - smallest) + smallest * np.eye(d)).astype(dtype)


class TestSingular:
    @both_ways
    @pytest.mark.parametrize("form", FORMS[:2])
    def test_the_first_singular_matrix_is_named(self, device, dtype, form):
        eps = np.finfo(dtype).eps
        matrices = np.stack([equicorrelated(3, k * eps, dtype) for k in (1000, 30, 8, 8)])
        device.call(lambda **given: build(**given).entropy(), loc=matrices[0, 0], **{form: matrices[:2]})
        with pytest.raises(ValueError, match=r"index \(2,\) is not positive definite.*allow_singular"):
            device.call(build, loc=matrices[0, 0], **{form: matrices})

    @both_ways
    def test_sample_covariances_of_short_rank(self, dtype, rng):
        for d, kind, _ in itertools.product([2, 3, 5, 12, 40], ["few points", "collinear"], range(15)):
            x = rng.standard_normal((d, d if kind == "few points" else 4 * d))
            if kind == "collinear":
                x[rng.integers(1, d)] = 0
                x[~x.any(1)] = rng.standard_normal(d) * 10.0 ** rng.integers(-3, 1, d) @ x
            matrix = np.cov(x * 10.0 ** rng.integers(-6, 6, (d, 1))).astype(dtype)
            with pytest.raises(ValueError, match="not positive definite"):
                nk.MultivariateNormal(matrix[0], matrix)

    @both_ways
    def test_no_pivot_need_be_small(self, dtype):
        tril = (np.eye(40) - np.tri(40, k=-1)).astype(dtype)
        with pytest.raises(ValueError, match="not positive definite"):
            nk.MultivariateNormal(tril[0], tril @ tril.T)

    @pytest.mark.parametrize("d", [50, 300])
    def test_a_kernel_matrix_with_a_jitter_passes(self, d):
        x = np.linspace(0, 10, d)
        matrix = (np.exp(-((x - x[:, None]) ** 2)) + 1e-5 * np.eye(d)).astype("f4")
        want = np.linalg.slogdet(2 * np.pi * np.e * matrix.astype(float))[1] / 2
        assert abs(nk.MultivariateNormal(matrix[0], matrix).entropy() - want) < 0.01 * d

    def test_single_precision_is_judged_as_such_beside_a_wider_mean(self):
        with pytest.raises(ValueError, match="not positive definite"):
            nk.MultivariateNormal(np.zeros(2), equicorrelated(2, 2.0**-22, "f4"))


@both_ways
def test_a_precision_from_inv_keeps_its_digits():
    covariance = scipy.linalg.hilbert(8)
    given = {"loc": np.zeros(8), "precision_matrix": np.linalg.inv(covariance)}
    with reference.precisely:
        want = reference.exact_log_prob(covariance[0], loc=given["loc"], covariance_matrix=covariance)
    assert abs(build(**given).log_prob(covariance[0]) - float(want)) < 1e-5


class TestOneVariable:
    @pytest.mark.parametrize("form", FORMS[:3])
    def test_values_and_gradients(self, device, form):
        flat = {"loc": np.array(2.0), form: np.cov([1.0, 2, 3, 6])}
        full = {"loc": flat["loc"][None], form: flat[form][None, None]}
        x = np.array([[1.0], [4.0]])

        def at(x, **given):
            return nk.linearize(build(**given).log_prob, x, wrt=tuple(given))

        linear = device.linearized(at, x, **flat)
        assert_close(linear.value, reference.log_prob(full, x))
        for got, want in zip(linear.vjp(), at(x, **full).vjp(), strict=True):
            assert got.shape == ()
            assert_close(got, want.sum())

    def test_second_order(self):
        linear = nk.linearize(nk.MultivariateNormal(2.0, 4.0).log_prob, [1.0], wrt="loc")
        assert (linear.jvp(1.0), linear.hvp(1.0, 1.0)) == (-0.25, -0.25)

    @pytest.mark.parametrize("module", [nk, nka, nkd])
    def test_a_number_takes_the_dtype_beside_it(self, module):
        made = module.MultivariateNormal(2.0, np.float32(4))
        for gaussian in made, pickle.loads(pickle.dumps(made)):
            got = np.asarray(gaussian.log_prob(np.float32([1])))
            assert (gaussian.event_shape, gaussian.covariance_matrix.shape, got.dtype) == ((1,), (1, 1), "f4")
            assert_close(got, scipy.stats.norm.logpdf(1, 2, 2))

    def test_lazy_and_traced(self):
        assert_close(nkd.MultivariateNormal(0, da.from_array(np.array(4.0))).stddev.compute(), [2.0])
        assert_close(autograd.grad(lambda s: nka.MultivariateNormal(0.0, s).entropy())(4.0), 0.125)
        assert_close(autograd.grad(lambda s: nka.MultivariateNormal(0.0, s).stddev[0])(4.0), 0.25)


class TestRange:
    def test_stddev(self, device):
        scales = np.array([1e200, 1e-200, 1, 1e-160])
        root = scales[:, None] * [3, 4]

        def stddev(**given):
            return build(loc=[0.0] * 4, **given).stddev

        assert_close(device.call(stddev, scale_tril=np.diag(scales)) / scales, np.ones(4))
        got = device.call(stddev, cov_factor=root, cov_diag=np.array([1, 2.0**-1074, 11, 2.0**-1074]))
        assert_close(got / [5e200, 2.0**-537, 6, np.hypot(5e-160, 2.0**-537)], np.ones(4))

    def test_traced_stddev(self):
        slope = autograd.grad(lambda tril: nka.MultivariateNormal([0.0, 0], scale_tril=tril).stddev[1])
        assert_close(slope(np.array([[1, 0], [3e200, 4e200]])), [[0, 0], [0.6, 0.8]])

    @both_ways
    def test_a_gap_or_a_distance_that_overflows_alone(self, dtype):
        most = np.finfo(dtype).max
        wide = nk.MultivariateNormal(dtype.type([-most]), scale_tril=dtype.type([[most / 8]]))
        assert_close(
            wide.log_prob(dtype.type([most])), -128 - np.log(float(most) / 8) - np.log(2 * np.pi) / 2
        )
        zero, x = np.zeros(1, dtype), dtype.type([1.25 * np.sqrt(most)])
        for unit in (
            build(loc=zero, scale_tril=zero[None] + 1),
            build(loc=zero, cov_factor=zero[None], cov_diag=zero + 1),
            build(loc=zero, cov_diag=zero + 1),
        ):
            assert_close(unit.log_prob(x) / most, -(1.25**2) / 2)

    @both_ways
    def test_a_subnormal_pivot(self, dtype):
        pivot = 4 * np.finfo(dtype).smallest_subnormal
        tril, x = dtype.type([[pivot, 0], [1, 2]]), dtype.type([[3 * pivot, 5], [0, 0]])
        linear = nk.linearize(nk.MultivariateNormal(x[1], scale_tril=tril).log_prob, x)
        assert_close(linear.value, -np.array([5, 0]) - np.log(2 * float(pivot)) - np.log(2 * np.pi))
        np.testing.assert_array_equal(linear.vjp(), [[-inf, -0.5], [0, 0]])

    def test_variances_at_both_ends(self, device, dtype):
        limits = np.finfo(dtype)
        variances = dtype.type([limits.smallest_subnormal, limits.max])
        stddev = np.sqrt(variances.astype(float))
        x = (2 * stddev).astype(dtype)
        got = device.call(lambda x, **given: build(**given).log_prob(x), x, loc=0 * x, cov_diag=variances)
        assert_close(got, scipy.stats.norm.logpdf(x.astype(float), scale=stddev).sum())

    def test_a_factor_whose_square_overflows(self, device):
        given = {"loc": np.zeros(2), "cov_factor": np.array([[1e200], [1]]), "cov_diag": np.ones(2)}
        x = np.array([1e200, 0.5])
        want = -(1.25 + 2 * np.log(2 * np.pi)) / 2 - 200 * np.log(10)
        assert_close(device.call(lambda x, **given: build(**given).log_prob(x), x, **given), want)

    @pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMS, repeat=2)))
    @pytest.mark.parametrize("sign", [1, -1])
    def test_kl_does_not_depend_on_units(self, dtype, first, second, sign, rng):
        """Cholesky factors go so far that neither the covariance nor its inverse is in range."""
        power = sign * int(np.finfo(dtype).maxexp * (0.8 if first == second == "scale_tril" else 0.45))
        p = random_parameters(rng, first, 12, (2, 1), dtype=dtype)
        both = pair(p, random_parameters(rng, second, 12, (3,), dtype=dtype))
        plain, scaled = (
            nk.linearize(nk.kl_divergence, build("p.", **each), build("q.", **each), wrt=tuple(both))
            for each in (both, rescaled(both, power))
        )
        assert_close(scaled.value, plain.value, 24)
        for name, got, want in zip(both, scaled.vjp(), plain.vjp(), strict=True):
            assert_close(rescaled({name: got}, power)[name], want, 200)

    @pytest.mark.parametrize("smallest", [1, 1e-20])
    def test_a_low_rank_kl_has_no_rounding_of_its_log_determinants(self, device, smallest, rng):
        p = random_parameters(rng, "low_rank", 8)
        p["cov_diag"][0] = smallest
        both = pair(p, p | {"cov_diag": 1.5 * p["cov_diag"]})
        with reference.precisely:
            want = float(reference.exact_kl(**both))
        assert abs(device.call(reference.divergence, **rescaled(both, 450)) - want) < 32 * np.finfo(float).eps

    def test_a_large_cotangent_overflows_no_finite_gradient(self, rng):
        p, q = (rescaled(random_parameters(rng, "scale_tril", 4), -100) for _ in range(2))
        linear = nk.linearize(nk.kl_divergence, build(**p), build(**q), wrt=("p.scale_tril", "q.scale_tril"))
        for got, want in zip(linear.vjp(2.0**880), linear.vjp(), strict=True):
            assert_close(np.ldexp(got, -880), want, 200)

    def test_a_large_cotangent_leaves_its_neighbours_alone(self, device):
        def gradient(variance, x, g, wrt):
            given = (device.put(np.float32(each)) for each in (np.zeros_like(variance), variance))
            return device.linearize(nk.DiagonalNormal(*given).log_prob, np.float32(x), wrt=wrt).vjp(
                np.float32(g)
            )

        assert gradient([1e-30], [[0], [1e20]], [1e38, 1e-10], "value").tolist() == [[0], [-inf]]
        by_variance = gradient([[100], [100]], np.full((3, 2, 1), 30), [[3e38, nan]] * 3, "cov_diag")
        assert_close(by_variance, [[3 * 3e38 * (9 - 1) / 200], [nan]])

    @pytest.mark.parametrize("p_noise", [1e-8, 1e-4, 1])
    def test_a_low_rank_kl_where_the_factors_nearly_explain_a_coordinate(self, p_noise, rng):
        """That entry of `diag(P)` cancels, which spoils the trace only if p's noise is far larger there."""
        p, q = (random_parameters(rng, "low_rank", 8) for _ in range(2))
        p["cov_diag"][0], q["cov_diag"][0] = p_noise, 1e-8
        q["cov_factor"][0] = 1, 0, 0  # which keeps the capacitance well conditioned
        with reference.precisely:
            want = float(reference.exact_kl(**pair(p, q)))
        assert_close(reference.divergence(**pair(p, q)), want, 32)

    @both_ways
    @pytest.mark.parametrize("number", [nan, inf])
    def test_bad_noise_reaches_no_earlier_coordinate(self, device, number, rng):
        given, noise = random_parameters(rng, "scale_tril", 5), np.array([1, 2, 3, number, 4])
        got = device.call(lambda noise, **given: build(**given).sample(noise=noise), noise, **given)
        assert_close(got[:3], given["loc"][:3] + given["scale_tril"][:3, :3] @ noise[:3])
        assert not np.isfinite(got[3:]).any()

    @both_ways
    def test_a_slope_that_overflows_spoils_no_other(self, device):
        def at(x, tril):
            return nk.linearize(nk.MultivariateNormal([0.0, 0], scale_tril=tril).log_prob, x)

        linear = device.linearized(at, np.array([1e300, 3]), np.diag([1e-20, 1]))
        np.testing.assert_array_equal(linear.vjp(), [-inf, -3])
        assert linear.jvp(np.array([0.0, 2])) == -6
        np.testing.assert_array_equal(linear.hvp(1.0, np.array([1e300, 2])), [-inf, -2])
        np.testing.assert_array_equal(linear.hvp(0.0, np.array([1e300, 2])), [0, 0])


class TestWeightsOfZero:
    @each_form
    @both_ways
    @pytest.mark.parametrize("count", [4, 300])
    def test_a_masked_point(self, dtype, form, count, rng):
        given = rescaled(random_parameters(rng, form, 3, dtype=dtype), -10)
        x, g = rng.standard_normal((count, 3)).astype(dtype), rng.uniform(1, 2, count)
        x[0], g[0] = np.finfo(dtype).min, 0

        def gradients(x, g):
            return nk.linearize(build(**given).log_prob, x, wrt=("value", *given)).vjp(g)

        (by_x, *got), (rest, *wanted) = gradients(x, g), gradients(x[1:], g[1:])
        for each, want in zip((by_x, *got), (np.r_[0 * x[1:2], rest], *wanted), strict=True):
            assert_close(each, want, 200)
        x[0, 1] = nan
        assert np.isnan(gradients(x, g)[1]).tolist() == [form != "diagonal", True, form != "diagonal"]

    @pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMS, repeat=2)))
    @pytest.mark.parametrize("far", ["p", "q"])
    def test_a_pair_with_an_infinite_kl(self, first, second, far, rng):
        sides = {"p": random_parameters(rng, first, 3, (2,)), "q": random_parameters(rng, second, 3, (2,))}
        for side, power in ("p", 500), ("q", -500):
            for name, array in rescaled(sides[side], power).items():
                sides[side][name][0] = array[0]
        sides[far]["loc"][0] = inf
        both = pair(*sides.values())

        def gradients(both, g):
            return nk.linearize(
                nk.kl_divergence, build("p.", **both), build("q.", **both), wrt=tuple(both)
            ).vjp(g)

        alone = gradients({name: array[1] for name, array in both.items()}, 1)
        for got, want in zip(gradients(both, [0, 1]), alone, strict=True):
            assert_close(got, [0 * want, want], 200)

    def test_an_entropy_whose_slope_overflows(self):
        for given in {"covariance_matrix": [[1e-320]]}, {"cov_factor": [[0.0]], "cov_diag": [1e-320]}:
            assert not np.any(nk.linearize(build(loc=[0.0], **given).entropy, wrt=tuple(given)).vjp(0)[-1])

    @each_form
    def test_an_infinite_draw(self, form, rng):
        given, g = random_parameters(rng, form, 3), rng.standard_normal((4, 3))
        noise = rng.standard_normal((4, 6 if form == "low_rank" else 3))
        noise[0], g[0] = inf, 0

        def gradients(noise, g):
            return nk.linearize(build(**given).rsample, len(g), noise=noise, wrt=tuple(given)).vjp(g)

        for got, want in zip(gradients(noise, g), gradients(noise[1:], g[1:]), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("case", ["plain", "dependent columns", "tiny variance", "large factor"])
@pytest.mark.usefixtures("linear_algebra")
def test_a_large_low_rank_batch_is_summed_in_float32_only_where_that_is_accurate(case, monkeypatch, rng):
    monkeypatch.setattr(crossovers, "tries_float32", lambda *sizes: True)
    p, q = (reference.random_parameters(rng, "low_rank", 40, (9,), (9,), dtype="f4") for _ in range(2))
    if case == "dependent columns":
        q["cov_factor"][..., 1] = 30 * q["cov_factor"][..., 0]
        q["cov_factor"][..., 0] *= 31
    elif case == "tiny variance":
        q["cov_diag"][4, 7] = 1e-5
    elif case == "large factor":
        q["cov_factor"] *= 1e3

    def results(dtype):
        first, second = (reference.build(**{k: x.astype(dtype) for k, x in each.items()}) for each in (p, q))
        density = nk.linearize(second.log_prob, points.astype(dtype), wrt=("value", "cov_factor", "cov_diag"))
        return density.value, second.entropy(), nk.kl_divergence(first, second), *density.vjp()

    points, conditioning = reference.build(**q).sample(rng=0), 1 if case == "plain" else 100
    for got, want in zip(results("f4"), results("f8"), strict=True):
        assert abs(got - want).max() <= 40 * np.finfo("f4").eps * abs(want).max() * conditioning
