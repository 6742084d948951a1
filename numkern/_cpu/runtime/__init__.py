"""The compiler, the way in from Python, threads, Ctrl-C, raw memory and bounds checks."""
