"""The Gaussians of numkern.dask, with chunked points and chunked parameters."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk
import numkern.dask as nkd

from ..kit import gaussians
from ..kit.gaussians import FORMS, random_parameters
from ..kit.laziness import computed, nothing_computed, scattered


@pytest.fixture(autouse=True)
def _lazy():
    with nothing_computed():
        yield


def build(rng, given):
    """With some of the parameters chunked."""
    kind = gaussians.class_for(given, nkd)
    return kind(**{name: scattered(rng, array, in_memory=0.4) for name, array in given.items()})


def assert_agrees(result, want):
    assert_allclose(computed(result), want, rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "loc_batch", "points"),
    [
        ((), (), ()),
        ((), (), (9,)),
        ((), (), (0,)),
        ((4,), (4,), (9, 1)),
        ((), (9,), (9,)),
        ((3, 1), (5,), (2, 1, 5)),
        ((4,), (), ()),
    ],
    ids=str,
)
def test_log_prob(form, batch, loc_batch, points, rng):
    given, x = random_parameters(rng, form, 4, batch, loc_batch), rng.standard_normal((*points, 4))
    for _ in range(2):
        assert_agrees(build(rng, given).log_prob(scattered(rng, x)), gaussians.log_prob(given, x))


def test_points_of_unknown_number(rng):
    given, x = random_parameters(rng, "scale_tril", 3, (2,)), rng.standard_normal((20, 3))
    lazy = da.from_array(x, (6, 2))
    got = build(rng, given).log_prob(lazy[lazy[:, 0] > 0][:, None])
    assert_agrees(got, gaussians.log_prob(given, x[x[:, 0] > 0, None]))


@pytest.mark.parametrize("form", ["precision_matrix", "low_rank", "diagonal"])
@pytest.mark.parametrize("batch", [(5, 1), (2, 5, 3)], ids=["own batch", "expanded"])
def test_everything_else_is_lazy_too(form, batch, rng):
    given = random_parameters(rng, form, 4, (), (5, 1))
    lazy, plain = build(rng, given).expand(batch), gaussians.build(**given).expand(batch)
    assert (lazy.batch_shape, lazy.event_shape) == (batch, (4,))
    assert {name for name in dir(lazy) if name[0] != "_"} == {name for name in dir(plain) if name[0] != "_"}
    for name in ("mean", "mode", "variance", "stddev", *gaussians.MATRIX_PROPERTIES, *given):
        assert_agrees(getattr(lazy, name), getattr(plain, name))
    assert_agrees(lazy.entropy(), plain.entropy())
    x, noise = rng.standard_normal(4), rng.standard_normal((6, *batch, 7 if form == "low_rank" else 4))
    assert_agrees(lazy.log_prob(x), plain.log_prob(x))
    assert_agrees(lazy.rsample((6,), noise=scattered(rng, noise)), plain.rsample((6,), noise=noise))


@pytest.mark.parametrize("form", ["covariance_matrix", "low_rank"])
def test_draws(form, rng):
    given, count = random_parameters(rng, form, 3, dtype="f4"), 20_000
    normal = build(rng, given)
    with dask.config.set({"array.chunk-size": "50KiB"}):
        lazy, again, other = (normal.sample(count, rng=seed) for seed in (1, 1, 2))
    draws = computed(lazy)
    assert lazy.npartitions > 1
    assert draws.dtype == "f4"
    assert len(np.unique(draws, axis=0)) == count
    assert_array_equal(computed(again), draws)
    assert not np.any(computed(other) == draws)
    white = np.linalg.solve(np.linalg.cholesky(gaussians.covariance(given)), (draws - given["loc"]).T)
    assert_allclose(white @ white.T / count, np.eye(3), atol=6 / np.sqrt(count))
    assert computed(normal.sample(0)).shape == (0, 3)


@pytest.mark.parametrize("first", ["scale_tril", "low_rank"])
@pytest.mark.parametrize("second", ["covariance_matrix", "low_rank"])
def test_kl_divergence(first, second, rng):
    p, q = random_parameters(rng, first, 4, (5, 1)), random_parameters(rng, second, 4, (), (6,))
    want = gaussians.kl(p, q)
    assert_agrees(nkd.kl_divergence(build(rng, p), build(rng, q)), want)
    plain = gaussians.build(**q).expand((2, 1, 6))
    assert_agrees(nkd.kl_divergence(build(rng, p), plain), np.stack([want, want]))


def test_dtypes_promote():
    normal = nkd.MultivariateNormal(np.zeros(2, "f2"), da.eye(2, dtype="f2"))
    for points, want in [("f2", "f2"), ("f4", "f4"), ("i8", "f8")]:
        assert computed(normal.log_prob(da.zeros((3, 2), dtype=points, chunks=2))).dtype == want


def test_chunks_of_points_share_one_distribution():
    built = []
    result = nkd.MultivariateNormal(np.zeros(2), np.eye(2)).log_prob(da.zeros((50, 2), chunks=5))
    with Callback(posttask=lambda key, block, *_: built.append(isinstance(block, nk.MultivariateNormal))):
        result.compute(scheduler="sync", optimize_graph=False)
    assert sum(built) == 1


def test_it_is_immutable_and_pickles(rng):
    given, x = random_parameters(rng, "covariance_matrix", 3), rng.standard_normal(3)
    want, loc, matrix = gaussians.log_prob(given, x), da.from_array(given["loc"]), given["covariance_matrix"]
    normal = nkd.MultivariateNormal(loc, matrix).expand((2,))
    loc[0], matrix[0, 0] = 9, 9
    with pytest.raises(AttributeError, match="immutable"):
        normal.loc = 0
    for each in (normal, pickle.loads(pickle.dumps(normal))):
        assert_agrees(each.log_prob(x), [want, want])


@pytest.mark.parametrize(
    "call",
    [
        lambda ops, put: ops.MultivariateNormal(put(np.zeros(2))),
        lambda ops, put: ops.MultivariateNormal(put(np.zeros(2)), put(np.eye(2)), np.eye(2)),
        lambda ops, put: ops.MultivariateNormal(put(np.zeros(2)), put(np.eye(3))),
        lambda ops, put: ops.MultivariateNormal(0.0, put(np.eye(3))),
        lambda ops, put: ops.MultivariateNormal(put(np.zeros(2, complex)), np.eye(2)),
        lambda ops, put: ops.MultivariateNormal(np.zeros(2), -np.eye(2)),
        lambda ops, put: ops.LowRankMultivariateNormal(put(np.zeros((3, 2))), np.ones((4, 2, 1)), [1, 1]),
        lambda ops, put: ops.MultivariateNormal(np.zeros(2), np.eye(2)).log_prob(put(np.zeros(3))),
        lambda ops, put: ops.MultivariateNormal(np.zeros((4, 2)), np.eye(2)).log_prob(put(np.zeros((3, 2)))),
        lambda ops, put: ops.MultivariateNormal(put(np.zeros((4, 2))), np.eye(2)).expand((3,)),
        lambda ops, put: ops.MultivariateNormal(put(np.zeros(2)), np.eye(2)).rsample(rng=0, noise=[0, 0]),
        lambda ops, put: ops.MultivariateNormal(put(np.zeros(2)), np.eye(2)).rsample(-1),
        lambda ops, put: ops.kl_divergence(ops.MultivariateNormal(put(np.zeros(2)), np.eye(2)), None),
        lambda ops, put: ops.kl_divergence(
            *(ops.MultivariateNormal(put(np.zeros(d)), np.eye(d)) for d in (2, 3))
        ),
        lambda ops, put: ops.kl_divergence(
            *(ops.MultivariateNormal(put(np.zeros((n, 1))), [[1]]) for n in (2, 3))
        ),
    ],
)
def test_errors_come_at_once_and_as_from_the_plain_class(call):
    with pytest.raises((TypeError, ValueError)) as plain:
        call(nk, np.asarray)
    with pytest.raises(plain.type) as ours:
        call(nkd, lambda x: da.from_array(x, 1))
    assert str(ours.value) == str(plain.value)


def test_noise_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"noise must have the shape \(5, 2\), not \(5, 3\)"):
        nkd.MultivariateNormal(np.zeros(2), np.eye(2)).rsample(5, noise=da.zeros((5, 3)))


def test_a_bad_chunked_matrix_raises_when_computed():
    result = nkd.MultivariateNormal(np.zeros(2), -da.eye(2)).entropy()
    with pytest.raises(ValueError, match="covariance_matrix is not positive definite"):
        computed(result)
