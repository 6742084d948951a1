"""Run a kernel's stages over arrays of any layout, a cache-sized tile at a time.

A tile is a few slices by a stretch of their length. Its *lines* are contiguous and are what vectors
run over: either each line is a slice (horizontal), or it holds one entry of each slice (vertical).
Operands that are not laid out that way, or have another dtype, pass through a small buffer, so each
stage is compiled once for a precision and a direction.

Seen as a matrix with a slice in each row, the work is cut into *row tiles*, and each of those into
*column tiles* along the slices.
"""
