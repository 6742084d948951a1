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
from .stored import EXPANDED, FOLDER, GAUSSIANS, MODULES, SINGULAR, class_for

each_module = pytest.mark.parametrize("module", MODULES)


@pytest.fixture(scope="module", params=sorted(FOLDER.glob("*.pickle")), ids=lambda path: path.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


@each_module
@pytest.mark.parametrize("name", GAUSSIANS)
def test_gaussians(stored, module, name):
    given, (plain, expanded, _) = GAUSSIANS[name], stored[module, name]
    x = np.ones(2, given["loc"].dtype)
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
