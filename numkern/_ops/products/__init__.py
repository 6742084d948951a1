"""How log_matmul and chain_logsumexp put their kernels together, on either device's arrays."""
