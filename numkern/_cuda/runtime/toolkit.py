"""The compiler: the only module that imports numba-cuda. It needs no GPU and never calls the driver.

Kernels are traced, as on the CPU, and their LLVM instructions go straight to NVIDIA's back end, NVVM.
Every kernel is compiled to one PTX text for all GPUs, and that is assembled for the GPU at hand. So the
PTX that the tests execute is the PTX that runs.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numba_cuda
from cuda.pathfinder import load_nvidia_dynamic_lib
from llvmlite import ir

from numkern._lanes.values import INT64, Number, Value, Word
from numkern._runtime.cache import Cache
from numkern._runtime.first_use import undisturbed
from numkern._runtime.float_mode import default_mode
from numkern._runtime.keys import digest

OLDEST_GPU = 7, 5  # the oldest that CUDA 13 compiles for


# numba-cuda 0.30 loads with a unit of time that NumPy 2.5 deprecates.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    from numba.cuda.cudadrv import nvvm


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


@dataclass(frozen=True)
class Fixed:
    """An argument that is compiled into the kernel. A launch still passes it, and it is not read."""

    number: int | float


def flat(nested: Any) -> Iterator[Any]:
    """The numbers in nested tuples, in the order of a kernel's parameters."""
    for item in nested:
        yield from flat(item) if isinstance(item, tuple) else (item,)


def numbers(nested: Any) -> tuple[int | float, ...]:
    """What a launch passes for these arguments."""
    return tuple(each.number if isinstance(each, Fixed) else each for each in flat(nested))


def _shaped(like: Any, values: Iterator[Value]) -> Any:
    """Undoes `flat`."""
    if not isinstance(like, tuple):
        return next(values)
    items = [_shaped(item, values) for item in like]
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


def _to_ptx(name: str, write_kernel: Callable[..., None], like: tuple[Any, ...], most_threads: int) -> str:
    module = ir.Module(name)
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    types = [ir.DoubleType() if isinstance(number, float) else INT64 for number in numbers(like)]
    kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
    builder = ir.IRBuilder(kernel.append_basic_block())
    values = (
        parameter.type(given.number) if isinstance(given, Fixed) else parameter
        for given, parameter in zip(flat(like), kernel.args, strict=True)
    )
    write_kernel(*_shaped(like, ((Word if each.type == INT64 else Number)(builder, each) for each in values)))
    builder.ret_void()
    nvvm.add_ir_version(module)
    nvvm.set_cuda_kernel(kernel)
    nvvm.set_launch_bounds(kernel, most_threads)
    # A product fused into a sum breaks an error-free transformation, and each toolkit would fuse different
    # ones. Without `fma` each is rounded as written, and only a call of `_lanes.fma` fuses.
    ptx = nvvm.compile_ir(str(module), arch=f"compute_{OLDEST_GPU[0]}{OLDEST_GPU[1]}", opt=3, fma=False)
    return str(ptx.decode().rstrip("\0"))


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
    write_kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    most_threads: int,
    capability: tuple[int, int],
) -> Binary:
    """Trace and compile `write_kernel`, or load the result from disk.

    It is given tuples like `arguments`, with a `Word` for each integer and a `Number` for each float.
    `variant` must hold everything that shapes the code. Profilers show the kernel as `label`.
    """
    if capability < OLDEST_GPU:
        raise RuntimeError(
            f"numkern needs a GPU of compute capability {OLDEST_GPU} or later, not {capability}"
        )
    name = f"{label}_{digest(variant)}"
    with undisturbed():
        if saved := _CACHE.load(name):
            return Binary(name, saved.decode(), capability)
        with default_mode():
            start, ptx = time.perf_counter(), _to_ptx(name, write_kernel, arguments, most_threads)
        _log.info("compiled %s for the GPU in %.2f s", name, time.perf_counter() - start)
        _CACHE.save(name, ptx.encode())
    return Binary(name, ptx, capability)


_loaded: dict[tuple[Any, ...], Any] = {}


def function_on(
    gpu: Any,
    label: str,
    variant: object,
    write_kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    most_threads: int,
) -> Any:
    """What `build` makes, loaded on the GPU. `variant` need not hold the arguments that are `Fixed`."""
    variant = variant, tuple((k, each) for k, each in enumerate(flat(arguments)) if isinstance(each, Fixed))
    if (gpu, variant) not in _loaded:
        binary = build(label, variant, write_kernel, arguments, most_threads, gpu.capability())
        _loaded[gpu, variant] = gpu.load(binary)
    return _loaded[gpu, variant]
