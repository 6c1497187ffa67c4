"""Builds one VRT from adjacent tiles, or reports why they are incompatible."""

import xml.etree.ElementTree as ET
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing import crs, units
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers import vrt
from dem_jax.windows import Window

# World files and text headers round their coordinates.
_ALIGNMENT_TOLERANCE_CELLS = 0.05
# Two rasters that overlap by a larger fraction of their area are layers of one tile.
_MAX_OVERLAP_FRACTION = 0.9


@dataclass(frozen=True)
class SourceTile:
    """The metadata of one raster in a mosaic, which lets its dataset be closed."""

    name: str
    grid: Grid
    dtype: str
    nodata: float | None
    has_mask: bool
    descriptions: tuple[str | None, ...]
    unit_names: tuple[str | None, ...]
    properties: dict[str, Any]  # must be equal for all tiles; error messages show the keys

    @classmethod
    def from_dataset(cls, dataset: DatasetReader, grid: Grid) -> "SourceTile":
        """Read the metadata of `dataset`, whose resolved georeferencing is `grid`."""
        interpretations = [
            ColorInterp.undefined if interpretation == ColorInterp.gray else interpretation
            for interpretation in dataset.colorinterp
        ]
        properties = {
            "bands": interpretations,
            "band names": dataset.descriptions if dataset.count > 1 else None,
            "data type": dataset.dtypes if dataset.count > 1 else None,  # heights may mix types; colours may not
            "palette": dataset.colormap(1) if interpretations[0] == ColorInterp.palette else {},
            "unit": [units.parse_length_unit(unit) or unit or grid.meters_per_map_unit for unit in dataset.units],
            "scale": dataset.scales,
            "offset": dataset.offsets,
            "value for white": dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE"),
        }
        has_mask = MaskFlags.all_valid not in dataset.mask_flag_enums[0]
        dtype = dataset.dtypes[0]
        return cls(dataset.name, grid, dtype, dataset.nodata, has_mask, dataset.descriptions, dataset.units, properties)


def _create_mismatch_error(first: SourceTile, second: SourceTile, reason: str) -> InputError:
    return InputError(f"{first.name} and {second.name} are not tiles of one raster: {reason}")


def _unwrap_longitudes(tiles: Sequence[SourceTile]) -> Sequence[SourceTile]:
    """Shift tiles by multiples of 360 degrees to minimize their extent, across the antimeridian or Greenwich."""
    west_edges = np.array([tile.grid.bounds[0] for tile in tiles])
    centers = np.array([tile.grid.center_x for tile in tiles])
    candidate_shifts = [np.zeros(len(tiles)), -360 * (centers // 360), -360 * ((centers + 180) // 360)]
    shifts = min(candidate_shifts, key=lambda shift: round(np.ptp(west_edges + shift), 3))
    return [replace(tile, grid=tile.grid.translate_x(shift)) for tile, shift in zip(tiles, shifts, strict=True)]


def _get_tile_window(tile: SourceTile, first: SourceTile) -> Window:
    """Return the window of `tile` on the grid of `first`, or raise `InputError` if the two are incompatible."""
    if not tile.grid.is_georeferenced:
        raise InputError(f"{tile.name} has no place on the map, so it cannot be joined to other tiles")
    if not crs.are_equivalent(tile.grid.crs, first.grid.crs):
        raise _create_mismatch_error(first, tile, "they differ in their CRS")
    differences = [key for key, value in tile.properties.items() if value != first.properties[key]]
    if differences:
        raise _create_mismatch_error(first, tile, f"they differ in their {differences[0]}")
    corners = np.array([[0, tile.grid.shape[0], 0], [0, 0, tile.grid.shape[1]]])
    shifts = first.grid.to_cells(*tile.grid.to_map(*corners)) - corners
    if np.ptp(shifts, axis=1).max() > _ALIGNMENT_TOLERANCE_CELLS:
        raise _create_mismatch_error(first, tile, "they differ in their cell size")
    if np.abs(shifts - shifts.round()).max() > _ALIGNMENT_TOLERANCE_CELLS:
        raise _create_mismatch_error(first, tile, "their cells do not line up")
    return Window(round(shifts[0, 0]), round(shifts[1, 0]), *tile.grid.shape)


def _check_no_duplicate_coverage(tiles: Sequence[SourceTile], windows: Sequence[Window]) -> None:
    boxes = np.array([shapely.box(col, row, col + width, row + height) for row, col, height, width in windows])
    for i, j in shapely.STRtree(boxes).query(boxes).T:
        if i < j and (boxes[i] & boxes[j]).area > _MAX_OVERLAP_FRACTION * max(boxes[i].area, boxes[j].area):
            raise _create_mismatch_error(tiles[i], tiles[j], "they cover the same ground; name the one to use")


def _add_band(root: ET.Element, index: int, tiles: Sequence[SourceTile], nodata: float | None) -> ET.Element:
    first = tiles[0]
    properties = first.properties
    band = vrt.add_band(root, index + 1, np.result_type(*{tile.dtype for tile in tiles}).name, NoDataValue=nodata)
    vrt.add_children(band, Description=first.descriptions[index], ColorInterp=properties["bands"][index].name)
    vrt.add_children(
        band, UnitType=first.unit_names[index], Scale=properties["scale"][index], Offset=properties["offset"][index]
    )
    if properties["palette"]:
        table = ET.SubElement(band, "ColorTable")
        for colour in properties["palette"].values():
            ET.SubElement(table, "Entry", {f"c{number}": str(value) for number, value in enumerate(colour, 1)})
    return band


def build_vrt(tiles: Sequence[SourceTile]) -> str:
    """Return the XML of a VRT over `tiles`. Gaps are nodata, and nodata never overwrites another tile's cells."""
    tiles = _unwrap_longitudes(tiles) if tiles[0].grid.is_geographic else tiles
    first = tiles[0]
    windows = [_get_tile_window(tile, first) for tile in tiles]
    _check_no_duplicate_coverage(tiles, windows)
    top = min(window.row for window in windows)
    left = min(window.col for window in windows)
    windows = [window._replace(row=window.row - top, col=window.col - left) for window in windows]
    height = max(window.row + window.height for window in windows)
    width = max(window.col + window.width for window in windows)

    root = vrt.create_dataset(first.grid.get_subgrid(Window(top, left, height, width)))
    min_is_white = first.properties["value for white"]
    if min_is_white:
        vrt.add_tags(root, {"MINISWHITE": min_is_white}, domain="IMAGE_STRUCTURE")
    nodata = first.nodata if all(str(tile.nodata) == str(first.nodata) for tile in tiles) else None
    mask = ET.Element("VRTRasterBand", dataType="Byte")
    for index, interpretation in enumerate(first.properties["bands"]):
        band = _add_band(root, index, tiles, nodata)
        for tile, window in zip(tiles, windows, strict=True):
            mask_options: dict[str, Any] = {}
            if tile.has_mask:
                mask_options["UseMaskBand"] = "true"
            elif "float" in tile.dtype:
                mask_options["NODATA"] = "nan"
            vrt.add_source(band, "ComplexSource", tile.name, window, SourceBand=index + 1, **mask_options)
            if interpretation != ColorInterp.alpha:
                vrt.add_source(mask, "ComplexSource", tile.name, window, SourceBand=f"mask,{index + 1}", NODATA=0)
    if nodata is None:
        ET.SubElement(root, "MaskBand").append(mask)
    return ET.tostring(root, "unicode")
