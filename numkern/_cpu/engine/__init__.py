"""Runs formulas on the CPU over arrays of any layout: on slices, on runs, on rows and on matrices."""
