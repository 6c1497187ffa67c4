"""Writes polygons as a GeoPackage layer or as GeoJSON."""

import contextlib
import io
import json
import pickle
import re
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS

from dem_jax._internal.atomic_write import OutputTransaction
from dem_jax.errors import InputError
from dem_jax.geo.readers.vector import LAYER_NAME, PYOGRIO_ERRORS
from dem_jax.geo.writers import geopackage

PolygonBatch = tuple[np.ndarray, dict[str, np.ndarray]]  # polygons, and their fields
PolygonWriter = Callable[[Iterable[PolygonBatch], Callable[[], dict[str, str]]], int]

_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON", ".json": "GeoJSON"}
_GEOPACKAGE_OPTIONS = {"VERSION": "1.2"}  # GDAL 3.6, and the QGIS that is built on it, warn of later ones
_GEOJSON_OPTIONS = {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}


@contextlib.contextmanager
def _link_with_safe_name(temporary_path: Path) -> Iterator[Path]:
    """Yield another name for a file, because pyogrio parses a path as a URL: it opens `b.json` for `a!b.json`."""
    if re.fullmatch(r"[\w .:/\\-]+", str(temporary_path)):
        yield temporary_path
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(temporary_path.parent)
        safe_path = link / f"plain{temporary_path.suffix}"
        if temporary_path.exists():
            temporary_path.rename(safe_path)
        yield safe_path
        safe_path.rename(temporary_path)


@contextlib.contextmanager
def _open_for_writing(temporary_path: Path) -> Iterator[Path]:
    with _link_with_safe_name(temporary_path) as path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        try:
            yield path
        except PYOGRIO_ERRORS as error:
            raise OSError(
                None, f"is the disk full? GDAL says: {textwrap.shorten(str(error), 160)}", temporary_path
            ) from error


def _write_batch(target: Path | io.BytesIO, batch: PolygonBatch, crs: CRS | None, **options: Any) -> None:
    polygons, fields = batch
    pyogrio.raw.write(
        target, shapely.to_wkb(polygons), list(fields.values()), list(fields), layer=LAYER_NAME,
        geometry_type="Polygon", crs=crs.to_wkt() if crs else None, **options,
    )  # fmt: skip


def _write_geopackage(
    temporary_path: Path, batches: Iterable[PolygonBatch], crs: CRS | None, tags: dict[str, str]
) -> int:
    count = 0
    for index, batch in enumerate(batches):
        with _open_for_writing(temporary_path) as path:
            creation_options = {"dataset_options": _GEOPACKAGE_OPTIONS, "layer_metadata": tags or None}
            _write_batch(path, batch, crs, driver="GPKG", **({"append": True} if index else creation_options))
        count += len(batch[0])
    with _open_for_writing(temporary_path) as path:
        layer_info = pyogrio.read_info(path, LAYER_NAME, force_feature_count=True)
    # The index is written last, and GDAL does not report its failure.
    if layer_info["features"] != count or not layer_info["capabilities"]["fast_spatial_filter"]:
        raise OSError(None, "it came out incomplete; is the disk full?", temporary_path)
    return count


def _convert_to_features(batch: PolygonBatch, crs: CRS | None) -> list[Any]:
    """Return GeoJSON features in WGS84. GDAL cannot append to such a file, so each batch passes through memory."""
    buffer = io.BytesIO()
    _write_batch(buffer, batch, crs, driver="GeoJSON", layer_options=_GEOJSON_OPTIONS)
    return list(json.loads(buffer.getvalue())["features"])


def _write_geojson(temporary_path: Path, batches: Iterable[PolygonBatch], crs: CRS | None, tags: dict[str, str]) -> int:
    count = 0
    description = "; ".join(f"{key}={value}" for key, value in tags.items())
    with temporary_path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "name": "{LAYER_NAME}", ')
        file.write(f'"description": {json.dumps(description)}, "features": [')
        for batch in batches:
            for feature in _convert_to_features(batch, crs):
                file.write(f"{',' if count else ''}\n{json.dumps(feature)}")
                count += 1
        file.write("\n]}\n")
    return count


def _spool_batches(batches: Iterable[PolygonBatch], file: IO[bytes]) -> Iterator[PolygonBatch]:
    """Write all `batches` to `file`, and return an iterator that reads them back."""
    batch_count = 0
    for batch in batches:
        pickle.dump(tuple(batch), file)
        batch_count += 1
    file.seek(0)
    return (pickle.load(file) for _ in range(batch_count))


def _check_wgs84(crs: CRS | None) -> None:
    """Raise `InputError` unless GDAL can convert an empty layer from `crs` to WGS84."""
    if not crs:
        raise InputError("GeoJSON is in WGS84, but the image has no coordinate system; write a .gpkg")
    try:
        with warnings.catch_warnings(action="ignore"):
            _convert_to_features((np.array([], object), {}), crs)
    except PYOGRIO_ERRORS:
        raise InputError("GeoJSON is in WGS84, to which the image's CRS does not convert; write a .gpkg") from None


def reserve_polygon_file(transaction: OutputTransaction, path: Path, crs: CRS | None) -> PolygonWriter:
    """Check and reserve a vector file, and return `write(batches, get_tags)` for its layer `buildings`.

    That function calls `get_tags` after the last batch, and returns the polygon count.
    A GeoPackage keeps its other layers. GeoJSON is written in WGS84.
    """
    driver = _DRIVERS.get(path.suffix.lower())
    if not driver:
        raise InputError(f"{path}: the output must end in .gpkg or .geojson")
    if driver == "GeoJSON":
        _check_wgs84(crs)
    temporary_path = transaction.reserve_file(path, sidecars=geopackage.SIDECAR_PATTERNS if driver == "GPKG" else ())
    if driver == "GPKG" and path.exists():
        with geopackage.lock_exclusively(path):
            pass  # Only a check. `write` holds the lock from the copy until the commit.

    def write(batches: Iterable[PolygonBatch], get_tags: Callable[[], dict[str, str]]) -> int:
        with tempfile.TemporaryFile(dir=temporary_path.parent) as spool:
            batches = _spool_batches(batches, spool)
            if driver == "GeoJSON":
                return _write_geojson(temporary_path, batches, crs, get_tags())
            if path.exists():
                geopackage.copy_database(
                    transaction.stack.enter_context(geopackage.lock_exclusively(path)), temporary_path
                )
            return _write_geopackage(temporary_path, batches, crs, get_tags())

    return write
