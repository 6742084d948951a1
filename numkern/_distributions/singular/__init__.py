"""Covariances that are singular: how one is recognised, and its support, densities and roots."""
