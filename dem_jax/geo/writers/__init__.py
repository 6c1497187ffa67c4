"""Writers of GeoTIFF, VRT and vector files."""
