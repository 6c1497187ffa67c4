"""Rasters, grids and vectors. This package does not import JAX."""
