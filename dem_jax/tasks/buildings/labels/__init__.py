"""Building labels from masks and polygons."""
