"""Every op and derivative on other libraries' arrays: the same numbers, given back in kind."""

import collections
import pickle
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import array_api_strict
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_array_equal

import numkern as nk

from ..kit import gaussians
from ..kit.accuracy import assert_close
from ..kit.derivatives import all_derivatives


class Library(NamedTuple):
    put: Callable
    get: Callable  # also checks the result's kind and device


def strict(name):
    device = array_api_strict.Device(name)

    def get(result):
        assert result.__array_namespace__() is array_api_strict
        assert result.device == device
        return np.from_dlpack(result.to_device(array_api_strict.Device("CPU_DEVICE")))

    return Library(lambda x: array_api_strict.asarray(x, device=device), get)


def checked(kind):
    def get(result):
        assert isinstance(result, kind)
        return np.asarray(result)

    return get


def pandas():
    def put(x):
        """With labels that fall, so that reading by label would show."""
        if x.ndim not in (1, 2):
            return x
        return (pd.Series if x.ndim == 1 else pd.DataFrame)(x, index=np.arange(len(x))[::-1], copy=False)

    return Library(put, checked(np.ndarray | np.generic))


def jax():
    jax = pytest.importorskip("jax")
    return Library(lambda x: jax.device_put(x, jax.devices("cpu")[0]), checked(jax.Array))


def torch():
    torch = pytest.importorskip("torch")
    return Library(torch.from_numpy, checked(torch.Tensor))


LIBRARIES = {
    "strict": lambda: strict("CPU_DEVICE"),
    "strict-device1": lambda: strict("device1"),
    "strict-device2": lambda: strict("device2"),
    "pandas": pandas,
    "jax": jax,
    "torch": torch,
}


@pytest.fixture(params=list(LIBRARIES))
def library(request):
    return LIBRARIES[request.param]()


def moved(library, arguments):
    return {name: library.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


def assert_same(library, results, wanted):
    for result, want in zip(results, wanted, strict=True):
        got = library.get(result)
        assert got.dtype == want.dtype
        assert_close(got, want, 1)


# In 32 bits, which is all that JAX has by default.
X, T = np.random.default_rng(1).standard_normal((2, 6, 5), "f4")
INDICES, OFFSETS = np.array([4, 0, 2, 2, 5], "i4"), np.array([0, 2, 2], "i4")

# The op, its arguments that have derivatives, and the others.
CALLS = {
    "logsumexp": (nk.logsumexp, {"a": X}, {}),
    "weighted logsumexp": (nk.logsumexp, {"a": X, "b": np.exp(T[0])}, {"axis": 1}),
    "logmeanexp": (nk.logmeanexp, {"a": X, "bias": T[0]}, {"axis": 1, "groups": INDICES}),
    "entropy_logits": (nk.entropy_logits, {"x": X}, {}),
    "logdiffexp": (nk.logdiffexp, {"a": X, "b": X - np.exp(T)}, {}),
    "log1mexp": (nk.log1mexp, {"x": -np.exp(X)}, {}),
    "softmax": (nk.softmax, {"x": X}, {"axis": 1, "where": T > -1}),
    "log_softmax": (nk.log_softmax, {"x": X}, {"axis": 1}),
    "logcumsumexp": (nk.logcumsumexp, {"x": X}, {"axis": 1, "exclusive": True}),
    "cross_entropy": (nk.cross_entropy, {"input": X}, {"target": INDICES, "axis": 0, "ignore_index": 2}),
    "log_matmul": (nk.log_matmul, {"a": X, "b": T[:5]}, {}),
    "chain_logsumexp": (nk.chain_logsumexp, {"emission": X, "transition": T[:5]}, {}),
    "softmax_matmul": (nk.softmax_matmul, {"x": X, "values": T[:5]}, {}),
    "kl_div": (nk.kl_div, {"input": X, "target": np.exp(T)}, {}),
    "kl_div_logits": (nk.kl_div_logits, {"input": X, "target": T}, {}),
    "embedding": (nk.embedding, {"weight": X}, {"indices": INDICES, "padding_idx": 0}),
    "embedding_bag": (
        nk.embedding_bag,
        {"weight": X, "per_sample_weights": T[0]},
        {"indices": INDICES, "offsets": OFFSETS},
    ),
}


# These lack some of the derivatives, or all.
CHAIN = {"emission": X, "transition": T[:5]}
MODEL = {"y": X[:, :2], "initial_mean": T[0, :2]} | {
    name: np.eye(2, dtype="f4")
    for name in ("transition", "transition_cov", "observation", "observation_cov", "initial_cov")
}
OTHER_CALLS = {nk.chain_viterbi: CHAIN, nk.chain_filter: CHAIN, nk.chain_sample: CHAIN | {"rng": 0}}
OTHER_CALLS |= dict.fromkeys([nk.kalman_log_prob, nk.kalman_filter, nk.kalman_smooth], MODEL)


@pytest.mark.parametrize("op", OTHER_CALLS, ids=lambda op: op.__name__)
def test_values_of_the_other_ops(library, op):
    found, wanted = op(**moved(library, OTHER_CALLS[op])), op(**OTHER_CALLS[op])
    for result, want in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, wanted)), strict=True):
        np.testing.assert_allclose(library.get(result), want, 1e-5, 1e-6)


