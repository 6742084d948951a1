"""The ops inside users' `@njit` code."""
