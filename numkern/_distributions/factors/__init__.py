"""A covariance in factored form (full, diagonal or low-rank), and the linear algebra that it needs."""
