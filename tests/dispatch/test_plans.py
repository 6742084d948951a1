"""What the caches of plans keep."""

import numpy as np
import pytest

import numkern as nk
from numkern._commands.cases import CASES
from numkern._cpu import planning

from ..kit.memory import kept_and_peak_bytes
from ..kit.plans import forget_plans


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.timed])
def test_no_plan_grows_with_the_data(name):
    case = CASES[name]

    def value_and_gradient(numbers):
        shape = case.timed_shape(numbers)
        arrays, g = case.inputs(shape, 1, np.float32)
        calls = case.calls(arrays, g, case.settings(shape, 1, np.asarray))
        for wanted in calls.keys() & {"value", "vjp"}:
            calls[wanted]()

    def kept(numbers):
        value_and_gradient(numbers)  # which compiles
        forget_plans()
        return kept_and_peak_bytes(lambda: value_and_gradient(numbers))[0]

    assert kept(2**20) < 1.5 * kept(2**17) + 50_000


def test_forgotten_plans_are_made_again(monkeypatch):
    planned, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda work: planned.append(work) or plan(work))
    for _ in range(2):
        for _ in range(4):  # the later calls take the shortcut
            nk.logsumexp(np.zeros((300, 300)), 1)
        assert len(planned) == 1
        planned.clear()
        forget_plans()
