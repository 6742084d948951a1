"""What the processor that Numba compiles for can do: how wide its vectors are, and whether it has FMA."""

from __future__ import annotations

import numpy as np
from numba import config

from .._runtime.numba_internals import host_features, processor

_FEATURES = (host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16

# Only old x86 processors lack it. There LLVM would call a library for each lane.
HAS_FMA = not processor[0].startswith("x86") or not {"+fma", "+avx512f"}.isdisjoint(_FEATURES)

# A vector spans several registers: their independent chains hide a polynomial's latency.
VECTOR_BYTES = min(4 * REGISTER_BYTES, 128)


def lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize
