"""What a release pickled opens whole."""

import copy
import pickle

import dask.array as da
import numpy as np
import pytest

import numkern as nk
import numkern.dask as nkd

from .kit import gaussians as reference
from .kit.accuracy import assert_close
from .stored import (
    EXPANDED,
    FIRST,
    FOLDER,
    GAUSSIANS,
    LABELS,
    LATER_GAUSSIANS,
    LENGTHS,
    LINE,
    MODULES,
    SINGULAR,
    TO_A_PLANE,
    class_for,
)

each_module = pytest.mark.parametrize("module", MODULES)


def opened(paths):
    return pytest.fixture(scope="module", params=paths, ids=lambda path: path.stem)(
        lambda request: pickle.loads(request.param.read_bytes())
    )


RELEASES = sorted(FOLDER.glob("*.pickle"))
stored, stored_later = opened(RELEASES), opened([path for path in RELEASES if path.stem != FIRST])


@each_module
@pytest.mark.parametrize("name", GAUSSIANS)
def test_gaussians(stored, module, name):
    assert_built_from(GAUSSIANS[name], module, *stored[module, name][:2])


@each_module
@pytest.mark.parametrize("name", LATER_GAUSSIANS)
def test_diagonal_gaussians(stored_later, module, name):
    assert_built_from(LATER_GAUSSIANS[name], module, *stored_later[module, name][:2])


def assert_built_from(given, module, plain, expanded):
    x = np.ones(given["loc"].shape[-1], given["loc"].dtype)
    for gaussian, batch in (plain, (2,)), (expanded, EXPANDED):
        assert (type(gaussian), gaussian.batch_shape) == (class_for(module, given), batch)
        for parameter, array in given.items():
            kept = np.asarray(getattr(gaussian, parameter))
            np.testing.assert_array_equal(kept, np.broadcast_to(array, kept.shape), strict=True)
        assert_close(np.asarray(gaussian.log_prob(x)), np.broadcast_to(reference.log_prob(given, x), batch))


@each_module
@pytest.mark.parametrize("name", SINGULAR)
def test_singular_gaussians_that_are_now_refused(stored, module, name):
    given, (plain, expanded, entropy) = SINGULAR[name], stored[module, name]
    for gaussian in plain, pickle.loads(pickle.dumps(plain)), copy.deepcopy(plain):
        assert_close(np.asarray(gaussian.entropy()), entropy)
        np.testing.assert_array_equal(gaussian.loc, given["loc"])
    assert_close(np.asarray(expanded.entropy()), np.broadcast_to(entropy, EXPANDED))
    with pytest.raises(ValueError, match="allow_singular"):
        class_for(module, given)(**given)


@each_module
def test_a_call_that_looks_like_a_pickle_is_refused_at_its_first_use(module):
    given = SINGULAR["singular covariance"]
    gaussian = class_for(module, given)(*given.values(), None, None)
    for use in (
        gaussian.entropy,
        lambda: gaussian.batch_shape,
        lambda: gaussian.loc,
        lambda: copy.copy(gaussian),
    ):
        with pytest.raises(ValueError, match="allow_singular"):
            use()
    with pytest.raises(ValueError, match="not positive definite"):
        class_for(module, given)(given["loc"], -np.eye(2), None, None)


def test_lazy_parameters_are_judged_as_when_they_were_stored(stored):
    loc, matrix = SINGULAR["singular covariance"].values()
    lazy = nkd.MultivariateNormal(loc, da.from_array(matrix))
    with pytest.raises(ValueError, match="allow_singular"):
        pickle.loads(pickle.dumps(lazy)).entropy().compute()
    lazy.__setstate__({"batch_shape": (2,)})  # the release's state. Dask's own pickles do not outlive it.
    plain, _, entropy = stored["numkern", "singular covariance"]
    assert_close(lazy.entropy().compute(), entropy)
    other = nk.MultivariateNormal(loc, np.eye(2))
    assert_close(nkd.kl_divergence(plain, other).compute(), nk.kl_divergence(plain, other))


def test_sparse_rows(stored):
    assert type(stored["sparse rows"]) is nk.SparseRows
    np.testing.assert_array_equal(stored["sparse rows"].toarray(), [[2, 0.5], [0, 0], [0.5, 1], [0, 0]])


def test_groups(stored_later):
    for name, labels, count in ("labels", LABELS, 4), ("runs", np.repeat(np.arange(3), LENGTHS), 3):
        groups, x = stored_later[name], np.arange(1.0, 6)
        assert (type(groups), groups.count, groups.size) == (nk.Groups, count, 5)
        assert_close(np.exp(nk.logsumexp(np.log(x), groups=groups)), np.bincount(labels, x, count))


@each_module
def test_a_singular_covariance(stored_later, module):
    plain, expanded, _ = stored_later[module, "line"]
    assert (type(plain), expanded.batch_shape) == (class_for(module, {}), EXPANDED)
    np.testing.assert_array_equal(plain.covariance_matrix, [LINE, LINE])
    points = np.asarray(plain.loc) + np.array([[1, 2], [1, 0]])
    assert_close(np.asarray(plain.log_prob(points)), [-0.5 - np.log(10 * np.pi) / 2, -np.inf])


def test_singular_results_keep_their_narrow_directions(stored_later):
    plane, expanded, _ = stored_later["numkern", "plane"]
    assert (type(plane), expanded.batch_shape) == (nk.MultivariateNormal, EXPANDED)
    for gaussian in plane, pickle.loads(pickle.dumps(plane)):
        assert gaussian.rank.tolist() == [2, 2]
        assert_close(gaussian.mean, GAUSSIANS["tril"]["loc"] @ TO_A_PLANE.T)
        np.testing.assert_allclose(gaussian.entropy(), np.log(2 * np.pi * np.e * 3**0.5 * 1e-9), 1e-7)
        assert gaussian.transform([[1.0, 1, -1]]).rank.tolist() == [0, 0]


@pytest.mark.parametrize("module", MODULES[:2])
def test_an_exact_measurement(stored_later, module):
    measured = stored_later[module, "measured"][0]
    assert type(measured) is class_for(module, {})
    assert_close(measured.log_prob([[0, -2], [1e-3, 3]]), [-np.log(2 * np.pi) / 2, -np.inf])
