"""Builds the XML elements of GDAL's VRT format, for source tiles and for output mosaics."""

import xml.etree.ElementTree as ET
from collections.abc import Mapping
from typing import Any

from rasterio.dtypes import dtype_rev, typename_fwd

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.windows import Window


def add_children(parent: ET.Element, **children: Any) -> None:
    """Add a text element to `parent` for each of `children` that is not None."""
    for tag, value in children.items():
        if value is not None:
            ET.SubElement(parent, tag).text = str(value)


def create_dataset(grid: Grid) -> ET.Element:
    """Return a `VRTDataset` element with the size and the georeferencing of `grid`."""
    root = ET.Element("VRTDataset", rasterXSize=str(grid.shape[1]), rasterYSize=str(grid.shape[0]))
    add_children(root, SRS=grid.crs.to_wkt(version="WKT2_2019") if grid.crs else None)
    add_children(root, GeoTransform=", ".join(str(float(value)) for value in grid.transform.to_gdal()))
    return root


def add_tags(root: ET.Element, tags: Mapping[str, str], **attributes: Any) -> None:
    """Add a `Metadata` element with `tags` to `root`. `attributes` may name its domain."""
    metadata = ET.SubElement(root, "Metadata", **attributes)
    for key, value in tags.items():
        ET.SubElement(metadata, "MDI", key=key).text = value


def add_band(root: ET.Element, number: int, dtype: str, **children: Any) -> ET.Element:
    """Add a `VRTRasterBand` element to `root`, and return it. `number` starts at 1."""
    band = ET.SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[dtype]], band=str(number))
    add_children(band, **children)
    return band


def add_source(band: ET.Element, tag: str, name: str, window: Window, relative: bool = False, **children: Any) -> None:
    """Add a source element of type `tag`, which maps all of the raster `name` to `window` of `band`."""
    source = ET.SubElement(band, tag)
    size = {"xSize": str(window.width), "ySize": str(window.height)}
    ET.SubElement(source, "SourceFilename", relativeToVRT=str(int(relative))).text = name
    add_children(source, **children)
    ET.SubElement(source, "SrcRect", size, xOff="0", yOff="0")
    ET.SubElement(source, "DstRect", size, xOff=str(window.col), yOff=str(window.row))
