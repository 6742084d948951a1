"""The three Gaussian classes and their KL, written once for the arrays of either device."""
