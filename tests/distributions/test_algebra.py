"""`marginal`, `condition`, `transform` and `observe`, against the textbook formulas in many digits."""

import functools
import pickle

import array_api_strict
import autograd
import dask
import dask.array as da
import numpy as np
import pytest
from numpy import inf, nan

import numkern as nk
import numkern.autograd as nka
import numkern.dask as nkd

from ..kit import gaussians
from ..kit.gaussian_algebra import (
    assert_agree,
    described,
    exact_conditional,
    exact_observed,
    exact_transformed,
    exactly,
    linear_problem,
)
from ..kit.gaussians import FORMS, build, class_for, pair, random_parameters, rescaled, sides
from ..kit.laziness import nothing_computed, scattered

both_ways = pytest.mark.usefixtures("linear_algebra")
each_form = pytest.mark.parametrize("form", FORMS)


def marginal(indices, **given):
    return described(build(**given).marginal(indices))


def conditional(indices, value, **given):
    return described(build(**given).condition(indices, value))


def transformed(matrix, **both):
    return described(build("p.", **both).transform(matrix, build("q.", **both)))


def observed(matrix, value, **both):
    posterior, evidence = build("p.", **both).observe(matrix, build("q.", **both), value)
    return *described(posterior), evidence


@each_form
@both_ways
@pytest.mark.parametrize("indices", [[0, 1], [4, 5], [5, 0, 2], [1, 3, 4], [-1]])
def test_marginal_and_condition(device, form, dtype, indices, rng):
    given, value = (
        random_parameters(rng, form, 6, dtype=dtype),
        rng.standard_normal(len(indices)).astype(dtype),
    )
    wanted = given["loc"][indices], gaussians.covariance(given)[indices][:, indices]
    assert_agree(device.call(marginal, indices, **given), wanted)
    assert_agree(
        device.call(conditional, indices, value, **given), exact_conditional(indices, value, **given)
    )


@each_form
@both_ways
@pytest.mark.parametrize(("error_form", "m"), [("covariance_matrix", 2), ("diagonal", 7), ("low_rank", 5)])
def test_transform_and_observe(device, form, error_form, m, dtype, rng):
    matrix, value, both = linear_problem(rng, form, error_form, m=m, dtype=dtype)
    assert_agree(device.call(transformed, matrix, **both), exact_transformed(matrix, **both))
    assert_agree(device.call(observed, matrix, value, **both), exact_observed(matrix, value, **both))


@each_form
def test_the_chain_rule_and_the_class(form, rng):
    whole = build(**random_parameters(rng, form, 60))
    x, first = whole.sample((4,), rng=1), rng.permutation(60)[:35]
    part, given = whole.marginal(first), whole.condition(first, x[:, first])
    assert type(part) is type(given) is type(whole)
    assert_agree([part.log_prob(x[:, first]) + given.log_prob(np.delete(x, first, 1))], [whole.log_prob(x)])


@pytest.mark.parametrize(("d", "m"), [(3, 2), (90, 2), (40, 50), (300, 270)])
def test_bayes_rule(d, m, rng):
    matrix, value, both = linear_problem(rng, d=d, m=m)
    prior, error, x = build("p.", **both), build("q.", **both), rng.standard_normal(d)
    posterior, evidence = prior.observe(matrix, error, value)
    assert_agree(
        [posterior.log_prob(x) + evidence], [prior.log_prob(x) + error.log_prob(value - matrix @ x)], 256
    )
    assert_agree([evidence], [prior.transform(matrix, error).log_prob(value)])


@both_ways
def test_batches_broadcast(device, rng):
    prior, error = (
        random_parameters(rng, "scale_tril", 3, (9,), (2, 1)),
        random_parameters(rng, "diagonal", 2),
    )
    matrix, value = rng.standard_normal((2, 1, 2, 3)), rng.standard_normal((3, 1, 9, 2))
    matrix, value = matrix.astype("f4"), value.astype("f4")
    prior, error = ({name: x.astype("f4") for name, x in each.items()} for each in (prior, error))
    all_observed = device.call(observed, matrix, value, **pair(prior, error))
    all_given = device.call(conditional, [2, 1], value, **prior)
    for i, j, k in (0, 0, 0), (2, 1, 8), (1, 0, 5):
        one = {"loc": prior["loc"][j, 0], "scale_tril": prior["scale_tril"][k]}
        wanted = exact_observed(matrix[j, 0], value[i, 0, k], **pair(one, error))
        assert_agree([each[i, j, k] for each in all_observed], wanted)
        assert_agree([each[i, j, k] for each in all_given], exact_conditional([2, 1], value[i, 0, k], **one))


