"""The maths of lazy matrices."""
