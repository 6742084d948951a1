"""Products of matrices in log space."""
