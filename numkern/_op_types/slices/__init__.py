"""Ops that reduce, normalise or scan the slices of an array along some of its axes."""
