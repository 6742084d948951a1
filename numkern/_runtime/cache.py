"""Compiled code on disk.

Numba's own cache misses edits to other files, cannot hold code specialised by a closure, fails where
nothing is writable and shares one index between racing processes. Here each piece of code has its own
file, replaced atomically and stamped with a digest of all the sources that could have shaped it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path

import llvmlite
import numba
import numpy as np

from .keys import SHARED_FOLDERS, digest
from .numba_internals import personal_cache_folder

_PACKAGE = Path(__file__).resolve().parent.parent
_SEAL_BYTES = hashlib.sha256().digest_size


def _draft_in(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}.tmp"


class Cache:
    """The code of the back end in the folder `back_end`, for the machine or toolkit `target`."""

    def __init__(self, back_end: str, target: object) -> None:
        sources = [
            path
            for folder in (*SHARED_FOLDERS, back_end)
            for path in sorted((_PACKAGE / folder).rglob("*.py"))
        ]
        self.stamp = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).digest()
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        name = f"numkern{back_end}-{digest(versions, target, repr(numba.config.OPT))}"
        shared = f"{name}-{digest(str(_PACKAGE))}"  # several installs may use one folder
        # Where to look, in order. Code is saved in the first that can be written.
        if numba.config.CACHE_DIR:
            self.folders = [Path(numba.config.CACHE_DIR, shared)]
        else:
            self.folders = [_PACKAGE / "__pycache__" / name]
            if personal := personal_cache_folder():
                self.folders.append(Path(personal, shared))

    def writable_folder(self) -> Path | None:
        """Where `save` will put code, if anywhere."""
        for folder in self.folders:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                # Not `tempfile`, which on Windows may answer a refusal by trying other names for hours.
                (probe := _draft_in(folder)).touch()
                probe.unlink()
                return folder
        return None

    def _seal(self, body: bytes) -> bytes:
        return hashlib.sha256(self.stamp + body).digest()

    def load(self, name: str) -> bytes | None:
        """What was saved under `name`, or None if it is missing, stale or damaged."""
        for folder in self.folders:
            with contextlib.suppress(OSError):
                content = (folder / name).read_bytes()
                seal, body = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
                if seal == self._seal(body):
                    return body
        return None

    def save(self, name: str, body: bytes) -> None:
        """Save if possible: with no writable folder, the next process compiles again."""
        for folder in self.folders:
            draft = _draft_in(folder)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self._seal(body) + body)
                os.replace(draft, folder / name)
                return
            except OSError:
                with contextlib.suppress(OSError):
                    draft.unlink()
