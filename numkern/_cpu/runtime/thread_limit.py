"""How many threads a call may use: what Numba, OpenMP's variable and threadpoolctl allow."""

from __future__ import annotations

import contextlib
import os

from numkern._runtime.numba_internals import thread_setting

from .pool import MOST_THREADS


def _from_environment() -> int:
    """As with OpenBLAS, the library's own variable outranks OpenMP's, which may be a list."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return (
        MOST_THREADS
        if "NUMBA_NUM_THREADS" in os.environ or not first.isdecimal()
        else int(first) or MOST_THREADS
    )


_limit = _from_environment()


def allowed_threads() -> int:
    return min(_limit, thread_setting(), MOST_THREADS)


with contextlib.suppress(ImportError):  # without threadpoolctl, nobody can ask through it
    from threadpoolctl import LibController, register

    @register
    class _Controller(LibController):
        user_api = internal_api = "numkern"
        # threadpoolctl finds a thread pool by a loaded library's name. Our code lives in LLVM's.
        filename_prefixes = "libllvmlite", "llvmlite"

        def get_num_threads(self) -> int:
            return _limit

        def set_num_threads(self, num_threads: int) -> None:
            global _limit
            _limit = num_threads

        def get_version(self) -> None:
            return None
