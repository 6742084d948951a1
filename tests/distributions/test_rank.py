"""The rank of a result, and filters from vague priors, against the textbook's formulas in exact fractions."""

import math
import pickle
from fractions import Fraction

import dask
import dask.array as da
import numba
import numpy as np
import pytest

import numkern as nk
import numkern.autograd as nka
import numkern.dask as nkd

from ..kit.accuracy import assert_close

exactly = np.frompyfunc(lambda x: Fraction(float(x)), 1, 1)


def given_first(mean, covariance, value):
    """The other coordinates' moments, and the variances of the first ones, each given those before it."""
    pivots, log_density = [], 0.0
    for k, seen in enumerate(value):
        if pivot := covariance[k, k]:
            gain, surprise = covariance[k] / pivot, seen - mean[k]
            mean, covariance = mean + gain * surprise, covariance - np.outer(gain, covariance[k])
            log_density -= (math.log(2 * math.pi * pivot) + surprise**2 / pivot) / 2
            pivots.append(pivot)
    return mean[len(value) :], covariance[len(value) :, len(value) :], pivots, log_density


def rank_of(covariance):
    origin = exactly(np.zeros(len(covariance)))
    return len(given_first(origin, covariance, origin)[2])


def exact_observed(mean, covariance, matrix, noise, value):
    both = np.concatenate([matrix, exactly(np.eye(len(mean)))])
    joint = both @ covariance @ both.T
    joint[: len(matrix), : len(matrix)] += noise
    mean, covariance, _, log_density = given_first(both @ mean, joint, value)
    return mean, covariance, log_density


def gaussian(covariance, dtype, module=nk):
    covariance = np.asarray(covariance).astype(dtype)
    return module.MultivariateNormal(np.zeros(len(covariance), dtype), covariance, allow_singular=True)


def run_filter(state, move, drift, look, error, values):
    total = 0.0
    for value in values:
        state, log_evidence = state.transform(move, drift).observe(look, error, value)
        total += log_evidence
    return state, total


compiled_filter = numba.njit(run_filter)

# Each has a move, the variances or covariance of its drift, a row that is measured, and that one's variance.
MODELS = {
    "no drift": ([[1, 1], [0, 1]], np.zeros((2, 2)), [1, 0], 2.0**-13),
    "smooth trend": ([[1, 1], [0, 1]], np.diag([0, 2.0**-16]), [1, 0], 2.0**-13),
    "tracker": (
        [[1, 1, 0.5], [0, 1, 1], [0, 0, 1]],
        np.outer(*2 * [[0.5, 1, 1]]) / 2**14,
        [1, 0, 0],
        2.0**-13,
    ),
    "seasons": ([[1, 0, 0], [0, -1, -1], [0, 1, 0]], np.diag([2.0**-12, 0, 0]), [1, 1, 0], 2.0**-10),
    "arma": ([[0.5, 1], [0.25, 0]], np.outer(*2 * [[1, 0.375]]) / 2**10, [1, 0], 0.0),
}


def assert_filters(run, name, dtype, vagueness, module=nk):
    move, drift, look, variance = (np.asarray(each, float) for each in MODELS[name])
    values, d = np.float32(np.random.default_rng(0).standard_normal(7) / 64 + 1), len(move)
    start, error = module.DiagonalNormal(np.zeros(d, dtype), np.full(d, vagueness, dtype)), [[variance]]
    model = (
        move.astype(dtype),
        gaussian(drift, dtype, module),
        look.astype(dtype),
        gaussian(error, dtype, module),
    )
    state, total = run(start, *model, values.astype(dtype))
    rank, means, variances, total = dask.compute(
        state.rank, state.mean, state.variance, total, scheduler="sync"
    )

    mean, covariance, move, wanted = exactly(np.zeros(d)), exactly(vagueness * np.eye(d)), exactly(move), 0
    for value in exactly(values):
        predicted = move @ mean, move @ covariance @ move.T + exactly(drift)
        mean, covariance, log_density = exact_observed(
            *predicted, exactly(look[None]), exactly(error), [value]
        )
        wanted += log_density
    tolerance = 1e-3 if dtype == "float32" else 1e-6
    assert rank == rank_of(covariance)
    np.testing.assert_allclose(variances, covariance.diagonal().astype(float), tolerance)
    np.testing.assert_allclose(means, mean.astype(float), 0, tolerance)
    np.testing.assert_allclose(total, wanted, tolerance)


