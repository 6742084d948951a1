"""Ctrl-C stops a long call, and leaves everything as it was."""

import functools
import gc
import operator
import signal
import threading
import time
import tracemalloc
from _thread import interrupt_main

import numpy as np
import pytest
import threadpoolctl
from scipy import special

import numkern as nk
from numkern._dispatch.devices import CPU
from numkern._dispatch.plans.matrices import run
from numkern._formulas.matrices import Variable, each, matrix_kernel
from numkern._runtime.numpy_warnings import without_warnings


@pytest.fixture(autouse=True)
def handle_ctrl_c():
    """A process that was started in the background ignores it. So does a callback of the collector."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    yield
    gc.enable()
    signal.signal(signal.SIGINT, before)


def clocks():
    """On a busy machine the processor time is the fairer, and with many cores the time on the wall."""
    return np.array([time.perf_counter(), time.process_time()])


def seconds_to_stop(call):
    """From Ctrl-C on. `interrupt_main` is how Jupyter delivers it on Windows."""
    pressed = []
    timer = threading.Timer(0.3, lambda: (pressed.append(clocks()), interrupt_main()))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
    return min(clocks() - pressed[0])


def repeated(*shape):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.linspace(0, 1, shape[-1], dtype="f4"), shape)


def one_sequence(size):
    rng = np.random.default_rng(0)
    arrays = 300 * rng.standard_normal((size // 50, 700)), 300 * rng.standard_normal((700, 700))
    return functools.partial(nk.chain_logsumexp, *arrays)


def one_series(size):
    """Random gaps keep the filter from settling."""
    rng, identity = np.random.default_rng(0), np.eye(200)
    y = np.where(rng.random((size // 20, 2)) < 0.3, np.nan, 1)
    transition, observation = rng.standard_normal((200, 200)) / 20, rng.standard_normal((2, 200))
    model = transition, identity, observation, np.eye(2), np.zeros(200), identity
    return functools.partial(nk.kalman_log_prob, y, *model)


def all_pairs(size):
    x = np.random.default_rng(0).standard_normal((size // 2, 3), "f4")
    return functools.partial(nk.logsumexp, nk.SquaredDistances(x, x, scale=-1), 1)


@matrix_kernel("(n)->()")
def cubic(x):
    total = Variable(x.zero)
    for i in each(x.length):
        for j in each(x.length):
            for k in each(x.length):
                total.value += x[i] * x[j] * x[k]
    return total.value


# Each takes a size. At 10**6 it would run for many seconds.
CALLS = {
    "many slices": lambda size: functools.partial(nk.logsumexp, repeated(size, 100_000), 1),
    "one slice": lambda size: functools.partial(nk.logsumexp, repeated(size, 100_000)),
    "one sequence": one_sequence,
    "one series": one_series,
    "all pairs": all_pairs,
    "bags": lambda size: functools.partial(
        nk.embedding_bag, np.zeros((4, size), int), np.ones((1, 50_000), "f4"), mode="max"
    ),
    "a new kernel": lambda size: functools.partial(run, CPU, cubic, np.ones(size // 100)),
}


@pytest.mark.parametrize("threads", [1, None], ids=["alone", "with workers"])
@pytest.mark.parametrize("name", CALLS)
def test_a_long_call_stops_within_a_second(name, threads):
    short, long = CALLS[name](200), CALLS[name](10**6)
    with threadpoolctl.threadpool_limits(threads):
        before = short()
        seconds_to_stop(long)  # this one may wait for the compiler
        assert seconds_to_stop(long) < 1
        np.testing.assert_array_equal(short(), before)


def test_a_handler_that_does_not_raise_runs_meanwhile_and_may_call_numkern():
    x, inner, finished = repeated(4000, 100_000), [], threading.Event()
    signal.signal(signal.SIGINT, lambda *_: inner.append(nk.logsumexp(x[:2], 1)))
    want = nk.logsumexp(x[:2], 1)

    def keep_pressing():
        while not finished.wait(0.02):
            interrupt_main()

    (presser := threading.Thread(target=keep_pressing)).start()
    try:
        while len(inner) < 5:
            np.testing.assert_allclose(nk.logsumexp(x, 1), special.logsumexp(x[0].astype(float)), 1e-6)
    finally:
        finished.set()
        presser.join()
    np.testing.assert_array_equal(inner, [want] * len(inner))


def test_another_threads_call_goes_on():
    x, results = repeated(10_000, 100_000), []
    other = threading.Thread(target=lambda: results.append(nk.logsumexp(x, 1)))
    other.start()
    seconds_to_stop(CALLS["many slices"](10**6))
    other.join()
    np.testing.assert_allclose(results[0], special.logsumexp(x[0].astype(float)), 1e-6)


def test_a_stopped_call_keeps_no_array():
    call = CALLS["many slices"](10**6)
    seconds_to_stop(call)
    tracemalloc.start()
    try:
        seconds_to_stop(call)
        assert tracemalloc.get_traced_memory()[0] < 10**6  # its result has four times that
    finally:
        tracemalloc.stop()


class Pressing:
    """Its `+` is C code during which Ctrl-C is pressed, like a long one of NumPy's."""

    __add__ = staticmethod(interrupt_main)


def in_a_statement():
    with CPU.computing():
        return Pressing() + signal.SIGINT


@pytest.mark.parametrize(
    "call", [in_a_statement, functools.partial(without_warnings(operator.add), Pressing(), signal.SIGINT)]
)
def test_numpys_warnings_come_back(call):
    with np.errstate(all="raise"):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            call()
            time.sleep(1)
        assert set(np.geterr().values()) == {"raise"}
