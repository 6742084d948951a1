"""Results do not depend on whether the caller, or whoever started the workers, flushes subnormals to zero."""

from ..kit.processes import run_script

# The bits are those that the processors' manuals give for flushing inputs and results.
FLUSHING = """
    import contextlib, numpy as np, numkern as nk
    from numkern._runtime import float_mode

    tiny = np.full((400, 500), -1e-40, "f4")
    want = np.log(-tiny[0, 0].astype(float))

    def flushes():
        return not (tiny[0] * 2).view("i4")[0] & 0x7FFFFFFF

    @contextlib.contextmanager
    def flushing():
        switch = float_mode._switch()[0]
        before = switch(0x1F80 | 1 << 15 | 1 << 6 if float_mode._ON_X86 else 1 << 24)
        assert flushes()
        yield
        assert flushes(), "the caller's mode was not restored"
        switch(before)

    def worst(x):
        with np.errstate(all="ignore"):
            return max(abs(nk.log1mexp(x) / want - 1).max() for _ in range(10))
"""


def test_workers_that_a_flushing_caller_started():
    script = """
    with flushing():
        nk.softmax(np.ones((400, 500), "f4"), 1)
    print(worst(tiny), flushes())
    """
    error, flushes = run_script(FLUSHING + script, NUMBA_NUM_THREADS=3).split()
    assert float(error) < 1e-6
    assert flushes == "False"


def test_a_flushing_caller_that_also_compiles(tmp_path):
    script = """
    with flushing():
        print(worst(tiny), worst(tiny[0, :5]))
    """
    errors = run_script(FLUSHING + script, NUMBA_NUM_THREADS=3, NUMBA_CACHE_DIR=tmp_path).split()
    assert max(map(float, errors)) < 1e-6


def test_a_formulas_subnormal_constant_survives_a_flushing_compiler(tmp_path):
    script = """
    from numkern._dispatch.devices import CPU
    from numkern._dispatch.plans.matrices import run
    from numkern._formulas.matrices import matrix_kernel

    with flushing():
        result = run(CPU, matrix_kernel("()->()")(lambda x: x * 2.0**-140), np.ones(1, "f4"))
    print(result[0] == 2.0**-140)
    """
    assert run_script(FLUSHING + script, NUMBA_CACHE_DIR=tmp_path) == "True"
