"""Networks for DEM super-resolution."""
