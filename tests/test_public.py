"""The package offers the documented names, and no others."""

import types

import numkern as nk

OPS = {
    "logsumexp",
    "softmax",
    "log_softmax",
    "logcumsumexp",
    "kl_div",
    "kl_div_logits",
    "embedding",
    "embedding_bag",
}
GAUSSIANS = {"MultivariateNormal", "LowRankMultivariateNormal", "kl_divergence"}
NAMES = OPS | GAUSSIANS | {"linearize", "Linearization", "SparseRows"}


def test_all_lists_exactly_the_public_names():
    assert nk.__all__ == sorted(NAMES)


def test_nothing_else_looks_public():
    found = {name for name in vars(nk) if not name.startswith("_")}
    modules = {name for name in found if isinstance(getattr(nk, name), types.ModuleType)}
    assert found - modules == NAMES
    assert modules <= {"autograd", "dask"}  # each appears once it is imported
