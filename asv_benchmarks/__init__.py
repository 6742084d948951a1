"""asv benchmarks. They use only numkern's public API, and skip an op, a peer or a GPU that is not there."""
