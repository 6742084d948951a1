"""The linear algebra of one Gaussian."""
