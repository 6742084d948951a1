"""`numkern.dask`: the public ops run on each block, and NumPy merges the small states that they leave."""
