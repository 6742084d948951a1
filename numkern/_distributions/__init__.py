"""The three Gaussian classes and their KL divergence, for the arrays of either device."""
