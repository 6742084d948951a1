"""`groups` inside `@njit` code."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import numkern as nk

from ..kit.accuracy import assert_close
from ..kit.compiled import assert_derivatives_like_python, compiled_value

LABELS = np.array([3, 0, 3, 3, 1, 0] * 7)
FIXED = nk.Groups(LABELS, 6)


def test_labels_and_groups_in_any_order(rng):
    x = rng.standard_normal((3, len(LABELS)))
    for labels in LABELS, np.sort(LABELS):
        want = np.stack([np.logaddexp.reduce(x[:, labels == k], 1) for k in range(4)], 1)
        for groups in labels, nk.Groups(labels):
            assert_close(compiled_value(nk.logsumexp, {"a": x, "axis": 1, "groups": groups}), want)
            assert_close(compiled_value(nk.logsumexp, {"a": x.T, "axis": 0, "groups": groups}), want.T)
    assert_close(numba.njit(lambda x: nk.logsumexp(x, -1, groups=FIXED))(x), nk.logsumexp(x, 1, groups=FIXED))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "name", "options"),
    [
        (nk.logcumsumexp, "x", {"reverse": True, "exclusive": True}),
        (nk.softmax, "x", {}),
        (nk.logmeanexp, "a", {}),
    ],
)
def test_derivatives(op, name, options, rng):
    for labels in LABELS, np.sort(LABELS), LABELS[:0]:
        x, bias = rng.standard_normal((2, len(labels)))
        for shift in bias, np.ones(1):
            varying = {name: x, "bias": shift, "axis": 0, "groups": labels}
            assert_derivatives_like_python(
                op, varying, (name, "bias") if shift is bias else (name,), **options
            )


def test_bad_groups():
    x = np.zeros((1, 2))
    with pytest.raises(IndexError, match=r"groups\[1\] is -1"):
        compiled_value(nk.logsumexp, {"a": x, "axis": 1, "groups": np.array([0, -1])})
    with pytest.raises(ValueError, match="groups is for 42 entries, but there are 2"):
        compiled_value(nk.logsumexp, {"a": x, "axis": 1, "groups": LABELS})
    with pytest.raises(MemoryError):
        compiled_value(nk.logsumexp, {"a": x, "axis": 1, "groups": np.array([0, 2**63 - 1])})
    with pytest.raises(TypingError, match="groups splits one axis"):
        compiled_value(nk.logsumexp, {"a": x, "groups": LABELS})
    with pytest.raises(TypingError, match="groups must be a Groups or a 1-D array of integers"):
        compiled_value(nk.logsumexp, {"a": x, "axis": 1, "groups": x[0]})
