"""What NVIDIA's driver itself sees, to tell a machine without a GPU from an install that cannot use one."""

from __future__ import annotations

import ctypes
import sys


def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
