"""`SparseRows` as a user builds it. Those that gradients give are tested with the embeddings."""

import pytest

import numkern as nk


@pytest.mark.parametrize(
    ("shape", "error"), [(3, TypeError), ((3.0, 1), TypeError), ((3,), ValueError), ((-3, 1), ValueError)]
)
def test_a_bad_shape_is_named(shape, error):
    with pytest.raises(error, match="shape must be"):
        nk.SparseRows([0], [[1.0]], shape).toarray()