VAGUE = {"float32": 2.0**23, "float64": 2.0**60}


@pytest.mark.parametrize("name", MODELS)
def test_a_filter_from_a_vague_prior(name, dtype):
    for vagueness in 1.0, VAGUE[dtype.name]:
        assert_filters(run_filter, name, dtype, vagueness)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_compiled_filter_from_a_vague_prior(name, dtype):
    assert_filters(compiled_filter, name, dtype, VAGUE[dtype])


@pytest.mark.parametrize("module", [nka, nkd])
@pytest.mark.parametrize("name", ["no drift", "arma"])
def test_the_twins_filter_from_a_vague_prior(module, name):
    assert_filters(run_filter, name, "float32", VAGUE["float32"], module)


def test_an_invertible_move_keeps_the_rank(device, dtype):
    def moved(loc, variances, matrix):
        result = nk.DiagonalNormal(loc, variances).transform(matrix)
        return result.rank, result.entropy()

    variances = np.array([[1e-4, 1e7], [1e7, 1e-4], [1e-30, 1e30]], dtype)
    rank, entropy = device.call(moved, np.zeros(2, dtype), variances, np.array([[1, 1], [0, 1]], dtype))
    assert rank.tolist() == [2, 2, 2]
    assert_close(entropy, np.log(2 * np.pi * np.e) + np.log(variances, dtype=float).sum(-1) / 2, 32)


def random_step(rng, state, covariance, dtype, powers):
    """One of the four calls, on small integers and on variances of any size."""
    d, m = len(covariance), rng.integers(1, 5)
    matrix = rng.integers(-2, 3, (m, d)) * (rng.random((m, d)) < 0.7)
    noise = np.diag(2.0 ** rng.integers(-powers, powers, m) * (rng.random(m) < 0.4))
    error = gaussian(noise, dtype) if noise.any() else None
    kind, chosen = rng.integers(4), rng.permutation(d)[: rng.integers(1, d + 1)]
    origin, zeros = exactly(np.zeros(d)), np.zeros(m, dtype)
    if kind == 0:
        return state.marginal(chosen), covariance[chosen][:, chosen]
    if kind == 1 and len(chosen) < d:
        order = np.concatenate([chosen, np.delete(np.arange(d), chosen)])
        rest = given_first(origin, covariance[order][:, order], origin[chosen])[1]
        return state.condition(chosen, np.zeros(len(chosen), dtype)), rest
    if kind == 2:
        rest = exact_observed(origin, covariance, exactly(matrix), exactly(noise), exactly(zeros))[1]
        return state.observe(matrix.astype(dtype), error, zeros)[0], rest
    return state.transform(matrix.astype(dtype), error), exactly(matrix) @ covariance @ exactly(
        matrix
    ).T + exactly(noise)


@pytest.mark.parametrize("powers", [3, 30, 90])
def test_rank_does_not_depend_on_the_variances(powers, dtype, rng):
    for _ in range(60):
        root = rng.integers(-2, 3, (4, rng.integers(1, 5))) * 2.0 ** rng.integers(
            -powers // 2, powers // 2, (4, 1)
        )
        state, covariance = gaussian(root @ root.T, dtype), exactly(root @ root.T)
        for _ in range(4):
            state, covariance = random_step(rng, state, covariance, dtype, powers)
            assert state.rank == rank_of(covariance)
            if powers == 3:
                deviations = np.sqrt(covariance.diagonal().astype(float))
                errors = abs(state.covariance_matrix - covariance.astype(float))
                assert (errors <= 1e4 * np.finfo(dtype).eps * np.outer(deviations, deviations)).all()


