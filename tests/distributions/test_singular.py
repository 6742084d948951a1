"""`allow_singular` and `rank`. A covariance `A @ A.T` is that of `A @ z`, which gives the references."""

import pickle

import autograd
import mpmath
import numpy as np
import pytest
import scipy.stats
from numpy import inf, nan

import numkern as nk
import numkern.autograd as nka
import numkern.dask as nkd

from ..kit import gaussians as reference
from ..kit.accuracy import assert_close

LINE = np.array([[1.0, 2], [2, 4]])


def singular(loc, covariance, module=nk):
    return module.MultivariateNormal(loc, covariance, allow_singular=True)


def log_prob_of(root, z):
    """At `loc + root @ z`."""
    with reference.precisely:
        exact = mpmath.matrix(root.tolist())
        half_logdet = float(mpmath.log(mpmath.det(exact.T * exact))) / 2
    return scipy.stats.norm.logpdf(z).sum(-1) - half_logdet


def test_a_batch_of_every_rank(device, dtype, rng):
    roots = (rng.integers(-3, 4, (5, 4, 4)) + 9 * np.eye(4)) * (np.arange(4) < np.arange(5)[:, None, None])
    z, loc = rng.integers(-16, 16, (6, 4)) / 8, np.arange(4.0)
    x = loc + np.einsum("kij,nj->nki", roots, z)

    def results(loc, covariance, x, anywhere, noise):
        p = singular(loc, covariance)
        draws = p.sample(6, noise=noise)
        return p.rank, p.log_prob(x), p.log_prob(anywhere), p.entropy(), p.log_prob(draws), p.stddev

    noise = rng.standard_normal(x.shape)
    given = (each.astype(dtype) for each in (loc, roots @ roots.mT, x, x[:, -1:], noise))
    rank, on, off, entropy, of_draws, stddev = device.call(results, *given)
    np.testing.assert_array_equal(rank, np.arange(5), strict=True)
    assert on.dtype == entropy.dtype == dtype
    assert_close(on[:, 0], np.zeros(6))
    for k in range(1, 5):
        assert_close(on[:, k], log_prob_of(roots[k, :, :k], z[:, :k]), 64)
        assert_close(entropy[k], k / 2 - log_prob_of(roots[k, :, :k], np.zeros(k)), 64)
    assert (off[z[:, 3] != 0, :4] == -inf).all()
    assert np.isfinite(of_draws).all()
    assert_close(stddev, np.linalg.norm(roots, axis=-1))


@pytest.mark.parametrize("seed", range(5))
def test_units_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    root, z = rng.standard_normal((6, 3)) * 10.0 ** rng.integers(-12, 12, (6, 1)), rng.standard_normal((9, 3))
    p, x = singular(np.zeros(6), root @ root.T), z @ root.T
    assert p.rank == 3
    assert_close(p.log_prob(x), log_prob_of(root, z), 4000)
    assert (p.log_prob(x + 1e-4 * np.diag(p.stddev)[:, None]) == -inf).all()


def test_a_variance_of_zero_allows_only_rounding():
    p = singular([0.0, 1e-30, 0], np.diag([4.0, 0, 0]))
    x = [[2, np.nextafter(1e-30, 1), 0], [2, 1.001e-30, 0], [2, 1e-30, 1e-300], [inf, 1e-30, 0], [2, nan, 1]]
    assert_close(p.log_prob(x), [scipy.stats.norm.logpdf(2, scale=2), -inf, -inf, -inf, nan])


def test_the_points_of_a_sample_covariance_lie_on_it(dtype, rng):
    x = (100 + rng.standard_normal((8, 30))).astype(dtype)
    p = singular(x.mean(0), np.cov(x.T).astype(dtype))
    assert p.rank == 7
    assert np.isfinite(p.log_prob(x)).all()
    assert_close(p.log_prob(x.tolist()).astype(dtype), p.log_prob(x))


def test_a_kernel_matrix_needs_no_jitter(dtype):
    t = np.linspace(0, 5, 200)
    matrix = np.exp(-((t - t[:, None]) ** 2) / 2).astype(dtype)
    p = singular(0 * matrix[0], matrix)
    root = p.sample(200, noise=np.eye(200, dtype=dtype))
    assert 8 < p.rank < 25
    assert abs(root.T.astype(float) @ root - matrix).max() < 200 * np.finfo(dtype).eps
    assert np.isfinite(p.log_prob(p.sample(50, rng=0))).all()


