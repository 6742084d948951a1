"""Compiled code on disk.

Numba's own cache misses edits to other files, cannot hold code specialised by a closure, fails where
nothing is writable and shares one index between racing processes. Here each piece of code has its own
file, replaced atomically and stamped with a digest of all the sources that could have shaped it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.misc.appdirs import AppDirs

_SOURCES = Path(__file__).resolve().parent


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@functools.cache
def _stamp() -> bytes:
    return digest(*(path.read_bytes() for path in sorted(_SOURCES.rglob("*.py")))).encode()


@functools.cache
def folders() -> tuple[Path, ...]:
    """Where to look, in order. Code is saved in the first that can be written."""
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
    name = f"numkern-{digest(versions, cpu_target.target_context.codegen().magic_tuple(), numba.config.OPT)}"
    shared = f"{name}-{digest(_SOURCES)}"  # several installs may use one folder
    if numba.config.CACHE_DIR:
        return (Path(numba.config.CACHE_DIR, shared),)
    return _SOURCES / "__pycache__" / name, Path(AppDirs("numba", appauthor=False).user_cache_dir, shared)


def _seal(body: bytes) -> bytes:
    return hashlib.sha256(_stamp() + body).digest()


def load(name: str) -> Any:
    """What was saved under `name`, or None if it is missing, stale or damaged."""
    for folder in folders():
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            seal, body = content[:32], content[32:]
            if seal == _seal(body):
                return pickle.loads(body)
    return None


def save(name: str, payload: Any) -> None:
    """Save if possible: with no writable folder, the next process compiles again."""
    body = numba.core.serialize.dumps(payload)
    for folder in folders():
        draft = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_seal(body) + body)
            os.replace(draft, folder / name)
            return
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
