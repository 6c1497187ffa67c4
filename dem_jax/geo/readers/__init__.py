"""Readers of rasters, DataArrays and vector files."""
