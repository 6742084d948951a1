"""New Gaussians from old ones: `marginal`, `condition`, `transform` and `observe`."""
