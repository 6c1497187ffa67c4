"""Checks that a DTM is the ground of a DSM."""

from collections.abc import Iterable

import numpy as np

from dem_jax.errors import InputError
from dem_jax.geo.detection import dsm as dsm_detection
from dem_jax.geo.readers.elevation import Elevation

_REMEDY = "or accept the pair with `allow_height_mismatch=True`"


def _get_vertical_datum(raster: Elevation) -> str | None:
    """Return the name of the datum of a compound CRS's vertical component, or None if the metadata names none."""
    projjson = raster.grid.crs.to_dict(projjson=True) if raster.grid.crs else {}
    if projjson.get("type") != "CompoundCRS":
        return None
    vertical = projjson["components"][1]
    name = vertical.get("source_crs", vertical).get("datum", {}).get("name", "unknown")
    return None if name.lower().startswith("unknown") else name


def check_height_pair(dsm: Elevation, dtm: Elevation, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """Raise InputError if `dsm` and `dtm` are swapped, or differ by a vertical datum or a unit.

    Args:
        blocks: Samples of the DSM and the DTM, each [H, W] in metres, in cells of `ground.CELL_SIZE_M`.
    """
    dsm_datum = _get_vertical_datum(dsm)
    dtm_datum = _get_vertical_datum(dtm)
    if dsm_datum and dtm_datum and dsm_datum != dtm_datum:
        raise InputError(
            f"dsm and dtm are on different vertical datums: {dsm.path} is on {dsm_datum}, and {dtm.path} on "
            f"{dtm_datum}; convert one with gdalwarp, {_REMEDY}"
        )
    blocks = list(blocks)
    if not blocks:
        raise InputError(f"dsm {dsm.path} and dtm {dtm.path} have no valid cell in common under the image")
    if dsm_detection.is_swapped_pair(blocks):
        raise InputError(
            f"dsm and dtm appear to be swapped: dtm {dtm.path} has buildings or trees that stand above dsm "
            f"{dsm.path}; exchange them, {_REMEDY}"
        )
    offset_m = dsm_detection.detect_ground_offset(blocks)
    if offset_m is not None:
        raise InputError(
            f"the open ground of dsm {dsm.path} is {abs(offset_m):.1f} m {'above' if offset_m > 0 else 'below'} dtm "
            f"{dtm.path}, so they differ by a vertical datum or a unit, or the DSM already holds heights above the "
            f"ground; convert one, omit dtm, {_REMEDY}"
        )
