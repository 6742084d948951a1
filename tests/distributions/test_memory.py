"""No call holds a vector for each pair of a point and a Gaussian, or a matrix for each pair of Gaussians."""

import itertools
import tracemalloc

import numpy as np
import pytest

import numkern as nk
from numkern._distributions.factors import factor, slabs
from numkern._distributions.fitting import moments

from ..kit.accuracy import assert_close
from ..kit.gaussians import FORMS, build, pair, random_parameters

KINDS = "covariance_matrix", "low_rank", "diagonal"


@pytest.fixture
def cut_finely(monkeypatch):
    """A function after which slabs are no larger than the inputs."""

    def cut():
        monkeypatch.setattr(moments, "_PARTIAL_NUMBERS", (1, 1))
        for module in slabs, factor:
            monkeypatch.setattr(module, "LEAST_NUMBERS", 1)

    return cut


def peak_bytes(call):
    """For a call whose kernels have been compiled."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def everything(x, g, **given):
    p, by_points = build(**given), ("value", "loc")
    second, v = nk.linearize(p.log_prob, x, wrt=by_points), (x, given["loc"])
    first = nk.linearize(p.log_prob, x, wrt=("value", *given))
    return first.value, *first.vjp(g), second.jvp(v), *second.hvp(g, v)


def divergence(**both):
    linear = nk.linearize(nk.kl_divergence, build("p.", **both), build("q.", **both), wrt=tuple(both))
    return linear.value, *linear.vjp()


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize("form", FORMS)
def test_slabs_change_no_result(device, form, cut_finely, rng):
    given, x, g = random_parameters(rng, form, 3, (9,)), rng.standard_normal((41, 1, 3)), rng.random((41, 9))
    far = np.where(np.arange(41)[:, None, None] == 7, np.inf, x)
    wanted = [everything(each, g, **given) for each in (x, far)]
    cut_finely()
    for each, results in zip((x, far), wanted, strict=True):
        for got, want in zip(device.call(everything, each, g, **given), results, strict=True):
            assert_close(got, want, 100)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
def test_pairwise_kl(first, second, cut_finely, rng):
    both = pair(random_parameters(rng, first, 16, (150, 1)), random_parameters(rng, second, 16, (150,)))
    wanted = divergence(**both)
    cut_finely()
    for got, want in zip(divergence(**both), wanted, strict=True):
        assert_close(got, want, 100)
    assert peak_bytes(lambda: divergence(**both)) < 8 * sum(each.nbytes for each in wanted)


@pytest.mark.parametrize(
    ("form", "linear_algebra"),
    [*((form, "kernels") for form in KINDS), (KINDS[0], "library")],
    indirect=["linear_algebra"],
)
def test_mixture(form, linear_algebra, cut_finely, rng):
    given, x = random_parameters(rng, form, 40, (40,)), rng.standard_normal((1500, 1, 40))
    g = rng.random((1500, 40))
    cut_finely()
    results = everything(x, g, **given)
    assert peak_bytes(lambda: everything(x, g, **given)) < 5 * sum(each.nbytes for each in results)


@pytest.mark.parametrize("form", ["scale_tril", "diagonal"])
def test_many_points_get_the_bits_that_a_few_do(form, rng):
    """There the CPU may put twice as many in a vector."""
    gaussian, x = build(**random_parameters(rng, form, 9, (5,))), rng.standard_normal((9001, 1, 9))
    few = np.concatenate([gaussian.log_prob(some) for some in np.array_split(x, 60)])
    np.testing.assert_array_equal(gaussian.log_prob(x), few)
