"""How each kind of op is declared and run: on slices, on tables, and on batches of matrices."""
