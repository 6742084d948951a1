"""Proof that building a Dask graph computes nothing."""

import dask


def _refuse(*args, **options):
    raise AssertionError("something was computed while the graph was built")


def nothing_computed():
    """A context in which only a scheduler that is asked for by name will compute."""
    return dask.config.set(scheduler=_refuse)
