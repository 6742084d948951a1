"""Every op and derivative gives what it gave in float64 on the machine that ran `answers.py`."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from numkern._commands.cases import CASES
from numkern._commands.run import TOLERANCE

from .answers import answers


@pytest.fixture(scope="module")
def saved():
    return pickle.loads(Path(os.environ["NUMKERN_ANSWERS"]).read_bytes())


def label(name):
    """`make test-arm` leaves out those that are marked as further."""
    first = next(case for case in CASES.values() if case.op is CASES[name].op)
    return name if first.name == name else f"{name}, further"


@pytest.mark.parametrize("name", CASES, ids=label)
def test_the_same_answers(name, dtype, saved):
    inputs, wanted = saved[name]
    found = answers(CASES[name], inputs, dtype)
    assert found.keys() == wanted.keys()
    for result, arrays in wanted.items():
        for got, want in zip(found[result], arrays, strict=True):
            allowed = TOLERANCE * np.finfo(dtype).eps * max(np.abs(want).max(), 1)
            np.testing.assert_allclose(got, want, rtol=0, atol=allowed, equal_nan=False, err_msg=result)
