"""The contract's measure of error."""

import ml_dtypes
import numpy as np


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_accurate(got, want, sensitivity=0, multiple=8):
    """Within 8 eps of `want`, beyond what moving each input by four ulps could do.

    `sensitivity` is `sum(|x * d(want)/dx|)` over the inputs. Subnormal results may be 0.
    """
    got = np.asarray(got)
    assert got.shape == np.shape(want)
    info, wide = ml_dtypes.finfo(got.dtype), got.astype(np.float64).astype(np.longdouble)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(wide[~finite], np.asarray(want)[~finite])
    with np.errstate(invalid="ignore"):
        allowed = float(info.eps) * (multiple * np.abs(want) + 4 * np.abs(sensitivity)) + float(info.tiny)
        share = np.where(finite, np.abs(wide - want) / allowed, 0)
    assert np.all(share <= 1), f"the error is {float(share.max()):.3g} times the allowance"


def assert_close(got, want, multiple=16):
    """Within a few eps of the largest finite entry, for comparing two ways to one result."""
    got, want = np.asarray(got), np.asarray(want, np.float64)
    assert got.shape == want.shape
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=multiple * eps(got.dtype) * scale)
