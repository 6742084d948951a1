import numpy as np
import pytest

from numkern._cpu.runtime.checked_access import CHECKED


@pytest.fixture(autouse=True, scope="module")
def _checked_and_quiet():
    assert CHECKED, "these tests need NUMBA_BOUNDSCHECK=1, which tests/test_checked.py sets"
    with np.errstate(all="ignore"):
        yield
