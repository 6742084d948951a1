"""The installed SciPy's own tests of logsumexp, softmax and log_softmax, run on ours."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.special
from numpy.lib import NumpyVersion

from ..kit import scipy_plugin

TESTS = Path(scipy.special.__file__).parent / "tests"
# log_softmax had a file of its own in older releases.
FILES = [path for path in (TESTS / "test_logsumexp.py", TESTS / "test_log_softmax.py") if path.exists()]


@pytest.mark.skipif(not FILES, reason="this SciPy was installed without its tests")
def test_scipys_tests_pass_with_our_functions(tmp_path):
    (tmp_path / "pytest.ini").touch()  # so that no project's settings apply
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-c", "pytest.ini", "-p", scipy_plugin.__name__, *FILES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = json.loads(re.search(r"^numkern: (.*)$", finished.stdout, re.MULTILINE)[1])
    assert report["passed"] >= (300 if NumpyVersion(scipy.__version__) >= "1.17.0" else 20)
    assert all(report["calls"].get(name, 0) >= 5 for name in scipy_plugin.NAMES), report