@pytest.mark.parametrize("size", [6, 60])
def test_rows_that_depend_on_each_other_to_within_rounding(size, dtype, rng):
    matrices = rng.standard_normal((20, size, size // 2)) @ rng.standard_normal((20, size // 2, size))
    prior = nk.DiagonalNormal(np.zeros(size, dtype), 10.0 ** rng.uniform(-15, 15, (20, size)).astype(dtype))
    assert (prior.transform(matrices.astype(dtype)).rank == size // 2).all()
    assert (prior.observe(matrices.astype(dtype), None, np.zeros(size, dtype))[0].rank == size // 2).all()


def test_a_long_run_on_a_line_stays_there(dtype):
    turn = np.array([[1.6, -0.99], [1, 0]], dtype)
    state, root = gaussian([[1, 2], [2, 4]], dtype), np.array([1.0, 2])
    for _ in range(200):
        state, root = state.transform(turn), turn @ root
    assert state.rank == 1
    np.testing.assert_allclose(state.variance, root**2, 1e-4)


@pytest.mark.parametrize("module", [nk, nka, nkd])
def test_a_narrow_direction_outlives_a_pickle_and_a_change_of_module(module):
    matrix, variances = np.float32([[1, 1], [0, 1], [1, 2]]), np.float32([1e-12, 1e12])
    made = module.DiagonalNormal(np.zeros(2, "f4"), variances).transform(matrix).expand(2)
    plain = nk.DiagonalNormal(np.zeros(2, "f4"), variances).transform(matrix)
    fixed = module.DiagonalNormal([0.0], [1.0]).transform(np.zeros((3, 1), "f4"), plain)
    for each in made, pickle.loads(pickle.dumps(made)), fixed:
        assert (np.asarray(each.rank) == 2).all()
        np.testing.assert_allclose(np.asarray(each.entropy()), np.log(2 * np.pi * np.e * 3**0.5), 1e-5)
        assert (np.asarray(each.transform(np.float32([1, 1, -1])).rank) == 0).all()


@pytest.mark.parametrize("module", [nk, nka, nkd])
def test_one_row_and_one_number(module):
    prior, error = (
        module.DiagonalNormal(np.zeros(2, "f4"), np.float32([2, 1])),
        module.DiagonalNormal(0, np.float32(1)),
    )
    row = np.float32([1, 0])
    for matrix, value in (row, 3.0), (row, np.float32(3)), (da.from_array(row) if module is nkd else row, 3):
        posterior, log_evidence = prior.observe(matrix, error, value)
        assert posterior.mean.dtype == np.float32
        assert_close(np.asarray(posterior.mean), [2, 0])
        assert_close(np.asarray(log_evidence), -1.5 - np.log(6 * np.pi) / 2)
    assert_close(np.asarray(prior.transform([1.0, 2]).variance), [6])
    assert_close(np.asarray(error.transform(2.0).variance), [4])
    assert_close(np.asarray(gaussian([[2, 1], [1, 4]], float, module).condition([1], 4.0).mean), [1])


def test_one_row_and_one_number_on_a_device(device):
    def mean(loc, variances, row):
        return nk.DiagonalNormal(loc, variances).observe(row, nk.DiagonalNormal(0.0, 1.0), 3.0)[0].mean

    assert_close(device.call(mean, np.zeros(2), np.array([2.0, 1]), np.array([1.0, 0])), [2, 0])


def test_a_support_with_no_clear_edge(dtype):
    """A kernel matrix's eigenvalues fade into its rounding, and conditioning on that would amplify it."""
    t = np.linspace(0, 5, 100)
    matrix, curve = np.exp(-((t - t[:, None]) ** 2) / 2).astype(dtype), np.sin(t).astype(dtype)
    prior, seen, near = gaussian(matrix, dtype), np.arange(0, 100, 3), np.arange(8)
    assert prior.marginal(np.arange(100)[::-1]).rank == prior.rank
    assert (
        abs(prior.condition(seen, curve[seen]).mean - np.delete(curve, seen)).max()
        < 10 * np.finfo(dtype).eps ** 0.5
    )
    far = prior.condition(near, curve[near])
    assert far.rank == prior.rank - prior.marginal(near).rank
    assert (abs(far.mean - curve[8:]) < 3 * far.stddev + 1e-2).all()
