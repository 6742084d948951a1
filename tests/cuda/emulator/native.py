"""Compile the scheduler, and each instruction form when it is first seen.

Kernels share nearly all their forms, so most load without running the C compiler at all.
"""

import ctypes
import functools
import platform
import subprocess
import tempfile
import threading
from pathlib import Path

from .instructions import translate

_HERE = Path(__file__).parent
# Contraction would fuse operations that PTX rounds separately; PTX integers wrap, and its memory is untyped.
_FLAGS = [
    "-O2",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-frounding-math",
    "-fwrapv",
    "-fno-strict-aliasing",
]
_FLAGS += ["-fno-math-errno", "-Werror=implicit-function-declaration"]
if platform.machine() == "x86_64":
    _FLAGS.append("-march=native")  # or else fma and rint are library calls

_lock = threading.Lock()
_handlers = {}


def handlers(forms):
    """Return the address of the C function that executes each form."""
    with _lock:
        if missing := sorted(forms - _handlers.keys()):
            sources = [_handler_source(f"handler{i}", form) for i, form in enumerate(missing)]
            library = _compile("\n".join(['#include "runtime.h"', *sources]))
            for i, form in enumerate(missing):
                _handlers[form] = ctypes.cast(library[f"handler{i}"], ctypes.c_void_p).value
        return {form: _handlers[form] for form in forms}


@functools.cache
def scheduler():
    return _compile('#include "scheduler.c"').run_grid


def _handler_source(name, form):
    return f"""
        const Step *{name}(const Step *step, u64 *registers, Thread *thread) {{ /* {form} */
            {translate(form).code}
            return step + 1;
        }}"""


def _compile(source):
    # ctypes never unloads a library, so its addresses outlive both this object and the file.
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/emulator.so"
        command = ["cc", *_FLAGS, f"-I{_HERE}", "-xc", "-", "-o", path, "-lm"]
        process = subprocess.run(command, input=source, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"cannot compile the emulator:\n{process.stderr}")
        return ctypes.CDLL(path)
