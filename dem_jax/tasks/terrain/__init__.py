"""Elevation super-resolution: degradation, loss, metrics and upscaling."""
