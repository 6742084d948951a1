"""The only calls into numba-cuda and CuPy."""
