"""How wide a vector is on the processor that Numba compiles for."""

from __future__ import annotations

import numpy as np
from numba.core import codegen, config


def _register_bytes() -> int:
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return 64
    return 32 if "+avx" in enabled else 16


REGISTER_BYTES = _register_bytes()

# A vector spans several registers: their independent chains hide a polynomial's latency.
VECTOR_BYTES = min(4 * REGISTER_BYTES, 128)


def lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize
