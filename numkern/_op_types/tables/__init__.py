"""Ops that look up the rows of a table by index."""
