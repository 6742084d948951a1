"""Run each file of `checked/` in a process with bounds checks, where a crash is only a failure."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from .kit.processes import run_script

FILES = sorted(Path(__file__).with_name("checked").glob("test_*.py"))


# The property tests compile every kernel again, with checks. `make test-properties` and CI run them.
@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, marks=() if file.stem == "test_bounds_check" else pytest.mark.slow)
        for file in FILES
    ],
    ids=lambda file: file.stem,
)
def test_with_bounds_checks(file):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_the_switch_alone_adds_the_checks_and_has_its_own_cache():
    script = """
        from numkern._cpu.runtime import compiler
        from numkern._cpu.runtime import native
        from numkern._cpu.runtime import memory
        from numkern._lanes import values
        from tests.kit.machine_code import library_of

        def touch(address, count):
            x = memory.load_first(address, count, values.zeros(address.builder, values.FLOAT32))
            memory.store_first(address, count, x)
            native.copy_bytes(native.allocate(count), address, count)

        print("numkern_checker" in library_of(touch).get_llvm_str())
        print(compiler.CACHE.folders[0].name)
    """
    off, on = (run_script(script, NUMBA_BOUNDSCHECK=switch).split() for switch in (0, 1))
    assert (off[0], on[0]) == ("False", "True")
    assert off[1] != on[1]