@each_form
def test_a_shared_covariance_is_updated_once(form, rng):
    matrix, _, both = linear_problem(rng, form)
    prior, error, values = (
        build("p.", **both).expand((7, 1)),
        build("q.", **both),
        rng.standard_normal((9, 3)),
    )
    posterior, evidence = prior.observe(matrix, error, values)
    assert evidence.shape == (7, 9)
    for result in posterior, prior.condition([4, 0, 2], values):
        assert result.batch_shape == (7, 9)
        assert result.scale_tril.strides[:2] == (0, 0)


def test_low_rank_and_diagonal_gaussians_cost_no_square(rng):
    d = 300_000  # a square would take 720 GB
    for form in "low_rank", "diagonal":
        whole = build(**random_parameters(rng, form, d))
        x, half = whole.sample(rng=1), np.arange(0, d, 2)
        parts = whole.marginal(half).log_prob(x[::2]) + whole.condition(half, x[::2]).log_prob(x[1::2])
        assert_agree([parts], [whole.log_prob(x)], 1024)


def test_a_tiny_diagonal_entry_costs_no_accuracy(rng):
    given = random_parameters(rng, "low_rank", 6)
    given["cov_diag"][1] = 1e-30
    assert_agree(conditional([1, 4], [2.0, 1], **given), exact_conditional([1, 4], [2.0, 1], **given))


@both_ways
@pytest.mark.parametrize("precision", [1e8, 1e20, 1e36])
def test_a_precise_measurement_in_float32(device, precision):
    prior = {"loc": np.zeros(2, "f4"), "covariance_matrix": np.array([[1e4, 30], [30, 1]], "f4")}
    both = pair(prior, {"loc": np.zeros(1, "f4"), "cov_diag": np.array([1e4 / precision], "f4")})
    matrix, value = np.array([[1, 0]], "f4"), np.array([100], "f4")
    got, wanted = device.call(observed, matrix, value, **both), exact_observed(matrix, value, **both)
    np.testing.assert_allclose(np.diagonal(got[1]), np.diagonal(wanted[1]).astype(float), 1e-6)
    assert_agree(got, wanted, 8)


def test_a_float32_filter_survives_what_the_textbook_update_does_not():
    """Positions are measured with 1e-8 of the prior's variance."""
    move, look = np.array([[1, 1], [0, 1]], "f4"), np.array([[1, 0]], "f4")
    drift = {"loc": np.zeros(2, "f4"), "cov_diag": np.full(2, 1e-7, "f4")}
    error = {"loc": np.zeros(1, "f4"), "cov_diag": np.full(1, 1e-4, "f4")}
    state = nk.DiagonalNormal(np.zeros(2, "f4"), np.full(2, 1e4, "f4"))
    textbook = state.covariance_matrix
    with gaussians.precisely:
        exact = exactly(textbook)
        for step in range(12):
            state, _ = state.transform(move, build(**drift)).observe(look, build(**error), np.float32([step]))
            textbook, exact = (
                move @ each @ move.T + np.diag(drift["cov_diag"]) for each in (textbook, exact)
            )
            textbook, exact = (
                each - np.outer(each[0], each[0]) / (each[0, 0] + error["cov_diag"].tolist()[0])
                for each in (textbook, exact)
            )
            np.testing.assert_allclose(state.covariance_matrix, exact.astype(float), 1e-3)
            if step == 0:
                assert not np.isclose(textbook[0, 0], float(exact[0, 0]), 0.5, 0)


@pytest.mark.parametrize(("dtype", "power"), [("f4", -100), ("f4", 100), ("f8", -900), ("f8", 900)])
def test_factors_whose_squares_are_out_of_range(device, dtype, power, rng):
    def factors(matrix, value, **both):
        prior, error = build("p.", **both), build("q.", **both)
        results = (
            prior.transform(matrix, error),
            prior.observe(matrix, error, value)[0],
            prior.marginal([3, 1]),
        )
        return tuple(each.scale_tril for each in (*results, prior.condition([4, 0, 2], value)))

    matrix, value, both = linear_problem(rng, error_form="scale_tril", dtype=dtype)
    got = device.call(factors, matrix, np.ldexp(value, power), **rescaled(both, power))
    assert_agree([np.ldexp(each, -power) for each in got], factors(matrix, value, **both))


