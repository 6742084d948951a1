"""asv benchmarks. A peer or a GPU that is not there is skipped."""
