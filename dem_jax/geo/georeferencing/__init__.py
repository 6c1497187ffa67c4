"""Grids, coordinate reference systems and units."""
