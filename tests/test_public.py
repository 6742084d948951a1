"""The package offers the documented names, and no others."""

import importlib
import inspect
import operator
import types

import pytest

import numkern as nk

OPS = {
    "logsumexp",
    "softmax",
    "log_softmax",
    "logcumsumexp",
    "logmeanexp",
    "logdiffexp",
    "log1mexp",
    "entropy_logits",
    "cross_entropy",
    "kl_div",
    "kl_div_logits",
    "log_matmul",
    "chain_filter",
    "softmax_matmul",
    "chain_logsumexp",
    "kalman_log_prob",
    "kalman_filter",
    "kalman_smooth",
    "chain_sample",
    "chain_viterbi",
    "embedding",
    "embedding_bag",
}
GAUSSIANS = {"MultivariateNormal", "LowRankMultivariateNormal", "DiagonalNormal", "kl_divergence"}
NAMES = (
    OPS
    | GAUSSIANS
    | {"linearize", "Linearization", "SparseRows", "Groups", "DotProducts", "SquaredDistances"}
)


def test_all_lists_exactly_the_public_names():
    assert nk.__all__ == sorted(NAMES)


def test_nothing_else_looks_public():
    found = {name for name in vars(nk) if not name.startswith("_")}
    modules = {name for name in found if isinstance(getattr(nk, name), types.ModuleType)}
    assert found - modules == NAMES
    assert modules <= {"autograd", "dask", "jax", "pytensor"}  # each appears once it is imported


_SLICES = "bias=None, groups=None, where=None, out=None"
_FIT = "x, weights=None, *, ridge=0.0"
# As of a46a887, whose signatures extend those of the release before it.
RELEASED = {
    "logsumexp": f"a, axis=None, b=None, keepdims=False, return_sign=False, *, {_SLICES}",
    "logmeanexp": f"a, axis=None, *, keepdims=False, {_SLICES}",
    "softmax": f"x, axis=None, *, {_SLICES}",
    "log_softmax": f"x, axis=None, *, {_SLICES}",
    "logcumsumexp": f"x, axis=None, *, reverse=False, exclusive=False, {_SLICES}",
    "logdiffexp": "a, b, *, out=None",
    "log1mexp": "x, *, out=None",
    "log_matmul": "a, b, *, out=None",
    "chain_logsumexp": "emission, transition, initial=None, *, groups=None, out=None",
    "entropy_logits": "x, axis=-1, *, keepdims=False, where=None, out=None",
    "cross_entropy": "input, target, axis=-1, *, weight=None, ignore_index=None, label_smoothing=0.0, "
    "reduction='mean', out=None",
    "kl_div": "input, target, *, reduction='mean', log_target=False, axis=None, out=None",
    "kl_div_logits": "input, target, axis=-1, *, temperature=1.0, keepdims=False, out=None",
    "embedding": "indices, weight, padding_idx=None, *, zero_padding=True, scale_grad_by_freq=False, "
    "sparse=False, out=None",
    "embedding_bag": "indices, weight, offsets=None, *, mode='mean', per_sample_weights=None, "
    "padding_idx=None, scale_grad_by_freq=False, sparse=False, out=None",
    "Groups": "labels, count=None",
    "Groups.from_lengths": "lengths",
    "Groups.from_indptr": "indptr",
    "MultivariateNormal": "loc, covariance_matrix=None, precision_matrix=None, scale_tril=None, *, "
    "allow_singular=False",
    "MultivariateNormal.fit": _FIT,
    "LowRankMultivariateNormal": "loc, cov_factor, cov_diag",
    "DiagonalNormal": "loc, cov_diag",
    "DiagonalNormal.fit": _FIT,
    "kl_divergence": "p, q",
    **{
        f"{gaussian}.{method}": parameters
        for gaussian in ("MultivariateNormal", "LowRankMultivariateNormal", "DiagonalNormal")
        for method, parameters in {
            "log_prob": "self, value",
            "entropy": "self",
            "expand": "self, batch_shape",
            "rsample": "self, sample_shape=(), *, rng=None, noise=None",
            "sample": "self, sample_shape=(), *, rng=None, noise=None",
            "marginal": "self, indices",
            "condition": "self, indices, value",
            "transform": "self, matrix, error=None",
            "observe": "self, matrix, error, value",
        }.items()
    },
}
RELEASED_AT_THE_TOP = {
    "linearize": "f, /, *args, wrt=None, **options",
    "Linearization.vjp": "self, g=None, *, stacked=False, out=None",
    "Linearization.jvp": "self, v, *, stacked=False, out=None",
    "Linearization.hvp": "self, g, v, *, stacked=False, out=None",
    "SparseRows": "rows, values, shape",
    "SparseRows.toarray": "self",
}


@pytest.mark.parametrize("module", ["numkern", "numkern.autograd", "numkern.dask"])
def test_released_signatures_gain_only_optional_keywords(module):
    for name, text in (RELEASED | (RELEASED_AT_THE_TOP if module == "numkern" else {})).items():
        released = inspect.signature(eval(f"lambda {text}: None")).parameters
        now = inspect.signature(
            operator.attrgetter(name)(importlib.import_module(module))
        ).parameters.values()
        kept = [each for each in now if each.name in released]
        assert [(p.name, p.kind, p.default) for p in kept] == [
            (p.name, p.kind, p.default) for p in released.values()
        ]
        assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in now if p not in kept), name
