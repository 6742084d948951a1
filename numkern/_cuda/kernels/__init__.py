"""The kernels that only a GPU has: its scans and its sort."""
