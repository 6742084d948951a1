"""How the ops on chains put their kernels together, on either device's arrays."""
