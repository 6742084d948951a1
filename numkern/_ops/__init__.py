"""What a user can name: each public op or class, with its signature, docstring, checks and declaration."""
