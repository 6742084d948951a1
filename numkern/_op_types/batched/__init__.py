"""Ops on batches of matrices, which broadcast as in a generalised ufunc."""
