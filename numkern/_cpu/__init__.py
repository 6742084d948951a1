"""The CPU back end: one module of `@njit` kernels for each op family."""
