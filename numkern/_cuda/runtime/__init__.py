"""The only calls into numba-cuda, CuPy and the driver."""
