"""`python -m numkern check`. It sits above the public API, and its cases also feed tests and benchmarks."""
