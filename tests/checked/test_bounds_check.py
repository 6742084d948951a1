"""The bounds checks themselves, on routines that overstep on request."""

import numpy as np
import pytest

import numkern as nk
from numkern._cpu.engine.tiles import jobs
from numkern._cpu.runtime import memory, parallel
from numkern._cpu.runtime.bounds_check import OutOfBoundsError
from numkern._cpu.runtime.compiler import traced_task
from numkern._cpu.runtime.native import Table, Words, allocate, array_data, copy_bytes, release
from numkern._dispatch.plans import launch
from numkern._lanes.statements import when
from numkern._lanes.target import lanes
from numkern._lanes.values import FLOAT64, zeros

LANES = lanes(FLOAT64)
FORWARD, BACKWARD, BYTES, THROUGH_WORK_SPACE, AFTER_RELEASE, FROM_TABLE, INTO_TABLE = range(7)


def move_forward(target, source, count):
    memory.store_first(target, count, memory.load_first(source, count, zeros(count.builder, FLOAT64)))


def move_backward(target, source, count):
    memory.store_last(target, count, memory.load_last(source, count, zeros(count.builder, FLOAT64)))


def move(job, arrays, start, stop):
    way, count, room = (Words(job)[k] for k in range(3))
    source, target = array_data(arrays, 0), array_data(arrays, 1)
    with when(way.equals(FORWARD)):
        move_forward(target, source, count)
    with when(way.equals(BACKWARD)):
        move_backward(target, source, count)
    with when(way.equals(BYTES)):
        copy_bytes(target, source, 8 * count)
    with when(way.equals(FROM_TABLE)):
        move_forward(target, job, count)
    with when(way.equals(INTO_TABLE)):
        move_forward(job, source, count)
    with when(way.equals(THROUGH_WORK_SPACE) | way.equals(AFTER_RELEASE)):
        space = allocate(8 * room)
        move_forward(space, source, count)
        release(space)
        with when(way.equals(AFTER_RELEASE)):
            move_forward(target, space, count)


def run(way, count, source, target, room=0):
    parallel.launcher(traced_task(move), Table([[way, count, room]]), 1, 1)((source, target))


@pytest.mark.parametrize("way", [FORWARD, BACKWARD, BYTES])
@pytest.mark.parametrize("count", range(1, LANES + 1))
def test_one_number_too_many_is_refused(way, count):
    order = slice(None, None, -1 if way == BACKWARD else 1)
    source, target = np.arange(1.0, count + 1)[order], np.zeros(count)[order]
    with pytest.raises(OutOfBoundsError, match="write"):
        run(way, count, source, target[:-1])
    assert target[-1] == 0
    with pytest.raises(OutOfBoundsError, match="read"):
        run(way, count, source[:-1], target)
    run(way, count, source, target)
    np.testing.assert_array_equal(target, source)


def test_a_read_only_array_is_not_written():
    target = np.zeros(LANES)
    target.flags.writeable = False
    with pytest.raises(OutOfBoundsError, match="read-only array 1"):
        run(FORWARD, LANES, np.ones(LANES), target)
    assert not target.any()


def test_work_space_counts_up_to_its_end_and_until_its_release():
    source, target = np.ones(LANES), np.zeros(LANES)
    run(THROUGH_WORK_SPACE, LANES, source, target, room=LANES)
    with pytest.raises(OutOfBoundsError, match="write"):
        run(THROUGH_WORK_SPACE, LANES, source, target, room=LANES - 1)
    with pytest.raises(OutOfBoundsError, match="read"):
        run(AFTER_RELEASE, LANES, source, target, room=LANES)


def test_the_jobs_table_may_be_read_and_no_more():
    source, target = np.ones(LANES), np.zeros(LANES, np.int64)
    run(FROM_TABLE, 3, source, target, room=9)
    assert target[:4].tolist() == [FROM_TABLE, 3, 9, 0]
    with pytest.raises(OutOfBoundsError, match="read"):
        run(FROM_TABLE, 4, source, target)
    with pytest.raises(OutOfBoundsError, match="write"):
        run(INTO_TABLE, 1, source, target)


def test_a_real_kernel_that_is_given_a_short_array(monkeypatch):
    plan = jobs.plan

    def plan_for_a_short_input(work):
        whole = plan(work)
        return lambda arrays: whole((arrays[0][:-1], *arrays[1:]))

    monkeypatch.setattr(jobs, "plan", plan_for_a_short_input)
    monkeypatch.setattr(launch, "plan_by_pattern", lambda *_: None)
    with pytest.raises(
        OutOfBoundsError, match=r"read \d+ bytes at offset \d+ of its array 0, which spans 8016"
    ):
        nk.logsumexp(np.zeros(1003))
