"""Building footprints: data sets, edges, loss, metrics and polygons."""
