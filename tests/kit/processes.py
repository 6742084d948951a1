"""Run a script in a new interpreter."""

import os
import subprocess
import sys
import textwrap


def run_script(script, cwd=None, **environment):
    """What it printed. It must exit with 0."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
