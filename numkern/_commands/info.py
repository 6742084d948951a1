"""`python -m numkern info`: what a bug report needs to say."""

from __future__ import annotations

import contextlib
import platform
from importlib import metadata

import numkern as nk

from .._cpu.runtime.checked_access import CHECKED
from .._cpu.runtime.compiler import CACHE
from .._cpu.runtime.thread_limit import allowed_threads
from .._lanes.target import REGISTER_BYTES
from .._runtime.numba_internals import processor
from .places import CPU, Survey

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
    "cuda-toolkit",
    "torch",
    "jax",
)


def _versions() -> dict[str, str]:
    """Of the packages that are installed."""
    versions = {"numkern": nk.__version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _threading() -> str:
    threads = allowed_threads()
    return f"numkern's own, {threads} thread{'s' * (threads != 1)}"


def info(found: Survey) -> str:
    facts = _versions() | {
        "platform": platform.platform(),
        "processor": processor[1],
        "vector width": f"{8 * REGISTER_BYTES} bits",
        "threading layer": _threading(),
        "bounds checks": "on" if CHECKED else "off",
        "cache folder": CACHE.writable_folder()
        or f"none can be written: {', '.join(map(str, CACHE.folders))}",
        "devices": ", ".join(place.name for place in (CPU, *found.gpus)),
    }
    if not found.gpus:
        facts["no GPU because"] = found.why_none
    return "\n".join(f"{name:17}{fact}" for name, fact in facts.items())