def test_every_array_op_is_covered():
    functions = {getattr(nk, name) for name in nk.__all__ if name.islower() and name != "kl_divergence"}
    assert functions - {op for op, _, _ in CALLS.values()} - {*OTHER_CALLS} == {nk.linearize}


@pytest.mark.parametrize("call", CALLS)
def test_values_and_derivatives(library, call, rng):
    op, point, others = CALLS[call]
    plain = nk.linearize(op, **point, **others, wrt=tuple(point))
    g, *v = (np.asarray(rng.standard_normal(x.shape), "f4") for x in (plain.value, *point.values()))
    arguments = moved(library, point | others)
    linear = nk.linearize(op, **arguments, wrt=tuple(point))
    assert_same(
        library,
        (op(**arguments), linear.value, *all_derivatives(linear, library.put(g), tuple(map(library.put, v)))),
        (plain.value, plain.value, *all_derivatives(plain, g, tuple(v))),
    )


def gaussian_results(given, other, x, noise, g, v):
    p, q = gaussians.build(**given), gaussians.build(**other)
    names, density = tuple(given), nk.linearize(p.log_prob, x, wrt=("value", "loc"))
    return (
        *(getattr(p, name) for name in ("mean", "variance", "stddev", *gaussians.MATRIX_PROPERTIES, *names)),
        p.log_prob(x),
        p.expand((2, 6)).entropy(),
        p.rsample(rng=0),
        p.rsample(noise=noise),
        nk.kl_divergence(p, q),
        pickle.loads(pickle.dumps(p)).log_prob(x),
        *all_derivatives(density, g, (v, v)),
        *nk.linearize(p.log_prob, x, wrt=names).vjp(g),
        *nk.linearize(p.entropy, wrt=names).vjp(g),
        *nk.linearize(p.rsample, noise=noise, wrt=names).vjp(v),
        *nk.linearize(nk.kl_divergence, p, q, wrt=tuple(gaussians.pair(given, other))).vjp(g),
    )


@pytest.mark.parametrize(("form", "other"), [("covariance_matrix", "low_rank"), ("low_rank", "scale_tril")])
def test_gaussians(library, form, other, rng):
    sides = [gaussians.random_parameters(rng, each, 5, (), (6,), "f4") for each in (form, other)]
    arrays = X, rng.standard_normal((6, 8 if form == "low_rank" else 5), "f4"), T[:, 0].copy(), T
    results = gaussian_results(*(moved(library, side) for side in sides), *map(library.put, arrays))
    assert_same(library, results, gaussian_results(*sides, *arrays))


def test_gaussians_in_numpy_take_any_points(library):
    want = scipy.stats.multivariate_normal(np.zeros(5)).logpdf(X)
    assert_close(
        nk.MultivariateNormal(np.zeros(5, "f4"), np.eye(5, dtype="f4")).log_prob(library.put(X)), want
    )


def test_a_sign(library):
    results = nk.logsumexp(library.put(X), 1, library.put(T), return_sign=True)
    assert_same(library, results, nk.logsumexp(X, 1, T, return_sign=True))


def test_a_sparse_gradient(library):
    sparse = nk.linearize(nk.embedding, library.put(INDICES), library.put(X), sparse=True).vjp()
    counts = np.bincount(INDICES)[:, None] * np.ones_like(X)
    assert_array_equal(library.get(sparse.rows), np.unique(INDICES))
    assert_array_equal(library.get(sparse.values), counts[np.unique(INDICES)])
    assert_array_equal(library.get(sparse.toarray()), counts)