def test_derivatives_lie_along_the_support(device):
    def at(loc, covariance, x):
        return nk.linearize(singular(loc, covariance).log_prob, x, wrt=("value", "loc"))

    x, v = np.array([[1.0, 2], [1, 0]]), np.array([[3.0, 1], [nan, nan]])
    linear, inverse = device.linearized(at, np.zeros(2), LINE, x), np.linalg.pinv(LINE)
    by_x, by_loc = linear.vjp(np.array([1, nan]))
    assert_close(by_x, [-inverse @ x[0], [0, 0]])
    assert_close(by_loc, inverse @ x[0])
    assert_close(linear.jvp((v, np.zeros(2))), [-v[0] @ inverse @ x[0], 0])
    assert_close(linear.hvp(1.0, (v, np.zeros(2)))[0], [-inverse @ v[0], [0, 0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.precision_matrix,
        lambda p: p.scale_tril,
        lambda p: nk.kl_divergence(p, nk.DiagonalNormal([0, 0], [1, 1])),
        lambda p: nk.kl_divergence(nk.DiagonalNormal([0, 0], [1, 1]), p),
        lambda p: nk.linearize(p.log_prob, [1.0, 2], wrt="covariance_matrix").vjp(),
        lambda p: nk.linearize(p.entropy, wrt="covariance_matrix").vjp(),
        lambda p: nk.linearize(p.rsample, wrt="covariance_matrix").vjp(),
    ],
)
def test_what_needs_the_full_rank(call):
    assert np.isfinite(call(singular([0, 0], LINE + np.eye(2)))).all()
    with pytest.raises(NotImplementedError, match="rank of covariance_matrix is short"):
        call(singular([0, 0], LINE))


@pytest.mark.parametrize(
    ("matrix", "fault"),
    [
        ([[1, 1.001], [1.001, 1]], "positive semidefinite"),
        ([[0, 1e-4], [1e-4, 1]], "positive semidefinite"),
        ([[-1e-9, 0], [0, 1]], "positive semidefinite"),
        ([[1, 1], [0, 1]], "symmetric"),
        ([[1, 0], [0, nan]], "finite"),
    ],
)
def test_the_first_bad_matrix_is_named(matrix, fault):
    with pytest.raises(ValueError, match=rf"covariance_matrix at batch index \(2,\) is not {fault}"):
        singular([0, 0], [LINE, np.eye(2), matrix, -LINE])


@pytest.mark.parametrize("module", [nk, nka, nkd])
def test_every_module(module):
    made = singular([0.0, 0], [LINE, np.eye(2)], module).expand((3, 2))
    for p in made, pickle.loads(pickle.dumps(made)):
        np.testing.assert_array_equal(np.asarray(p.rank), np.tile([1, 2], (3, 1)), strict=True)
        assert_close(np.asarray(p.covariance_matrix)[0, 0], LINE)
    assert np.asarray(module.DiagonalNormal(np.ones((2, 3)), np.ones(3)).rank).tolist() == [3, 3]
    assert np.asarray(module.LowRankMultivariateNormal([0, 0], [[1], [1]], [1, 1]).rank) == 2
    with pytest.raises(ValueError, match="allow_singular needs a covariance_matrix, not a scale_tril"):
        module.MultivariateNormal([0.0], scale_tril=[[1.0]], allow_singular=True)


def test_autograd_by_the_mean():
    slope = autograd.grad(lambda loc: singular(loc, LINE, nka).log_prob(np.array([1.0, 2])))
    assert_close(slope(np.zeros(2)), [0.2, 0.4])


def posterior_covariance(noise, dtype, rng):
    """A Gaussian process's, at points of which some were seen."""
    seen = np.sort(rng.uniform(0, 3, 8))
    t = np.concatenate([seen, seen[:3], np.linspace(0, 5, 25)])
    kernel = np.exp(-((t[:, None] - t) ** 2) / 2)
    half = np.linalg.solve(np.linalg.cholesky(kernel[:8, :8] + noise * np.eye(8)), kernel[:8, 8:])
    return kernel[8:, 8:].astype(dtype) - (half.T @ half).astype(dtype)


@pytest.mark.parametrize("noise", [1e-2, 1e-6, 1e-12])
def test_a_covariance_made_by_subtraction(device, dtype, noise, rng):
    def results(loc, covariance, draws):
        p = singular(loc, covariance)
        root = p.sample(draws.shape[:1], noise=draws)
        return root, p.log_prob(root), p.stddev

    covariance = np.stack([posterior_covariance(noise, dtype, rng) for _ in range(20)])
    values = np.linalg.eigvalsh(covariance.astype(float))
    tolerance = {"float32": 1e3, "float64": 1e6}[dtype.name] * np.finfo(dtype).eps * values[:, -1]
    covariance, tolerance = (each[values[:, 0] > -tolerance] for each in (covariance, tolerance))
    assert len(covariance) > 10
    draws = np.eye(28, dtype=dtype)[:, None].repeat(len(covariance), 1)
    root, densities, stddev = device.call(results, np.zeros(28, dtype), covariance, draws)
    errors = abs(np.einsum("kni,knj->nij", *2 * [root.astype(float)]) - covariance).max((1, 2))
    assert (errors < 2 * tolerance).all()
    assert np.isfinite(densities).all()
    assert (stddev >= 0).all()


@pytest.mark.parametrize("module", [nk, nka, nkd])
def test_negative_eigenvalues_within_scipys_tolerance_count_as_zero(module):
    p = singular(np.zeros(3), np.diag([1, 1e-14, -1e-11]), module)
    assert np.asarray(p.rank) == 2
    assert_close(np.asarray(p.stddev), [1, 1e-7, 0])
    assert_close(np.asarray(p.log_prob([[0, 0, 1e-6], [0, 0, 1e-3]])), [-np.log(2 * np.pi * 1e-7), -inf])


def test_the_asymmetry_that_a_subtraction_leaves():
    p = singular(np.zeros(3), [[1, 0, 0], [0, 1e-9, 2e-12], [0, 0, 1e-9]])
    assert_close(p.scale_tril[2, 1] * p.scale_tril[1, 1], 1e-12)
