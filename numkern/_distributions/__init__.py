"""The two Gaussians and their KL. The algebra is written once, on the arrays of either device."""
