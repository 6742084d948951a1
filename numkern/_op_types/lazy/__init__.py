"""Ops on lazy matrices: the op's own stages, run on one block of whole slices after another.

A lazy matrix makes each block's *tile* from its parts, and takes the tile's cotangent back to them.
"""