def test_an_items_bits_do_not_depend_on_its_neighbours(rng):
    given, matrix = random_parameters(rng, "scale_tril", 4, (8,)), rng.standard_normal((3, 4))
    error = nk.MultivariateNormal(np.zeros(3), scale_tril=1e-300 * np.eye(3))
    alone = build(**given).transform(matrix, error).scale_tril
    given["scale_tril"][0] *= 1e200
    np.testing.assert_array_equal(build(**given).transform(matrix, error).scale_tril[1:], alone[1:])


class TestSingular:
    @each_form
    @both_ways
    def test_a_transform_to_more_coordinates(self, device, form, dtype, rng):
        def on_a_plane(matrix, noise, **given):
            result = build(**given).transform(matrix)
            return *described(result), result.rank, result.log_prob(result.sample(noise=noise))

        given, matrix = (
            random_parameters(rng, form, 2, dtype=dtype),
            rng.standard_normal((4, 2)).astype(dtype),
        )
        *got, rank, density = device.call(on_a_plane, matrix, np.ones(4, dtype), **given)
        assert_agree(
            got, (matrix @ given["loc"].astype(float), matrix @ gaussians.covariance(given) @ matrix.T)
        )
        assert rank == 2
        assert np.isfinite(density)

    def test_rows_that_depend_on_each_other_only_up_to_rounding(self, dtype, rng):
        prior = build(**random_parameters(rng, "scale_tril", 6, dtype=dtype))
        matrix = (rng.standard_normal((200, 4, 3)) @ rng.standard_normal((200, 3, 6))).astype(dtype)
        assert (prior.transform(matrix).rank <= 3).all()
        assert prior.transform(matrix[0, :3]).scale_tril.shape == (3, 3)

    def test_an_ill_conditioned_factor_keeps_its_rank(self):
        tril = np.array([[1, 0], [1, 1e-4]], "f4")
        result = nk.MultivariateNormal(np.zeros(2, "f4"), scale_tril=tril).transform(np.eye(2, dtype="f4"))
        np.testing.assert_allclose(result.scale_tril, tril, 1e-3)

    def test_a_singular_error_and_a_singular_prior(self, device, rng):
        def run(matrix, value, loc, singular, regular):
            flat = nk.MultivariateNormal(loc, singular, allow_singular=True)
            full = nk.MultivariateNormal(loc, regular)
            results = [full.transform(matrix, flat), flat.transform(matrix, full)]
            updates = full.observe(matrix, flat, value), flat.observe(matrix, full, value)
            results += [each for each, _ in updates]
            return *(x for each in results for x in (*described(each), each.rank)), *(x for _, x in updates)

        root, (matrix, value, both) = rng.integers(-3, 4, (3, 2)), linear_problem(rng, d=3)
        full = sides(both)[1]
        flat = full | {"covariance_matrix": (root @ root.T).astype(float)}
        got = device.call(
            run, matrix, value, full["loc"], flat["covariance_matrix"], full["covariance_matrix"]
        )
        assert [int(rank) for rank in got[2:12:3]] == [3, 3, 2, 2]
        for k, both in enumerate((pair(full, flat), pair(flat, full))):
            assert_agree(got[3 * k : 3 * k + 2], exact_transformed(matrix, **both))
            assert_agree(
                (*got[6 + 3 * k : 8 + 3 * k], got[12 + k]), exact_observed(matrix, value, **both), 256
            )

    def test_an_exact_measurement(self):
        posterior, evidence = nk.DiagonalNormal([0.0, 0], [1.0, 1]).observe([[1.0, 1]], None, [2.0])
        assert_agree(
            (*described(posterior), evidence),
            ([1, 1], [[0.5, -0.5], [-0.5, 0.5]], -1 - np.log(4 * np.pi) / 2),
        )
        assert posterior.rank == 1
        assert posterior.log_prob([1.0, 0]) == -inf
        assert posterior.transform([[1.0, 1]]).variance == 0
        assert posterior.observe([[1.0, 1]], None, [3.0])[1] == -inf
        with pytest.raises(NotImplementedError, match="scale_tril"):
            _ = posterior.scale_tril

    @pytest.mark.parametrize(("dtype", "variance"), [("f4", 1e-8), ("f8", 1e-18)])
    def test_a_precise_measurement_takes_no_rank_from_a_singular_prior(self, dtype, variance):
        prior = nk.MultivariateNormal(
            np.zeros(3, dtype), np.diag(np.array([1, 1, 0], dtype)), allow_singular=True
        )
        total, error = np.array([[1, 1, 0]], dtype), nk.DiagonalNormal(0, np.array([variance], dtype))
        posterior, _ = prior.observe(total, error, np.ones(1, dtype))
        for each in posterior, pickle.loads(pickle.dumps(posterior)):
            assert each.rank == 2
            np.testing.assert_allclose(each.transform(total).variance, variance, 1e-5)
            np.testing.assert_allclose(each.entropy(), np.log(2 * np.pi * np.e * (variance / 2) ** 0.5), 1e-6)

    def test_the_rounding_of_an_ill_conditioned_covariance_adds_no_rank(self, rng):
        """The third coordinate is the sum of the first two."""
        root = np.linalg.qr(rng.standard_normal((50, 5, 3)))[0] * [1, 1, 1e-5]
        root[:, 2] = root[:, 0] + root[:, 1]
        whole = nk.MultivariateNormal(np.zeros(5), root @ root.swapaxes(1, 2), allow_singular=True)
        assert (whole.rank == 3).all()
        assert (whole.marginal([0, 1, 2]).rank == 2).all()
        assert (whole.condition([0, 1, 2], np.zeros(3)).rank == 1).all()
        assert (whole.transform([[1, 1, -1, 0, 0]]).rank == 0).all()

    @pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e-22), ("f4", 1e-30), ("f8", 1e-200)])
    def test_a_result_whose_variances_underflow(self, dtype, scale):
        prior = nk.MultivariateNormal(np.zeros(2, dtype), scale_tril=scale * np.eye(2, dtype=dtype))
        result = pickle.loads(pickle.dumps(prior.transform(np.array([[1, 0], [0, 1], [3, 4]], dtype))))
        assert result.rank == 2
        np.testing.assert_allclose(result.stddev, np.array([1, 1, 5]) * scale, 1e-6)
        density = -np.log(2 * np.pi * 26**0.5) - 2 * np.log(scale) - 1
        np.testing.assert_allclose(result.log_prob(np.array([1, 1, 7], dtype) * scale), density, 1e-6)

    def test_a_subnormal_deviation_counts_as_none(self):
        result = nk.DiagonalNormal([0, 0], [1, 1]).transform([[1, 0], [1, 0], [0, 1e-315]])
        assert result.rank == 1
        assert_agree([result.log_prob([0, 0, 0])], [-np.log(4 * np.pi) / 2])

    def test_an_item_keeps_its_rank_beside_a_singular_one(self):
        matrices = np.float32([[[1, 0], [1, 1e-3]], [[1, 0], [1, 0]]])
        result = nk.DiagonalNormal(np.zeros(2, "f4"), np.ones(2, "f4")).transform(matrices)
        assert result.rank.tolist() == [2, 1]
        np.testing.assert_allclose(result.entropy()[0], np.log(2 * np.pi * np.e * 1e-3), 1e-6)

    @pytest.mark.parametrize("shift", [0, 1e6])
    def test_what_was_measured_exactly_stays_possible(self, shift, dtype, rng):
        """The means are right only to within the rounding of their terms, and the truth here is 0."""
        given = random_parameters(rng, "scale_tril", 3, (40,), (40,), dtype=dtype)
        prior, zeros = build(**given | {"loc": given["loc"] + shift}), np.zeros(2, dtype)
        matrix = np.array([[1, -1, 0], [0, 0, 1]] if shift else [[1, 0, 0], [0, 3, 0]], dtype)
        value = zeros + np.array([0, shift], dtype)
        posterior, _ = prior.observe(matrix, None, value)
        assert (posterior.observe(matrix, None, value)[1] == 0).all()
        assert (posterior.observe(matrix, None, value + 0.01 + 1e-4 * shift)[1] == -inf).all()
        if not shift:
            assert (posterior.marginal([1, 0]).log_prob(zeros) == 0).all()
            assert (posterior.transform(matrix).log_prob(zeros) == 0).all()

    def test_marginal_and_condition(self):
        """The last coordinate is the sum of the others."""
        whole = nk.MultivariateNormal(np.zeros(3), [[1.0, 0, 1], [0, 1, 1], [1, 1, 2]], allow_singular=True)
        assert_agree([whole.marginal([2, 0]).scale_tril], [np.linalg.cholesky([[2.0, 1], [1, 1]])])
        assert whole.marginal([2, 0, 1]).rank == 2
        assert_agree(described(whole.condition([2], [4.0])), ([2, 2], [[0.5, -0.5], [-0.5, 0.5]]))
        settled = whole.condition([1, 0], [[4.0, 1]])
        assert_agree(described(settled), ([[5]], [[[0]]]))
        assert pickle.loads(pickle.dumps(settled)).rank == 0


