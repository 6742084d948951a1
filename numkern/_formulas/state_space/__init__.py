"""State-space models: a Kalman filter on roots of covariances, its smoother and its derivatives."""
