"""The Gaussians inside `@njit` code."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import numkern as nk

from ..kit import gaussians
from ..kit.gaussian_algebra import (
    assert_agree,
    described,
    exact_conditional,
    exact_observed,
    exact_transformed,
    linear_problem,
)
from ..kit.gaussians import build, pair, random_parameters, sides
from ..kit.processes import run_script

each_class = pytest.mark.parametrize("form", ["covariance_matrix", "diagonal"])


@numba.njit
def built(loc, covariance, precision, tril, variances):
    return (
        nk.MultivariateNormal(loc, covariance),
        nk.MultivariateNormal(loc, precision_matrix=precision),
        nk.MultivariateNormal(loc, scale_tril=tril),
        nk.DiagonalNormal(loc, variances),
    )


@numba.njit(fastmath=True)
def read(p, q, x):
    matrices = p.covariance_matrix, p.precision_matrix, p.scale_tril
    return (p.mean, p.variance, p.stddev, *matrices, p.log_prob(x), p.entropy(), nk.kl_divergence(p, q))


@numba.njit(fastmath=True)
def many(p, x):
    return p.log_prob(x)


@numba.njit
def split(whole, indices, value):
    return whole.marginal(indices), whole.condition(indices, value)


@numba.njit
def step(prior, matrix, error, value):
    return prior.transform(matrix, error), prior.transform(matrix), *prior.observe(matrix, error, value)


def test_building(rng):
    loc, covariance = random_parameters(rng, "covariance_matrix", 5).values()
    matrices = covariance, np.linalg.inv(covariance), np.linalg.cholesky(covariance)
    *full, diagonal = built(loc, *matrices, covariance[0] ** 2)
    assert [type(each) for each in (*full, diagonal)] == [nk.MultivariateNormal] * 3 + [nk.DiagonalNormal]
    for each in full:
        assert_agree(described(each), (loc, covariance))
    np.testing.assert_array_equal(diagonal.cov_diag, covariance[0] ** 2)


@pytest.mark.parametrize(
    ("position", "bad", "message"),
    [
        (1, [[1.0, 2], [2, 1]], "covariance_matrix is not .* positive definite"),
        (1, [[1.0, 1 - 2e-15], [1 - 2e-15, 1]], "covariance_matrix is not .* positive definite"),
        (1, [[1.0, 0.5], [0, 1]], "covariance_matrix is not finite, symmetric"),
        (1, np.eye(3), r"covariance_matrix must have shape \(d, d\)"),
        (2, [[np.nan, 0], [0, 1]], "precision_matrix is not finite"),
        (3, [[1.0, 1], [0, 1]], "scale_tril is not finite and lower triangular"),
        (4, [1.0, 0], "cov_diag is not positive"),
        (4, [1.0], "cov_diag must have shape"),
    ],
)
def test_invalid_parameters_raise(position, bad, message):
    arguments = [np.zeros(2), np.eye(2), np.eye(2), np.eye(2), np.ones(2)]
    arguments[position] = np.array(bad)
    with pytest.raises(ValueError, match=message):
        built(*arguments)


@each_class
@pytest.mark.parametrize("other", ["scale_tril", "diagonal"])
def test_reading(form, other, rng):
    p, q, x = random_parameters(rng, form, 6), random_parameters(rng, other, 6), rng.standard_normal(6)
    matrix = gaussians.covariance(p)
    wanted = p["loc"], np.diag(matrix), np.diag(matrix) ** 0.5, matrix, np.linalg.inv(matrix)
    wanted += np.linalg.cholesky(matrix), gaussians.log_prob(p, x), 3 - gaussians.log_prob(p, p["loc"])
    assert_agree(map(np.asarray, read(build(**p), build(**q), x)), (*wanted, gaussians.kl(p, q)))
    assert read(build(**p), build(**p), x * np.inf)[6::2] == pytest.approx((-np.inf, 0), abs=1e-14)
    with pytest.raises(ValueError, match="value must have shape"):
        read(build(**p), build(**q), x[1:])


@each_class
def test_log_prob_of_many_points(form, rng):
    given, x = random_parameters(rng, form, 6), rng.standard_normal((3, 37, 12))[..., ::2]
    x[1, 5, 2] = np.inf
    got = many(build(**given), x)
    assert got[1, 5] == -np.inf
    assert_agree([got[::2]], [gaussians.log_prob(given, x[::2])])
    assert many(build(**given), x[:, :0]).shape == (3, 0)
    with pytest.raises(ValueError, match="value must have shape"):
        many(build(**given), x[..., 1:])


@each_class
def test_marginal_and_condition(form, rng):
    given, indices, value = random_parameters(rng, form, 6), np.array([4, -6, 2]), rng.standard_normal(3)
    part, rest = split(build(**given), indices, value)
    assert type(part) is type(rest) is type(build(**given))
    assert_agree(described(part), (given["loc"][indices], gaussians.covariance(given)[indices][:, indices]))
    assert_agree(described(rest), exact_conditional(indices, value, **given))
    for bad, error in ([0, 1, 6], IndexError), ([0, 1, -6], ValueError), ([0, 1], ValueError):
        with pytest.raises(error, match="indices"):
            split(build(**given), np.array(bad), value)


@each_class
def test_transform_and_observe(form, rng):
    matrix, value, both = linear_problem(rng, form, form)
    prior, error = (build(**each) for each in sides(both))
    moved, alone, posterior, evidence = step(prior, matrix, error, value)
    assert_agree(described(moved), exact_transformed(matrix, **both))
    assert_agree(described(alone), (matrix @ prior.mean, matrix @ prior.covariance_matrix @ matrix.T))
    assert_agree((*described(posterior), np.asarray(evidence)), exact_observed(matrix, value, **both))
    for name, arguments in {
        "matrix must": (matrix[:, 1:].copy(), error, value),
        "error must": (matrix[1:], error, value),
        "value must": (matrix, error, value[1:]),
        "matrix is not finite": (matrix * np.nan, error, value),
    }.items():
        with pytest.raises(ValueError, match=name):
            step(prior, *arguments)


def test_a_transform_without_an_error_has_the_rank_of_its_matrix():
    prior = nk.DiagonalNormal(np.zeros(3), np.array([1e-30, 1, 1e30]))
    for matrix, rank in (
        ([[1, 0, 0], [1, 1e-8, 0], [0, 1, 1e-8]], 3),
        ([[1.0, 1, 1], [0, 1, 1], [1, 2, 2]], 2),
    ):
        assert (
            step(prior, np.array(matrix), prior, np.zeros(3))[1].rank == rank == prior.transform(matrix).rank
        )


def test_singular_gaussians_are_built_read_and_returned():
    @numba.njit
    def run(covariance, x):
        line = nk.MultivariateNormal(np.zeros(2), covariance, allow_singular=True)
        point, log_evidence = line.observe([1.0, 0], None, x)
        return line, point, log_evidence, line.rank, line.covariance_matrix, line.stddev

    covariance = np.array([[1.0, 2], [2, 4]])
    line, point, log_evidence, rank, *moments = run(covariance, 0.3)
    assert (rank, line.rank, point.rank, point.log_prob([0.3, 0.6])) == (1, 1, 0, 0)
    assert_agree((*moments, line.covariance_matrix), (covariance, [1, 2], covariance))
    assert log_evidence == pytest.approx(-0.045 - np.log(2 * np.pi) / 2, rel=1e-15)
    assert run(np.eye(2), 0.3)[3] == 2
    for bad, message in (
        (-covariance, "not positive semidefinite"),
        (np.diag([0.0, 1]), "known exactly already"),
    ):
        with pytest.raises(ValueError, match=message):
            run(bad, 0.3)
    with pytest.raises(ValueError, match="a singular Gaussian has only"):
        numba.njit(lambda g: g.entropy())(line)


ERROR = nk.DiagonalNormal(np.zeros(1, "f4"), np.full(1, 1e-4, "f4"))


def test_a_float32_loop_rebinds_a_diagonal_state_and_uses_a_global(rng):
    @numba.njit
    def run(loc, variances, matrix, values):
        state, total = nk.DiagonalNormal(loc, variances), 0.0
        for value in values:
            state, evidence = state.observe(matrix, ERROR, value)
            total += evidence
        return state, total

    prior = {"loc": np.zeros(2, "f4"), "cov_diag": np.array([1e4, 1], "f4")}
    matrix, values = np.array([[1, 0]], "f4"), np.array([[0.5], [0.51], [0.49]], "f4")
    state, total = run(*prior.values(), matrix, values)
    errors = {"loc": np.zeros(3), "cov_diag": np.repeat(ERROR.cov_diag, 3)}
    mean, covariance, evidence = exact_observed(matrix[[0, 0, 0]], values[:, 0], **pair(prior, errors))
    assert_agree((state.mean, state.variance[0], np.float32(total)), (mean, covariance[0, 0], evidence))


def test_lists_numbers_and_copies():
    @numba.njit
    def run(loc):
        first = nk.MultivariateNormal(loc, [[4, 0], [0, 1]])
        loc[0] = 9
        return first.mean, nk.MultivariateNormal(1.0, 4.0).log_prob((3,)), first.event_shape

    mean, density, shape = run(np.zeros(2))
    assert (mean.tolist(), shape) == ([0, 0], (2,))
    assert not mean.flags.writeable
    assert density == pytest.approx(-0.5 - np.log(8 * np.pi) / 2, rel=1e-15)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, x: g.rsample(), "rsample is not supported"),
        (lambda g, x: g.log_prob(x[0, 0]), "value must be a real 1-D array"),
        (lambda g, x: g.marginal(x[0]), "indices must be integers"),
        (lambda g, x: g.transform(x, x), "error must be a Gaussian"),
        (lambda g, x: nk.kl_divergence(g, x), "q must be a Gaussian"),
        (lambda g, x: nk.MultivariateNormal(x, x), "loc must be a real 1-D array"),
        (lambda g, x: nk.MultivariateNormal(x[0]), "give exactly one of"),
        (lambda g, x: nk.MultivariateNormal(x[0], x, allow_singular=len(x) > 1), "must be a constant"),
        (lambda g, x: nk.MultivariateNormal.fit(x), "fit is not supported"),
        (lambda g, x: nk.LowRankMultivariateNormal(x[0], x, x[0]), "LowRankMultivariateNormal is not"),
    ],
)
def test_what_is_not_supported_says_so(function, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(function)(ERROR, np.eye(1))


@pytest.mark.parametrize(
    ("gaussian", "message"),
    [
        (ERROR.expand(2), "must be unbatched"),
        (nk.LowRankMultivariateNormal([0], [[1]], [1]), "not be low-rank"),
    ],
)
def test_gaussians_that_cannot_be_passed_in(gaussian, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(lambda g: g.entropy())(gaussian)


@pytest.mark.slow
def test_a_cached_function_runs_in_another_process_and_leaks_nothing(tmp_path):
    (tmp_path / "filters.py").write_text(
        """
import numba, numpy as np, numkern as nk

@numba.njit(cache=True, parallel=True)
def run(state, values):
    totals = np.empty(len(values))
    for k in numba.prange(len(values)):
        totals[k] = state.transform(np.eye(1), state).observe(np.eye(1), state, values[k])[1]
    return totals, state.marginal([0])
"""
    )
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
from filters import *
from numba.core.runtime import rtsys
print(run(nk.DiagonalNormal([0], [1]), np.zeros((4, 1)))[0][0], len(run.stats.cache_hits))
stats = rtsys.get_allocation_stats()
print(stats.alloc - stats.free)
"""
    for hits in 0, 1:
        printed = run_script(script, NUMBA_NRT_STATS="1").split()
        assert list(map(float, printed)) == pytest.approx([-np.log(6 * np.pi) / 2, hits, 0])
