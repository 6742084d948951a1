"""The compiler: the only module that imports numba-cuda. It needs no GPU and never calls the driver.

Every kernel is compiled to one PTX text for all GPUs, and that is assembled for the GPU at hand. So the
PTX that the tests execute is the PTX that runs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
import types as python_types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba_cuda
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from numkern._runtime.cache import Cache
from numkern._runtime.first_use import undisturbed
from numkern._runtime.float_mode import default_mode
from numkern._runtime.keys import digest

F = TypeVar("F", bound=Callable[..., Any])
OLDEST_GPU = 7, 5  # the oldest that CUDA 13 compiles for


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    absent = object()
    original = vars(owner).get(name, absent)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if original is absent else setattr(owner, name, original)


@contextlib.contextmanager
def _older_numpy() -> Iterator[None]:
    """numba-cuda 0.30 loads with a function that NumPy 2.5 has dropped, and a unit that it deprecates."""
    with warnings.catch_warnings(), _replaced(np, "row_stack", getattr(np, "row_stack", lambda rows: rows)):
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        yield


with _older_numpy():
    from numba import cuda, typeof, types
    from numba.cuda import libdevice
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.extending import intrinsic, models, register_model

    importlib.import_module("numba.cuda.np.arrayobj")

__all__ = ["Binary", "build", "cuda", "device", "intrinsic", "libdevice", "models", "register_model", "types"]


def _find_ptxas() -> str:
    """The one that was installed with the compiler comes first, because it knows that compiler's PTX."""
    compiler = Path(str(load_nvidia_dynamic_lib("nvvm").abs_path)).resolve()
    folders = [*(str(parent / "bin") for parent in compiler.parents), *os.get_exec_path()]
    if (ptxas := shutil.which("ptxas", path=os.pathsep.join(folders))) is None:
        raise FileNotFoundError(f"CUDA's assembler, ptxas, is neither beside {compiler} nor on the PATH")
    return ptxas


_PTXAS = _find_ptxas()
_RELEASE = subprocess.run([_PTXAS, "--version"], capture_output=True, check=True).stdout
_CACHE = Cache("_cuda", (numba_cuda.__version__, nvvm.NVVM().get_version(), _RELEASE))
_log = logging.getLogger("numkern")


def device(function: F) -> F:
    """`@cuda.jit` for a piece of a kernel."""
    return cast(F, cuda.jit(device=True, forceinline=True, fastmath=False, debug=False, opt=True)(function))


class Binary(NamedTuple):
    name: str
    ptx: str
    capability: tuple[int, int]

    @property
    def cubin(self) -> bytes:
        """The PTX serves every GPU. This is for one kind, and is assembled when it is first loaded."""
        file = f"{self.name}_sm{self.capability[0]}{self.capability[1]}"
        if not (cubin := _CACHE.load(file)):
            _CACHE.save(file, cubin := assemble(self.ptx, self.capability)[0])
        return cubin


def _replaced_for_this_thread(owner: Any, name: str, function: Callable[..., Any]) -> Any:
    original, our_thread = getattr(owner, name), threading.get_ident()

    def choose(*arguments: Any, **options: Any) -> Any:
        return (function if threading.get_ident() == our_thread else original)(*arguments, **options)

    return _replaced(owner, name, choose)


def _to_ptx(kernel: Any, arguments: tuple[Any, ...], most_threads: int) -> str:
    # Device functions ask the driver which GPU they are for, although their code does not depend on it.
    dispatcher = importlib.import_module("numba.cuda.dispatcher")
    any_gpu = python_types.SimpleNamespace(compute_capability=OLDEST_GPU)
    # A product fused into a sum breaks an error-free transformation, and each toolkit would fuse different
    # ones. With this option each is rounded as written, and only a call of `fma` fuses.
    compile_unfused = functools.partial(nvvm.compile_ir, fma=False)
    with (
        _replaced_for_this_thread(dispatcher, "get_current_device", lambda: any_gpu),
        _replaced_for_this_thread(nvvm, "compile_ir", compile_unfused),
    ):
        ptx, _ = cuda.compile_ptx(
            kernel.py_func,
            tuple(map(typeof, arguments)),
            cc=OLDEST_GPU,
            device=False,
            abi="numba",
            debug=False,
            opt=True,
            launch_bounds=most_threads,
        )
    return str(ptx)


def _run_ptxas(ptx: str, capability: tuple[int, int], *tuning: str) -> tuple[bytes, str]:
    """NVIDIA's linker libraries assemble only relocatable code, in which a kernel with shuffles takes up to
    twice the registers. The program `ptxas` assembles a whole kernel.
    """
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        options = f"--gpu-name=sm_{capability[0]}{capability[1]}", "--verbose", f"--output-file={cubin}"
        run = subprocess.run([_PTXAS, *options, *tuning, source], capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(
                f"{_PTXAS} could not assemble for compute capability {capability}. "
                f"It must know that GPU, and be as new as the installed NVVM.\n{run.stderr}"
            )
        return cubin.read_bytes(), run.stderr


def assemble(ptx: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """The cubin for one kind of GPU, and the assembler's report."""
    cubin, report = _run_ptxas(ptx, capability)
    if not re.search(r"[1-9]\d* bytes spill stores", report):
        return cubin, report
    # The assembler spills registers to fit one more block on a multiprocessor, or to pay for its bolder
    # optimisations. Both are ruled out only here, because other kernels would then take more registers.
    one_block = re.sub(r"\.maxntid.*", r"\g<0>\n.minnctapersm 1", ptx)
    return _run_ptxas(one_block, capability, "--register-usage-level=3")


def build(
    label: str,
    variant: object,
    write_kernel: Callable[[], Any],
    arguments: tuple[Any, ...],
    most_threads: int,
    capability: tuple[int, int],
) -> Binary:
    """Compile `write_kernel()` for arguments like these, or load it from disk.

    `variant` must hold everything that shapes the code. Profilers show the kernel as `label`.
    """
    if capability < OLDEST_GPU:
        raise RuntimeError(
            f"numkern needs a GPU of compute capability {OLDEST_GPU} or later, not {capability}"
        )
    name = f"{label}_{digest(variant)}"
    with undisturbed(), global_compiler_lock:
        if saved := _CACHE.load(name):
            return Binary(name, saved.decode(), capability)
        with default_mode():
            start, ptx = time.perf_counter(), _to_ptx(write_kernel(), arguments, most_threads)
        ptx = ptx.replace(re.findall(r"\.entry\s+(\w+)", ptx)[0], name)
        _log.info("compiled %s for the GPU in %.2f s", name, time.perf_counter() - start)
        _CACHE.save(name, ptx.encode())
    return Binary(name, ptx, capability)
