"""Check that an installed CUDA extra works, as far as that can be done without a GPU.

`make test-cuda-extra` runs this in a new environment that holds numkern and the extra, and nothing else.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import numkern as nk
from numkern import _cuda
from numkern.__main__ import main

CHECKOUT = Path(__file__).resolve().parents[1]
ADAPTER = "numkern._cuda.runtime.adapter"


def cpu_calls_leave_the_adapter_alone() -> None:
    importlib.import_module("cupy")
    assert nk.softmax(np.zeros(2).data).tolist() == [0.5, 0.5]
    assert ADAPTER not in sys.modules


def the_back_end_imports() -> None:
    for module in pkgutil.walk_packages(_cuda.__path__, "numkern._cuda."):
        importlib.import_module(module.name)
    for library in ("cublas", "curand", "cusolver"):  # which CuPy loads only when they are first needed
        getattr(sys.modules["cupy"].cuda, library)
    assert sys.modules["cupy"].dtype(importlib.import_module("ml_dtypes").bfloat16).itemsize == 2
    assert main(["info"]) == 0


def cupy_has_every_name_that_we_use() -> None:
    adapter, cupy = sys.modules[ADAPTER], sys.modules["cupy"]
    for node in ast.walk(ast.parse(Path(str(adapter.__file__)).read_text())):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"cupyx?(\.\w+)+", path := ast.unparse(node)):
            functools.reduce(getattr, path.split("."), adapter)
    emulated = stand_in()
    for function in emulated.FUNCTIONS:  # CuPy finds its own by NumPy's module and name
        assert hasattr(cupy.linalg if "linalg" in function.__module__ else cupy, function.__name__), function
    assert [ufunc for ufunc in emulated.UFUNCS if not hasattr(cupy, ufunc.__name__)] == []
    assert [name for name in emulated.METHODS if not hasattr(cupy.ndarray, name)] == []


def widening_keeps_subnormals() -> None:
    """Compiled with the flag that CuPy gives all its kernels."""
    nvrtc = sys.modules["cupy"].cuda.nvrtc
    body = f"double wide; {sys.modules[ADAPTER].WIDEN}; *out = wide;"
    program = nvrtc.createProgram(f"__global__ void f(float narrow, double* out) {{{body}}}", "f.cu", [], [])
    nvrtc.compileProgram(program, ["-ftz=true"])
    assert re.findall(rb"cvt\.[\w.]+", nvrtc.getPTX(program)) == [b"cvt.f64.f32"]


def curand_gets_the_whole_seed() -> None:
    cupy, seed = sys.modules["cupy"], 2**64 - 12345
    curand = cupy.cuda.curand
    needing_a_gpu = "createGenerator", "destroyGenerator", "setGeneratorOffset"
    with (
        mock.patch.multiple(curand, **dict.fromkeys(needing_a_gpu, mock.Mock())),
        mock.patch.object(curand, "setPseudoRandomGeneratorSeed") as set_seed,
        mock.patch.object(cupy.cuda, "Device", contextlib.nullcontext),
        mock.patch.object(cupy.random.RandomState, "_generate_normal"),
    ):
        sys.modules[ADAPTER].standard_normal(0, seed, (3,), np.dtype("f4"))
    assert set_seed.call_args.args[1] == seed


def stand_in() -> Any:
    if str(CHECKOUT) not in sys.path:
        sys.path.append(str(CHECKOUT))
    return importlib.import_module("tests.cuda.emulated")


def the_toolkit_compiles_kernels() -> None:
    """They are assembled and not run, because the emulator knows the PTX of one toolkit only."""
    emulated, binaries = stand_in(), list[Any]()
    with (
        mock.patch.dict(sys.modules, {ADAPTER: emulated}),
        mock.patch.object(emulated, "load", lambda gpu, binary: binaries.append(binary)),
        mock.patch.object(emulated, "launch"),
        mock.patch.object(emulated, "download", lambda array: np.zeros_like(array.host)),
    ):
        x = emulated.Array(np.ones((3, 50), "f4"))
        nk.softmax(emulated.Array(x.host.astype(sys.modules["ml_dtypes"].bfloat16)), 1)
        nk.logcumsumexp(emulated.Array(x.host.astype("f8")), 1)
        nk.embedding([0, 2], x)
    assert len(binaries) >= 3
    for binary in binaries:
        assert binary.cubin.startswith(b"\x7fELF"), binary.name
        assert not re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)\b", binary.ptx), binary.name


if __name__ == "__main__":
    for step in (
        cpu_calls_leave_the_adapter_alone,
        the_back_end_imports,
        cupy_has_every_name_that_we_use,
        widening_keeps_subnormals,
        curand_gets_the_whole_seed,
        the_toolkit_compiles_kernels,
    ):
        step()
        print(f"ok: {step.__name__.replace('_', ' ')}", flush=True)
