"""What the commands and the CPU's ops do when the GPU's packages are absent, broken or without a GPU."""

import re
import subprocess
import sys
import textwrap

import pytest

from numkern.__main__ import main
from numkern._commands import places, run
from numkern._cuda.runtime import driver
from numkern._dispatch.cuda import MissingExtraError

from ..kit import devices
from ..kit.processes import run_script


def test_a_cupy_that_lacks_a_library(tmp_path):
    """As CuPy is without its `ctk` extra: it imports, and its linear algebra does not."""
    (tmp_path / "cupy.py").write_text("class ndarray: pass")
    (tmp_path / "cupyx.py").write_text("raise OSError('libcublasLt.so.13: cannot open shared object file')")
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import cupy, pandas, pytest, numkern as nk
        from numkern.__main__ import main
        from numkern._commands import run

        run.COMPARED = run.COMPARED[:1]
        assert nk.softmax(pandas.Series([1.0, 1.0])).tolist() == [0.5, 0.5]
        with pytest.raises(ImportError, match="installed but do not load.*libcublasLt"):
            nk.softmax(cupy.ndarray())
        assert main(["info"]) == 1
        assert main(["check", "softmax", "--no-timing"]) == 1
    """
    printed = run_script(script)
    assert re.search("no GPU because .*libcublasLt", printed)
    assert re.search("install is BROKEN: .*libcublasLt", printed)
    assert "All results agree" not in printed


def pretend(monkeypatch, error, seen_by_driver):
    def adapter():
        raise error

    monkeypatch.setattr(places, "adapter", adapter)
    monkeypatch.setattr(driver, "gpu_count", lambda: seen_by_driver)


@pytest.mark.parametrize(
    ("error", "seen_by_driver", "reason", "status"),
    [
        (MissingExtraError("no extra"), 0, "no extra", 0),
        (MissingExtraError("no extra"), 1, "the driver sees a GPU, but no extra", 0),
        (RuntimeError("cudaErrorNoDevice"), 0, "no visible GPU: cudaErrorNoDevice", 0),
        (RuntimeError("cudaErrorInsufficientDriver"), 1, "a GPU that CuPy cannot use", 1),
    ],
)
def test_commands_say_why_there_is_no_gpu(
    monkeypatch, capsys, tmp_path, error, seen_by_driver, reason, status
):
    pretend(monkeypatch, error, seen_by_driver)
    monkeypatch.setattr(run, "COMPARED", run.COMPARED[:1])
    for command in (["info"], ["check", "softmax", "--no-timing"]):
        assert main(command) == status
        assert reason in capsys.readouterr().out
    assert main(["report", "--output", str(tmp_path / "report")]) == 1
    assert reason in (tmp_path / "report").read_text()


def test_the_suite_does_not_emulate_in_silence(monkeypatch):
    pretend(monkeypatch, MissingExtraError("no extra"), seen_by_driver=1)
    assert re.search("NOT on a GPU.*the driver sees a GPU", devices.where_gpu_tests_run())
    pretend(monkeypatch, ImportError("libcublasLt"), seen_by_driver=1)
    with pytest.raises(RuntimeError, match="libcublasLt"):
        devices.usable_gpus()


# The report's processes import the script that started them, and so each gets the emulator.
EMULATED_REPORT = """
    import os, sys, time
    from numkern.__main__ import main
    from numkern._commands import run
    from tests.kit.devices import cuda_adapter

    adapter = cuda_adapter()
    run.TIMED_BYTES_ON_GPU, run.COMPARED = 2**16, run.COMPARED[:1]
    if hasattr(adapter, "Array"):
        adapter.Array.copy = lambda array: array.host.copy()
        run.optional_module = lambda name: None
    {fault}
    if __name__ == "__main__":
        sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow  # `make test-ptx` runs these
@pytest.mark.parametrize(
    ("fault", "minutes", "wanted"),
    [
        ("", 9, r"copies.*float32 +value +[\d.]+ ok +\d+%.*float64 +hvp +[\d.]+ ok +\d+%.*All results agree"),
        ("adapter.download = lambda a, get=adapter.download: get(a) * 1.001", 9, "WRONG.*2 of 2 did NOT"),
        (
            "run.errors = lambda case, place, dtype: 1 / 0 if dtype == 'f4' else os._exit(1)",
            9,
            "FAILED.*ZeroDivisionError.*its process died.*2 of 2 did NOT",
        ),
        ("run.errors = lambda *_: time.sleep(600)", 0.05, "time limit.*2 of 2 did NOT"),
    ],
    ids=["right", "wrong", "error and crash", "hang"],
)
def test_report(request, tmp_path, fault, minutes, wanted):
    devices.cuda_adapter()
    script, output = tmp_path / "emulated_report.py", tmp_path / "new folder/report.txt"
    checkout = f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})"
    script.write_text(checkout + textwrap.dedent(EMULATED_REPORT).format(fault=fault))
    command = [sys.executable, script, "report", "log_softmax", "--output", output, "--minutes", str(minutes)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=590)
    assert finished.returncode == bool(fault), finished.stdout + finished.stderr
    assert re.search(wanted, output.read_text(), re.DOTALL), finished.stdout + finished.stderr
    assert output.read_text() == finished.stdout
