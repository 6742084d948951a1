"""The maths, written once for every device."""
