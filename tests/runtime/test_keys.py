"""Compiled code is filed under what it computes, and not under a name."""

import numpy as np
import pytest

from numkern._dispatch.devices import CPU
from numkern._dispatch.plans.launch import dispatch
from numkern._dispatch.plans.matrices import run
from numkern._dispatch.plans.task import Input, Result, Task
from numkern._formulas.matrices import matrix_kernel
from numkern._ir.rows import RowKernel
from numkern._ir.stages import Kernel, elementwise
from numkern._runtime.keys import digest

from ..kit.processes import run_script


def times(factor):
    return lambda x: x * factor


def test_stages_made_from_one_lambda(device):
    x = np.arange(4, dtype="f4")
    for factor in (2, 3):
        kernel = Kernel("scale", elementwise("value")(times(factor)), inputs=("x",))
        task = Task(kernel, x.shape, None, x.dtype, (Input("x", "x"),), (Result("value", x.shape, x.dtype),))
        result = dispatch(lambda layouts, task=task: task, (), {"x": device.put(x)}, ("x",), None)
        np.testing.assert_array_equal(device.get(result), x * factor)


def test_matrix_kernels_of_one_name():
    x = np.arange(4.0)
    for factor in (2, 3):
        np.testing.assert_array_equal(run(CPU, matrix_kernel("()->()")(times(factor)), x), x * factor)


def defined(source):
    exec(source, names := {"__name__": "elsewhere"})
    return names["f"]


def row_kernel(factor):
    class Scale(RowKernel):
        def run(self):
            return factor

    return Scale


@pytest.mark.parametrize(
    "make",
    [
        times,
        row_kernel,
        lambda k: times(np.full(2000, 1.0) + k * (np.arange(2000) == 1000)),  # `repr` leaves the middle out
        lambda k: defined(f"def f(x): return x * {k}"),
        lambda k: defined(f"def f(x, k={k}): return x * k"),
        lambda k: defined(f"def f(x): return x {'+-'[k % 2]} x"),
        lambda k: defined(f"K = {k}\ndef g(x): return f(x) * K\ndef f(x): return [g(each) for each in x]"),
    ],
)
def test_a_key_follows_the_content(make):
    assert digest(make(2)) == digest(make(2)) != digest(make(3))


def test_every_kernel_has_one_key_in_all_processes_whatever_has_run():
    script = """
        import gc, numpy as np, numkern as nk
        from numkern._ir.matrices import MatrixKernel
        from numkern._ir.stages import Kernel
        from numkern._runtime.keys import digest

        kernels = [each for each in gc.get_objects() if isinstance(each, Kernel | MatrixKernel)]
        {first}
        print(*sorted(digest(each) + each.name for each in kernels))
    """
    fresh = run_script(script.format(first=""), PYTHONHASHSEED=1).split()
    calls = "nk.softmax(np.ones(3)), [each.wide for each in kernels if isinstance(each, MatrixKernel)]"
    assert len(fresh) > 20
    assert run_script(script.format(first=calls), PYTHONHASHSEED=2).split() == fresh
