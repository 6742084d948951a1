"""`python -m numkern info`: what a bug report needs to say."""

from __future__ import annotations

import contextlib
import platform
from importlib import metadata

import numba
from numba.core.registry import cpu_target

import numkern as nk

from .._cpu.compiler import CACHE
from .._cpu.simd.bounds import CHECKED
from .._cpu.simd.target import REGISTER_BYTES
from .places import CPU, gpus

_PACKAGES = (
    "numba",
    "llvmlite",
    "numpy",
    "scipy",
    "autograd",
    "dask",
    "numba-cuda",
    "cupy-cuda12x",
    "cupy-cuda13x",
)


def _versions() -> dict[str, str]:
    """Of the packages that are installed."""
    versions = {"numkern": nk.__version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _threading() -> str:
    try:
        threads = numba.get_num_threads()  # this starts the layer, which has no name until then
    except ValueError:
        return f"{numba.config.THREADING_LAYER}, which cannot be loaded"
    return f"{numba.threading_layer()}, {threads} thread{'s' * (threads != 1)}"


def info() -> str:
    facts = _versions() | {
        "platform": platform.platform(),
        "processor": cpu_target.target_context.codegen().magic_tuple()[1],
        "vector width": f"{8 * REGISTER_BYTES} bits",
        "threading layer": _threading(),
        "bounds checks": "on" if CHECKED else "off",
        "cache folder": CACHE.writable_folder()
        or f"none can be written: {', '.join(map(str, CACHE.folders))}",
        "devices": ", ".join(place.name for place in (CPU, *gpus())),
    }
    return "\n".join(f"{name:17}{fact}" for name, fact in facts.items())
