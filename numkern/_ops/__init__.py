"""The public ops: one module for each family, with its signatures, checks and derivative rules."""
