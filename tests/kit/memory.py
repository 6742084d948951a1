"""How much memory a call takes."""

import gc
import tracemalloc


def kept_and_peak_bytes(call):
    """What Python and NumPy allocated during `call()` and still hold after it, and the most at any time."""
    tracemalloc.start()
    try:
        call()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
