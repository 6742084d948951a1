"""The compiler, threads, raw memory and bounds checks."""
