"""The CUDA back end: one module of `@cuda.jit` kernels for each op family, named as on the CPU."""
