"""Sweeps along a chain of discrete states, for one sequence."""
