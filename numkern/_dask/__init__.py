"""`numkern.dask`: graphs whose tasks run numkern's own kernels on blocks, and merge their results."""
