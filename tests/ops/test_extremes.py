"""NumPy's limit of 64 dimensions, and more entries than 32 bits can count."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numkern as nk

from ..kit.derivatives import all_derivatives

SMALL = 2, 3, 4
DEEP = 2, *(1,) * 30, 3, *(1,) * 31, 4
DEEP_AXES = {0: 0, 1: 31, 2: 63, -1: -1, (0, 2): (0, 63), None: None}


def assert_same_numbers(op, shallow, deep, options, deep_options):
    """The op and its derivatives, in and out of `out=`, on two shapes of the same numbers."""
    results = []
    for point, settings in (shallow, options), (deep, deep_options):
        linear = nk.linearize(op, **point, **settings, wrt=tuple(point))
        value = op(**point, **settings, out=np.empty(np.shape(linear.value)))
        results.append([value, linear.value, *all_derivatives(linear, value, tuple(point.values()))])
    assert results[1][-1].shape == list(deep.values())[-1].shape
    for want, got in zip(*results, strict=True):
        assert_allclose(np.ravel(got), np.ravel(want), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("name", "arrays", "options"),
    [
        ("logsumexp", ["a"], {"axis": None}),
        ("logsumexp", ["a", "b"], {"axis": (0, 2), "keepdims": True}),
        ("softmax", ["x"], {"axis": 2}),
        ("log_softmax", ["x"], {"axis": 2}),
        ("logcumsumexp", ["x"], {"axis": 1}),
        ("kl_div", ["input", "target"], {"axis": -1}),
        ("kl_div_logits", ["input", "target"], {"axis": -1}),
    ],
)
def test_64_dimensions(name, arrays, options, rng):
    shallow = {array: rng.uniform(0.5, 2, SMALL) for array in arrays}
    deep = {array: x.reshape(DEEP) for array, x in shallow.items()}
    assert_same_numbers(
        getattr(nk, name), shallow, deep, options, options | {"axis": DEEP_AXES[options["axis"]]}
    )


def test_64_dimensions_with_a_mask_a_broadcast_or_complex_numbers(rng):
    x = rng.standard_normal(SMALL)
    deep, kept = x.reshape(DEEP), x[0, 0] < x[0, 0].max()
    assert_allclose(nk.softmax(deep, where=kept).ravel(), nk.softmax(x, where=kept).ravel(), 1e-13)
    assert_allclose(
        nk.logsumexp(deep, 0, b=np.arange(1.0, 5)).ravel(), nk.logsumexp(x, 0, b=np.arange(1.0, 5)).ravel()
    )
    assert_allclose(nk.log_softmax(deep * 1j, 31).ravel(), nk.log_softmax(x * 1j, 1).ravel())


def test_a_lookup_of_64_dimensions(rng):
    point, indices = {"weight": rng.standard_normal((5, 3))}, rng.integers(5, size=SMALL)
    deep = indices.reshape(DEEP[:1] + DEEP[2:])
    assert nk.embedding(deep, **point).ndim == 64
    assert_same_numbers(nk.embedding, point, point, {"indices": indices}, {"indices": deep})


@pytest.mark.parametrize("op", [nk.embedding, nk.embedding_bag])
def test_indices_of_64_dimensions_are_too_many(op):
    with pytest.raises(ValueError, match="indices"):
        op(np.zeros(DEEP, int), np.ones((2, 2)))


MANY = 2**31 + 1000


@pytest.fixture
def last_alone():
    """4 GiB of float16, whose last entry has nearly all the weight."""
    x = np.zeros(MANY, np.float16)
    x[-1] = 30
    return x


@pytest.mark.slow
def test_reductions_over_more_than_2_31_entries(last_alone):
    zeros, total = np.broadcast_to(np.float32(0), MANY), math.log(MANY - 1 + math.exp(30))
    assert nk.logsumexp(zeros) == pytest.approx(math.log(MANY), 1e-6)
    assert nk.logsumexp(last_alone, b=np.float32(2)) == pytest.approx(total + math.log(2), 1e-6)
    assert nk.kl_div(last_alone, np.float32(1), reduction="sum") == -30
    assert nk.kl_div_logits(last_alone, zeros) == pytest.approx(total - math.log(MANY) - 30 / MANY, 1e-6)
    assert nk.linearize(nk.logsumexp, zeros).jvp(last_alone) == pytest.approx(30 / MANY, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("softmax", [0, 0, 1]),
        ("log_softmax", [-30, -30, -2.01e-4]),
        ("logcumsumexp", [0, math.log(MANY), 30]),
    ],
)
def test_results_of_more_than_2_31_entries(name, ends, last_alone):
    getattr(nk, name)(last_alone, out=last_alone)
    assert_allclose(last_alone[[0, -2, -1]], ends, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((-1, 8), 1), ((8, -1), 0)])
def test_slices_past_2_31_entries(shape, axis, last_alone):
    got = nk.logsumexp(last_alone.reshape(shape), axis)
    assert got[-1] == 30
    assert np.all(got[:-1] == np.float16(math.log(8)))


@pytest.mark.slow
def test_a_table_of_more_than_2_31_rows(last_alone):
    table, indices = last_alone[:, None], np.array([[MANY - 1, 0], [MANY - 1, MANY - 1]])
    assert_array_equal(nk.embedding(indices, table)[..., 0], [[30, 0], [30, 30]])
    assert_array_equal(nk.embedding_bag(indices, table), [[15], [30]])
    gradient = nk.linearize(nk.embedding, indices, table, sparse=True).vjp()
    assert (gradient.rows.tolist(), gradient.values.tolist()) == ([0, MANY - 1], [[1], [3]])
    assert gradient.toarray()[[0, 1, -1], 0].tolist() == [1, 0, 3]


@pytest.mark.slow
def test_a_lookup_of_more_than_2_31_entries():
    table, indices = np.arange(2, dtype=np.float16).repeat(1024).reshape(2, -1), np.zeros(2**21 + 1, np.int8)
    indices[-1] = 1
    assert_array_equal(nk.embedding(indices, table)[-2:], table)
