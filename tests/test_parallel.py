"""Threads: the same bits for any number of them, and safety around forks and other Python threads."""

import multiprocessing
import os
import sys

import pytest

from .kit.processes import run_script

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
    assert run_script(DIGEST + script, NUMBA_NUM_THREADS=7, OMP_WAIT_POLICY="passive").split() == [serial] * 4


@pytest.mark.parametrize(
    ("size", "threads", "started"), [(100, 2, False), (10**6, 1, False), (10**6, 2, True)]
)
def test_threads_start_only_for_large_input_and_if_allowed(size, threads, started):
    script = f"""
        import numba, numpy as np, numkern as nk
        nk.logsumexp(np.zeros({size}))
        print(numba.np.ufunc.parallel._is_initialized)
    """
    assert run_script(script, NUMBA_NUM_THREADS=threads) == str(started)


@pytest.fixture(params=["omp", "workqueue", "tbb"])
def layer(request):
    """The environment for one threading layer. The tbb wheel's library is not on the loader's path."""
    libraries = os.pathsep.join(filter(None, [f"{sys.prefix}/lib", os.environ.get("LD_LIBRARY_PATH")]))
    environment = {
        "NUMBA_THREADING_LAYER": request.param,
        "NUMBA_NUM_THREADS": 2,
        "LD_LIBRARY_PATH": libraries,
    }
    script = """
        import contextlib, numba
        with contextlib.suppress(ValueError):
            print(numba.get_num_threads())
    """
    if not run_script(script, **environment):
        pytest.skip(f"Numba cannot load {request.param} here")
    return environment


def test_eight_python_threads_and_then_a_fork(layer):
    script = """
    import multiprocessing, numba
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(8) as pool:
        digests = set(pool.map(lambda _: digest(), range(16)))
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            digests.add(pool.apply_async(digest).get(120))
    print(len(digests | {digest()}), numba.threading_layer())
    """
    assert run_script(DIGEST + script, **layer) == f"1 {layer['NUMBA_THREADING_LAYER']}"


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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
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


def test_a_stalled_region_is_followed_by_serial_calls(monkeypatch):
    from numkern._cpu import parallel
    from numkern._cpu.compiler import Routine
    from numkern._cpu.native import Table

    now, ways, durations = [0.0], [], iter([1e-5, 2e-5, 4e-3, 2e-5, 1e-5])

    def run(way, *arguments):
        ways.append(way)
        now[0] += next(durations)

    monkeypatch.setattr(parallel, "perf_counter", lambda: now[0])
    monkeypatch.setattr(parallel, "_busy_until", 0.0)
    launch = parallel._launcher(
        (Routine(0, run, None), "serial"), (Routine(0, run, None), "threaded"), Table([[0]]), 2, 2
    )
    for pause in (0, 0, 0, 0.01, 1):
        now[0] += pause
        launch(())
    assert ways == ["threaded"] * 3 + ["serial", "threaded"]
