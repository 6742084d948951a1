"""`SparseRows` as a user builds it. Those that gradients give are tested with the embeddings."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numkern as nk


@pytest.mark.parametrize(
    ("shape", "error"), [(3, TypeError), ((3.0, 1), TypeError), ((3,), ValueError), ((-3, 1), ValueError)]
)
def test_a_bad_shape_is_named(shape, error):
    with pytest.raises(error, match="shape must be"):
        nk.SparseRows([0], [[1.0]], shape).toarray()


def test_sums_and_multiples(device):
    def combined(rows, values, other_rows, other_values):
        first, second = (
            nk.SparseRows(rows, values, (10**12, 2)),
            nk.SparseRows(other_rows, other_values, (10**12, 2)),
        )
        result = np.float64(0.5) * (first + second * 2)
        return result.rows, result.values

    given = (
        np.array([7, 2]),
        np.float32([[1, 2], [3, 4]]),
        np.array([7, 10**11]),
        np.float32([[5, 6], [7, 8]]),
    )
    rows, values = device.call(combined, *given)
    assert_array_equal(rows, np.array([2, 7, 10**11]), strict=True)
    assert_array_equal(values, np.float32([[1.5, 2], [5.5, 7], [7, 8]]), strict=True)


def test_sums_of_lists_of_nothing_and_of_mixed_dtypes():
    one, none = nk.SparseRows([1, 1], [[1], [2]], (3, 1)), nk.SparseRows([], np.empty((0, 1), "f4"), (3, 1))
    assert_array_equal(sum([one, none, one]).toarray(), np.array([[0.0], [6], [0]]), strict=True)
    assert_array_equal((none + none).values, none.values, strict=True)


def test_a_multiple_shares_no_memory_and_takes_any_number():
    given = nk.SparseRows(np.array([0]), np.float32([[2.0**-100]]), (1, 1))
    scaled = given * 2.0**150
    assert scaled.values == np.float32(2.0**50)
    assert not np.shares_memory(scaled.rows, given.rows)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g + nk.SparseRows([0], [[1.0]], (3, 1)), ValueError, r"shapes \(2, 1\) and \(3, 1\)"),
        (lambda g: g + nk.SparseRows([2], [[1.0]], (2, 1)), IndexError, r"rows\[0\] is 2"),
        (lambda g: np.ones((2, 1)) + g, TypeError, "toarray"),
        (lambda g: g + 1, TypeError, "only to SparseRows"),
        (lambda g: g * np.ones(2), TypeError, "only by a real number"),
        (lambda g: g * g, TypeError, "only by a real number"),
    ],
)
def test_bad_arithmetic(call, error, message):
    with pytest.raises(error, match=message):
        call(nk.SparseRows([0], [[1.0]], (2, 1)))


def test_pickles_name_the_public_class_and_the_first_releases_open():
    stored = pickle.dumps(nk.SparseRows([1], [[2.0]], (2, 1)), 0)
    assert b"numkern._" not in stored
    for each in stored, stored.replace(b"cnumkern\n", b"cnumkern._ops.sparse_rows\n"):
        assert_array_equal(pickle.loads(each).toarray(), [[0], [2]])
