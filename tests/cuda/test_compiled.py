"""`python -m numkern check`, and the code of every kernel that it launches."""

import importlib
import pkgutil
import re

import numpy as np
import pytest

import numkern as nk
from numkern.__main__ import main
from numkern._commands import run
from numkern._commands.cases import CASES
from numkern._ir.matrices import MatrixKernel
from numkern._ir.rows import RowKernel
from numkern._ir.stages import Kernel
from numkern._op_types.op import OPS

from ..kit.devices import cuda_adapter

# `make test-ptx` runs these, in a process that has loaded no other test's kernels.
pytestmark = pytest.mark.slow

MOST_STACK_BYTES = 1024  # the tree of partial results takes up to 512
MOST_REGISTERS = 128  # two blocks for each multiprocessor
REPORT = r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"


@pytest.fixture(scope="module")
def binaries():
    adapter = cuda_adapter()
    if not hasattr(adapter, "loaded"):
        pytest.skip("these tests watch the emulated adapter")
    assert main(["check", "--no-timing"]) == 0
    # What the check has no case for.
    x = adapter.Array(np.ones((2, 50), "f4"))
    nk.logsumexp(x, 1, x, return_sign=True)
    nk.softmax(x, 1, out=adapter.Array(x.host[::-1]))
    nk.linearize(nk.embedding_bag, [0], x, [0]).vjp(out=x)
    return list(adapter.loaded.values())


def labels_of(kernel):
    if isinstance(kernel, Kernel):
        # A derivative by `bias` is the one by `x` under another name.
        results = r"value|jvp|(vjp|hvp)_(?!bias)\w+"
        made = (name for stage in kernel._stages for name in stage.makes)
        return [f"{kernel.name}_{name}" for name in made if re.fullmatch(results, name)]
    if isinstance(kernel, MatrixKernel):
        return [kernel.name]
    is_rows = isinstance(kernel, type) and issubclass(kernel, RowKernel) and "run" in vars(kernel)
    return [kernel.label()] if is_rows and kernel is not RowKernel else []


def everything_in_the_formulas():
    packages = [importlib.import_module(f"numkern.{name}") for name in ("_formulas", "_cuda.kernels")]
    modules = [
        each.name for top in packages for each in pkgutil.walk_packages(top.__path__, f"{top.__name__}.")
    ]
    members = [value for name in modules for value in vars(importlib.import_module(name)).values()]
    for name in ("kalman_log_prob", "kalman_filter", "kalman_smooth"):  # theirs are made when they are needed
        members += OPS[name].kernels(())
    # A chain's kernels come in pairs, for constant moves and for ones that vary.
    return members + [
        each for pair in members if isinstance(pair, dict) and True in pair for each in pair.values()
    ]


def test_every_kernel_is_reached(binaries):
    members = everything_in_the_formulas()
    reached = {re.sub(r"_float\d\d_\w+", "", binary.name) for binary in binaries}
    shared = {"logmeanexp_vjp_x", "logmeanexp_jvp", "logmeanexp_hvp_x"}  # these are logsumexp's kernels
    unreached = {label for value in members for label in labels_of(value)} - reached
    unreached -= {"dense_sums_about", "diagonal_sums_about"}  # only the CPU fits in one pass
    unreached -= {"low_rank_factorise_capacitance"}  # and only it multiplies in tiles
    # A GPU runs the kernels for a whole call on a chain only if there is nothing to do.
    assert {label for label in unreached if not label.startswith("whole_")} == shared


def test_float32_kernels_do_no_float64_arithmetic(binaries):
    singles = [binary for binary in binaries if "_float32_" in binary.name]
    assert singles
    for binary in singles:
        # An operand may be stored as float64, as a Python number is.
        instructions = set(re.findall(r"\b(\w+)(?:\.\w+)*\.f64\b", binary.ptx)) - {
            "reg",
            "mov",
            "ld",
            "st",
            "cvt",
        }
        assert not instructions, binary.name


def test_no_kernel_leaves_the_assembler_anything_to_fuse(binaries):
    """It may fuse a product and a sum that name no rounding, which the emulator would round twice."""
    for binary in binaries:
        assert not re.findall(r"\b(?:add|sub|mul)(?:\.ftz|\.sat)*\.f(?:32|64)\b", binary.ptx), binary.name


def test_kernels_load_128_bits_at_a_time(binaries):
    on_matrices = tuple(each.name for each in everything_in_the_formulas() if isinstance(each, MatrixKernel))
    for binary in (each for each in binaries if "ld.global" in each.ptx):  # a derivative may be plain zeros
        # A thread has one number or matrix.
        if binary.name.startswith(on_matrices) or re.match(
            r"(indices|labels|packing_\w+_numbers)_", binary.name
        ):
            continue
        assert re.search(r"ld\.global\.(nc\.)?(v4\.[ubf]32|v2\.[ubf]64)", binary.ptx), binary.name


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_kernels_assemble_within_their_budget(binaries, capability):
    from numkern._cuda.runtime.toolkit import assemble

    for binary in binaries:
        cubin, report = assemble(binary.ptx, capability)
        stack, spilled, registers = map(int, re.search(REPORT, report, re.DOTALL).groups())
        assert cubin.startswith(b"\x7fELF")
        # A Kalman kernel is a whole program. Its blocks are half as large, and its gradient spills a little.
        assert registers <= MOST_REGISTERS * (2 if "kalman" in binary.name else 1), binary.name
        assert spilled <= (128 if "kalman" in binary.name else 0), binary.name
        assert stack <= MOST_STACK_BYTES, binary.name


def test_check_prints_speeds(binaries, monkeypatch, capsys):
    monkeypatch.setattr(run, "TIMED_BYTES_ON_CPU", 2**16)
    monkeypatch.setattr(run, "TIMED_BYTES_ON_GPU", 2**16)
    monkeypatch.setattr(cuda_adapter().Array, "copy", lambda array: array.host.copy())
    monkeypatch.setattr(
        run,
        "optional_module",
        lambda name: importlib.import_module(name) if name == "scipy.special" else None,
    )
    assert main(["check", "softmax"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"softmax +float32 +value +[\d.]+ ok +\d+% +SciPy \d+%", printed)
    assert re.search(r"GPU 1 \(emulated 1\): copies", printed)


def test_check_reports_a_wrong_gpu(binaries, monkeypatch, capsys):
    monkeypatch.setattr(cuda_adapter(), "download", lambda array: array.host * 1.001)
    assert main(["check", "softmax", "--no-timing"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_check_names_the_ops_it_has(capsys):
    with pytest.raises(SystemExit):
        main(["check", "nothing"])
    assert ", ".join(CASES) in capsys.readouterr().err