def test_strided_and_empty_arrays(library):
    assert_close(library.get(nk.softmax(library.put(X).T, 0)), scipy.special.softmax(X.T, 0))
    assert_array_equal(library.get(nk.logsumexp(library.put(X[:, :0].copy()), 1)), [-np.inf] * 6)


def test_nothing_is_copied_on_the_way_in(library):
    x = np.zeros((500, 500), "f4")
    array = library.put(x)
    nk.logsumexp(array, 1)
    tracemalloc.start()
    nk.logsumexp(array, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("name", ["strict-device1", "torch"])
def test_linearize_reads_the_arrays_own_memory(name):
    """tracemalloc would not see a copy that the library itself makes."""
    library = LIBRARIES[name]()
    x = library.put(np.zeros(3, "f4"))
    linear = nk.linearize(nk.logsumexp, x)
    x[0] = 1000.0
    assert library.get(linear.value) == 1000


class TestMaskedArrays:
    masked = np.ma.array([0.0, 100], mask=[0, 1])

    @pytest.mark.parametrize(
        "holder",
        [masked, [masked], ([[0.0, 1]], [masked]), [0.0, np.ma.masked], collections.deque([masked])],
        ids=["alone", "list", "nested", "constant", "deque"],
    )
    def test_they_are_refused_wherever_they_are(self, holder):
        with pytest.raises(TypeError, match=r"a is a masked array.*where="):
            nk.logsumexp(holder)

    def test_where_is_advised_only_if_the_op_has_it(self):
        with pytest.raises(TypeError, match=r"weight is a masked array.*filled"):
            nk.embedding([0], [self.masked])

    def test_looking_for_them_ends_in_a_list_that_holds_itself(self):
        endless = []
        endless.append(endless)
        with pytest.raises(ValueError, match="a is not a regular array"):
            nk.logsumexp(endless)


class TestPandas:
    def test_nullable_booleans_are_a_mask_and_no_indices(self):
        flags = pd.DataFrame([[True, False], [False, True]], dtype="boolean")
        assert_array_equal(nk.logsumexp([[1.0, 2], [3, 4]], 1, where=flags), [1, 4])
        with pytest.raises(TypeError, match=r"indices.*bool"):
            nk.embedding(flags, np.eye(2))

    def test_columns_of_several_dtypes(self):
        frame = pd.DataFrame({"count": [1, 2], "score": [0.5, 3.0], "flag": [True, False]})
        assert_close(nk.logsumexp(frame, 1), scipy.special.logsumexp([[1, 0.5, 1], [2, 3, 0]], 1))

    def test_nullable_dtypes(self):
        assert_array_equal(nk.softmax(pd.Series([2, 2], dtype="Float64")), [0.5, 0.5])
        assert_array_equal(nk.embedding(pd.Series([1, 0], dtype="Int64"), np.eye(2)), [[0, 1], [1, 0]])

    def test_text_is_refused(self):
        with pytest.raises(TypeError, match="a must hold numbers"):
            nk.logsumexp(pd.DataFrame({"score": [0.5], "name": ["x"]}))

    def test_groups(self):
        series = pd.Series([0.0, 1, 2, 3], list("abab"))
        want = np.log(np.exp(series).groupby(level=0).sum())
        pd.testing.assert_series_equal(series.groupby(level=0).agg(nk.logsumexp), want, rtol=1e-14)


@pytest.mark.parametrize("call", CALLS)
def test_no_torch_argument_may_require_grad(call):
    library, (op, point, others) = torch(), CALLS[call]
    for name in point:
        arguments = moved(library, point | others)
        arguments[name].requires_grad_()
        with pytest.raises(TypeError, match=f"{name} is a tensor that requires grad"):
            op(**arguments)


def test_a_torch_cotangent_may_not_require_grad():
    library = torch()
    with pytest.raises(TypeError, match="g is a tensor that requires grad"):
        nk.linearize(nk.softmax, library.put(X)).vjp(library.put(T).requires_grad_())


@pytest.mark.parametrize("transform", ["jit", "grad"])
def test_jax_may_not_trace_an_op(transform):
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match="a is being traced by JAX"):
        getattr(jax, transform)(nk.logsumexp)(jax.numpy.zeros(3))
