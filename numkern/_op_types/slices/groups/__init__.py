"""Ops on slices, run on groups of any sizes."""
