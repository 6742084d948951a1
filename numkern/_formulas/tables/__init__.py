"""Kernels on the rows of tables, and on the indices that pick them."""
