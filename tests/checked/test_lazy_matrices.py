"""The tiles of a lazy matrix, and their gradients, stay within their arrays at any size and layout."""

import pytest

import numkern as nk

from ..kit.devices import Cpu
from ..kit.lazy import KINDS, assert_like_reference, random_matrix

SIZES = [1, 2, 5, 7, 8, 9, 17, 130]


@pytest.mark.parametrize("lazy", KINDS)
def test_the_edges_of_tiles(lazy, rng):
    for shape in [*rng.choice(SIZES, (12, 3)).tolist(), (3, 4200, 2), (2, 3, 4200)]:
        matrix = random_matrix(rng, lazy, *shape, per_column=False)
        del matrix.parts["bias"]
        matrix.parts["y"] = matrix.parts["y"].copy(rng.choice(["C", "F"]))[:: rng.choice([1, -1])]
        assert_like_reference(Cpu(), nk.logsumexp, {"a": matrix, "axis": -1}, ("a.x", "a.y"), 1e-11)