@each_form
def test_nothing_chosen_and_empty_batches(form, rng):
    given = random_parameters(rng, form, 3)
    whole, nothing = build(**given), nk.DiagonalNormal(np.zeros(0), np.zeros(0))
    assert whole.marginal([]).event_shape == whole.condition([0, 1, 2], np.ones(3)).event_shape == (0,)
    assert whole.transform(np.ones((0, 3))).event_shape == (0,)
    unchanged, evidence = whole.observe(np.ones((0, 3)), nothing, np.ones(0))
    assert evidence == 0
    for result in whole.condition([], []), unchanged, nothing.transform(np.ones((3, 0)), whole):
        assert_agree(described(result), described(whole))
    assert whole.observe(np.ones((0, 3, 3)), whole, np.ones(3))[0].batch_shape == (0,)
    assert whole.condition([1], np.ones((0, 1))).mean.shape == (0, 2)


def test_a_value_that_is_not_finite_spoils_only_its_own_mean(rng):
    matrix, value, both = linear_problem(rng)
    mean, covariance, evidence = observed(matrix, np.stack([value, value * nan, value * inf]), **both)
    assert_agree((mean[0], covariance[1], evidence[0]), exact_observed(matrix, value, **both))
    assert np.isnan(mean[1]).all()
    np.testing.assert_array_equal(evidence[1:], [nan, -inf])


