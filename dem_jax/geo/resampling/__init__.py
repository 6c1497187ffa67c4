"""Resampling kernels, warping and nodata filling."""
