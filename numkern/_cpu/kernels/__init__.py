"""The kernels that only the CPU has: its scans, its sort, its tiled products and complex numbers."""
