"""The CUDA back end, which compiles the same formulas for a GPU and launches them through CuPy."""
