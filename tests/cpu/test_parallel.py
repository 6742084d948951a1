"""Threads: the same bits for any number of them, and safety around forks and other Python threads."""

import multiprocessing
import os
import signal
import sys

import pytest

from ..kit.processes import run_script

DIGEST = """
    import hashlib, numpy as np, numkern as nk

    def digest():
        rng, bits = np.random.default_rng(0), hashlib.sha256()
        for shape, axis in [((300, 700), 1), ((1_000_003,), 0), ((3, 200_000), 1), ((3000, 300), 0)]:
            x = rng.standard_normal(shape).astype("f4")
            for op in (nk.logsumexp, nk.softmax):
                linear = nk.linearize(op, x, axis)
                bits.update(linear.value.tobytes() + linear.jvp(x).tobytes())
        return bits.hexdigest()
"""


def test_the_bits_do_not_depend_on_the_number_of_threads():
    serial = run_script(DIGEST + "\n    print(digest())", NUMBA_NUM_THREADS=1)
    script = """
    import numba
    for threads in (1, 2, 3, 7):
        numba.set_num_threads(threads)
        print(digest())
    """
    assert run_script(DIGEST + script, NUMBA_NUM_THREADS=7).split() == [serial] * 4


linux = pytest.mark.skipif(sys.platform != "linux", reason="threads are counted through /proc")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")

WORKERS = """
    import os, numba, numpy as np, threadpoolctl, numkern as nk
    import scipy.linalg  # Numba would load it in the first call, and its BLAS starts threads

    def workers_started(size=10**6):
        before = len(os.listdir("/proc/self/task"))
        assert np.isclose(nk.logsumexp(np.zeros(size)), np.log(size))
        return len(os.listdir("/proc/self/task")) - before
"""


@linux
def test_threads_start_only_for_large_input_and_as_far_as_allowed():
    script = """
    environment = dict(os.environ)
    print(workers_started(100))
    with threadpoolctl.threadpool_limits(1):
        print(workers_started())
    with threadpoolctl.threadpool_limits(2):
        print(workers_started())
    assert not numba.np.ufunc.parallel._is_initialized
    numba.set_num_threads(3)
    print(workers_started())
    numba.set_num_threads(5)
    print(workers_started(), environment == os.environ)
    """
    assert run_script(WORKERS + script, NUMBA_NUM_THREADS=5).split() == ["0", "0", "1", "1", "2", "True"]


@linux
@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        ({"NUMBA_NUM_THREADS": 1}, 0),
        ({"OMP_NUM_THREADS": "1,4"}, 0),
        ({"OMP_NUM_THREADS": 1, "NUMBA_NUM_THREADS": 3}, 2),
    ],
)
def test_the_environment_limits_the_threads(settings, workers, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert run_script(WORKERS + "    print(workers_started())", **settings) == str(workers)


@linux
def test_idle_workers_sleep():
    script = """
    import time
    assert workers_started() == 1
    time.sleep(1)
    start = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - start)
    """
    assert float(run_script(WORKERS + script, NUMBA_NUM_THREADS=2)) < 0.25


def test_eight_python_threads_and_then_a_fork():
    script = """
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(8) as pool:
        digests = set(pool.map(lambda _: digest(), range(16)))
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            digests.add(pool.apply_async(digest).get(120))
    print(len(digests | {digest()}))
    """
    assert run_script(DIGEST + script, NUMBA_NUM_THREADS=3) == "1"


@pytest.mark.parametrize(
    "method", sorted({"spawn", "forkserver"} & set(multiprocessing.get_all_start_methods()))
)
def test_workers_that_start_afresh(method):
    script = f"""
        import multiprocessing, numpy as np, numkern as nk
        x = np.random.default_rng(0).standard_normal(10**6).astype("f4")
        want = nk.logsumexp(x)
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            print(pool.map_async(nk.logsumexp, [x, x], 1).get(120) == [want, want])
    """
    assert run_script(script, NUMBA_NUM_THREADS=2) == "True"


@forks
def test_a_forked_child_that_imports_numkern_after_its_parent_used_numba():
    script = """
        import multiprocessing, numba, numpy as np
        numba.njit(parallel=True)(lambda x: x.sum())(np.ones(1000))

        def work():
            import numkern
            return numkern.softmax(np.zeros(2**20))[0] == 2**-20

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(work).get(120))
    """
    assert run_script(script, NUMBA_NUM_THREADS=2) == "True"


@forks
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_a_bare_fork_after_the_parent_ran_other_threads(layer):
    """With GNU OpenMP, which PyTorch uses too, a child dies or hangs in its first parallel region."""
    script = """
        import os, numba, numpy as np, numkern as nk
        numba.njit(parallel=True)(lambda a: a.sum())(np.ones(100_000))
        for _ in range(2):  # before and after the parent has workers of ours
            if not (child := os.fork()):
                os._exit(int(nk.softmax(np.zeros(2**20))[-1] != 2**-20))
            print(os.waitpid(child, 0)[1], flush=True)
            nk.logsumexp(np.zeros(2**20))
    """
    assert run_script(script, NUMBA_NUM_THREADS=2, NUMBA_THREADING_LAYER=layer).split() == ["0", "0"]


@forks
def test_forks_during_another_threads_first_call(tmp_path):
    script = """
        import os, signal, threading, time, numpy as np, numkern as nk

        def work():
            return nk.logsumexp([1.0]) and nk.MultivariateNormal(np.zeros(300), np.eye(300)).entropy()

        (first := threading.Thread(target=work)).start()
        children = []
        while first.is_alive() and len(children) < 4:
            time.sleep(0.02)
            if not (child := os.fork()):
                signal.alarm(200)
                os._exit(int(not work()))
            children.append(child)
        print({os.waitpid(child, 0)[1] for child in children})
    """
    assert run_script(script, NUMBA_CACHE_DIR=tmp_path) == "{0}"


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timers here")
def test_ctrl_c_again_and_again_in_first_and_later_calls(tmp_path):
    script = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    x, interrupted = np.zeros(10**6), 0
    for k in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05 if k < 10 else 0.001)
            while True:
                nk.logsumexp(x)
        except KeyboardInterrupt:
            interrupted += 1
    from numkern._cpu.runtime import pool
    taken = np.ctypeslib.as_ctypes_type(np.int64).from_address(pool.POOL).value
    print(interrupted, np.isclose(nk.logsumexp(x), np.log(x.size)), taken)
    """
    printed = run_script(WORKERS + script, NUMBA_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=2)
    assert printed == "200 True 0"
