"""Runs formulas and kernels over arrays of any layout."""
