"""The embeddings inside `@njit` code."""

from math import inf, nan

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal

import numkern as nk

from ..kit.accuracy import assert_close
from ..kit.compiled import CompiledLinearization, assert_derivatives_like_python, compiled_value


def test_lookup_and_its_gradient(rng):
    for shape, rows, columns in (
        ((7, 5, 2), 4, 21),
        ((1, 3000, 1), 5000, 3),
        ((0, 1, 1), 2, 2),
        ((1, 1, 1), 1, 0),
    ):
        indices, weight = rng.integers(rows, size=shape, dtype="u2"), rng.standard_normal((rows, columns))
        g, want = rng.standard_normal((*shape, columns)), np.zeros_like(weight)
        np.add.at(want, indices, g)
        want[-1] = 0
        for table in weight, np.asfortranarray(weight):
            linear = CompiledLinearization(
                nk.embedding, {"indices": indices, "weight": table, "padding_idx": -1}
            )
            assert_array_equal(linear.value, np.where(indices[..., None] == rows - 1, 0, weight[indices]))
            assert_close(linear.vjp(g), want)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"zero_padding": False}, {"scale_grad_by_freq": True}])
def test_options_of_a_lookup(options, rng):
    for indices in rng.integers(6, size=(9, 4)).T, 3:
        varying = {"indices": indices, "weight": rng.standard_normal((6, 40), "f4"), "padding_idx": 1}
        assert_derivatives_like_python(nk.embedding, varying, ("weight",), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "wrt", "scaled"),
    [
        ("mean", ("weight", "per_sample_weights"), True),
        ("sum", ("per_sample_weights",), False),
        ("sum", ("weight",), False),
        ("max", ("weight",), False),
    ],
)
def test_derivatives_of_bags(mode, wrt, scaled, rng):
    weight, lengths = rng.standard_normal((7, 21)), np.array([3, 0, 200, 1, 0])
    for shape, offsets in (
        ((6, 5), None),
        (204, np.cumsum(lengths) - lengths),
        (204, nk.Groups.from_lengths(lengths)),
    ):
        varying = {
            "indices": rng.integers(7, size=shape),
            "weight": weight,
            "offsets": offsets,
            "padding_idx": 2,
        }
        if mode != "max":
            varying["per_sample_weights"] = rng.standard_normal(shape)
        assert_derivatives_like_python(nk.embedding_bag, varying, wrt, mode=mode, scale_grad_by_freq=scaled)


def test_bags_under_fastmath_and_bad_input_leaves_out_alone():
    @numba.njit(fastmath=True)
    def pool(indices, weight, offsets, padding, out):
        return nk.embedding_bag(indices, weight, offsets, padding_idx=padding, out=out)

    weight, out = np.array([[1e308, inf], [nan, nan], [1e308, 0]]), np.ones((2, 2))
    indices, offsets = np.array([0, 1, 2]), np.array([0, 3])
    with pytest.raises(IndexError, match=r"indices\[1\] is -1, which is outside a table of 3 rows"):
        pool(np.array([0, -1, 2]), weight, offsets, 1, out)
    with pytest.raises(IndexError, match="padding_idx is 3"):
        pool(indices, weight, offsets, 3, out)
    for bad in [1, 2], [0, 4], [0, -1]:
        with pytest.raises(ValueError, match="offsets must start at 0, never fall"):
            pool(indices, weight, np.array(bad), 1, out)
    assert (out == 1).all()
    assert_array_equal(pool(indices, weight, offsets, 1, out), [[1e308, inf], [0, 0]])


def test_what_is_unsupported_is_named():
    given = {"indices": np.zeros(2, int), "weight": np.zeros((1, 1))}
    with pytest.raises(TypingError, match="embedding in @njit code: sparse is not supported"):
        compiled_value(nk.embedding, given, sparse=True)
    with pytest.raises(TypingError, match="indices must hold integers"):
        compiled_value(nk.embedding, given | {"indices": np.zeros(2)})
