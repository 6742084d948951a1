"""How log_matmul puts its kernels together, on either device's arrays."""
