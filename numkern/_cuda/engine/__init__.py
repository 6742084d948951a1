"""Runs formulas on a GPU over arrays of any layout: on slices, on rows and on matrices."""