@each_form
def test_results_are_ordinary_gaussians(form, rng):
    matrix, value, both = linear_problem(rng, form)
    prior, error = build("p.", **both), build("q.", **both)
    results = prior.marginal([3, 1, 0]), prior.condition([1, 3], value[:2]), prior.transform(matrix, error)
    wanted = [each.log_prob(np.ones(3)) for each in results]
    matrix[...] = value[...] = nan
    for result, density in zip(results, wanted, strict=True):
        stored = pickle.loads(pickle.dumps(result))
        assert result.log_prob(np.ones(3)) == stored.log_prob(np.ones(3)) == density
        name = "scale_tril" if type(result) is nk.MultivariateNormal else "cov_diag"
        got, again = (nk.linearize(each.log_prob, np.ones(3), wrt=name).vjp() for each in (result, stored))
        np.testing.assert_array_equal(got, again)


def test_dtypes_and_kinds_of_array(rng):
    matrix, value, both = linear_problem(rng, dtype="f2")
    assert_agree(observed(matrix, value, **both), exact_observed(matrix, value, **both), 4)
    assert {each.dtype.name for each in observed(matrix, value, **both)} == {"float16"}
    assert_agree(observed(matrix.astype(float), value, **both), exact_observed(matrix, value, **both))
    strict = array_api_strict.asarray([[1, 2]])
    for result in transformed(
        strict, **pair({"loc": [0, 0], "cov_diag": [1, 1]}, {"loc": 0, "scale_tril": 1})
    ):
        assert type(result) is type(strict)


def test_float16_results_that_leave_its_range():
    prior, matrix = nk.DiagonalNormal(np.zeros(2, "f2"), np.full(2, 1000, "f2")), np.float16([[6e4, 0]])
    error = nk.DiagonalNormal(np.zeros(1, "f2"), np.float16([1e-7]))
    assert prior.observe(matrix, error, np.zeros(1, "f2"))[0].variance.tolist() == [0, 1000]
    for arguments in (matrix, error), (np.float16([[10, 0], [10, 0]]),):
        with pytest.raises(ValueError, match="the result overflows"):
            prior.transform(*arguments)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("marginal", ([0, -3],), ValueError, "indices must be distinct, but coordinate 0 is repeated"),
        ("marginal", ([3],), IndexError, "indices holds 3"),
        ("marginal", ([-4],), IndexError, "indices holds -4"),
        ("marginal", (np.array([2**64 - 1], "u8"),), IndexError, "indices holds 18446744073709551615"),
        ("marginal", (1,), ValueError, "indices must have one dimension"),
        ("marginal", ([1.0],), TypeError, "indices must be integers"),
        ("marginal", ([True, False, True],), TypeError, "indices must be integers"),
        ("marginal", (None,), TypeError, "indices"),
        ("condition", ([0, 1], [1.0]), ValueError, r"value must have shape \(..., 2\)"),
        ("condition", ([0], np.ones((5, 1))), ValueError, r"\(5,\) of value and \(2,\) of the distribution"),
        ("condition", ([0], [1j]), TypeError, "value must be real"),
        ("transform", (np.ones(2),), ValueError, r"matrix must have shape \(..., m, 3\)"),
        ("transform", (np.ones((3, 2)),), ValueError, r"matrix must have shape \(..., m, 3\)"),
        ("transform", (np.ones((5, 1, 3)),), ValueError, r"\(5,\) of matrix"),
        ("transform", (np.eye(3), np.eye(3)), TypeError, "error must be one of numkern's own Gaussians"),
        ("transform", (np.eye(3), nk.DiagonalNormal), TypeError, "error must be"),
        (
            "transform",
            ([[[1, 1, 1]], [[1, nan, 1]]],),
            ValueError,
            r"matrix at batch index \(1,\) is not finite",
        ),
        ("transform", (np.full((1, 3), 1.5e308),), ValueError, "the result .*overflows"),
        ("observe", (np.eye(3), "one", np.ones(3)), ValueError, r"error must have shape \(..., 3\)"),
        ("observe", (np.ones((1, 3)), "one", np.ones(3)), ValueError, r"value must have shape \(..., 1\)"),
        ("observe", ([[1, inf, 1]], "one", [1.0]), ValueError, "matrix is not finite"),
        ("observe", ([[1, inf, 1]], None, [1.0]), ValueError, "matrix is not finite"),
    ],
)
def test_bad_input(method, arguments, error, message):
    arguments = [nk.DiagonalNormal([0], [1]) if isinstance(each, str) else each for each in arguments]
    with pytest.raises(error, match=message):
        getattr(nk.MultivariateNormal(np.zeros((2, 3)), np.eye(3)), method)(*arguments)


class TestTwins:
    @each_form
    @pytest.mark.parametrize("has_error", [True, False])
    def test_dask_agrees_block_by_block(self, form, has_error, rng):
        def results(module, put):
            prior, noise = (class_for(each, module)(**{k: put(x) for k, x in each.items()}) for each in given)
            prior, noise = prior.expand((2, 1, 5)), noise if has_error else None
            posterior, evidence = prior.observe(put(matrix), noise, put(value))
            made = (
                prior.marginal([3, 0]),
                prior.condition([1, 2], put(value)),
                prior.transform(put(matrix), noise),
            )
            return evidence, *(x for each in (*made, posterior) for x in (*described(each), each.rank))

        given = random_parameters(rng, form, 4, (5,)), random_parameters(rng, "diagonal", 2)
        matrix, value = rng.standard_normal((5, 2, 4)), rng.standard_normal((3, 1, 2))
        with nothing_computed():
            lazy = results(nkd, functools.partial(scattered, rng))
        for got, want in zip(dask.compute(*lazy, scheduler="sync"), results(nk, np.asarray), strict=True):
            np.testing.assert_allclose(got, want, 1e-12, 1e-13, strict=True)

    def test_dask_checks_at_once(self):
        with nothing_computed(), pytest.raises(ValueError, match="error must have shape"):
            nkd.DiagonalNormal(da.zeros(2), da.ones(2)).transform(np.eye(2), nk.DiagonalNormal([0], [1]))

    def test_autograd_differentiates_a_result_but_refuses_to_lose_a_trace(self):
        prior, error = nka.DiagonalNormal([0.0], [3.0]), nka.DiagonalNormal([0.0], [1.0])
        posterior, _ = prior.observe([[1.0]], error, [2.0])
        assert autograd.grad(posterior.log_prob)(np.zeros(1)) == pytest.approx(1.5 / 0.75)
        for name, f in {
            "marginal has no derivative for loc": lambda x: nka.DiagonalNormal(x, [1.0]).marginal([0]),
            "condition has no derivative for value": lambda x: prior.condition([0], x),
            "for error.cov_diag": lambda x: prior.transform([[1.0]], nka.DiagonalNormal([0.0], x)),
            "observe has no derivative for matrix": lambda x: prior.observe(x[None], error, [1.0]),
        }.items():
            with pytest.raises(NotImplementedError, match=name):
                autograd.grad(f)(np.ones(1))
