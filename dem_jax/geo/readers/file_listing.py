"""Lists the data files in a directory, without sidecar files, caches and run directories."""

import os
import re
from collections.abc import Collection
from pathlib import Path

RASTER_SUFFIXES = {".tif", ".tiff", ".vrt", ".hgt", ".asc", ".bil", ".img", ".dem", ".dt1", ".dt2", ".flt", ".jp2"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg"}
VECTOR_SUFFIXES = {".geojson", ".json", ".gpkg", ".shp", ".fgb"}

# A run directory has config.json and at least one of these entries.
_RUN_DIRECTORY_ENTRIES = {".lock", "data.json", "checkpoints", "metrics.jsonl", "model.safetensors"}
# Suffixes of the quality layers of ASTER, AW3D30, Copernicus, TanDEM-X, NASADEM, ArcticDEM and Planet products.
_PRODUCER_LAYER = re.compile(r".+_(num|msk|stk|edm|flm|hem|wbm|swb|ql|matchtag|datamask|bitmask|udm2?)", re.IGNORECASE)
# These words also occur in site names, such as north_slope, so they count only beside the raster that they describe.
_DERIVED_LAYER = re.compile(
    r"(?P<stem>.+?)[_.-](hillshade|shade|slope|aspect|mask|count|mad|err|error|std|stddev|sigma|uncertainty|quality|qa"
    r"|browse|preview|thumbnail|amp|am2|com|cov|lsm)",
    re.IGNORECASE,
)


def _identify_output_directory(entry_names: Collection[str]) -> str | None:
    if "cache.json" in entry_names:
        return "dem-jax cache"
    if "config.json" in entry_names and _RUN_DIRECTORY_ENTRIES.intersection(entry_names):
        return "dem-jax run directory"
    return None


def walk_directory(directory: Path, suffixes: Collection[str]) -> tuple[list[Path], dict[Path, str]]:
    """List the files below `directory` that have one of `suffixes`, in any letter case. Hidden entries are ignored.

    Returns:
        The sorted files, and the kind of each cache or run directory below `directory`, which is not entered.
    """
    paths: list[Path] = []
    output_directories: dict[Path, str] = {}
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        kind = _identify_output_directory({*directory_names, *file_names})
        if kind and Path(parent) != directory:
            output_directories[Path(parent)] = kind
            directory_names.clear()
            continue
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(path for path in paths if path.suffix.lower() in suffixes), output_directories


def list_data_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files of `walk_directory`."""
    return walk_directory(directory, suffixes)[0]


def find_quality_layers(paths: Collection[Path]) -> set[Path]:
    """Return those of `paths` whose names mark them as quality or derived layers of another raster.

    Examples:
        >>> names = ["a_dem.tif", "a_num.tif", "a_slope.tif", "north_slope.tif"]
        >>> sorted(path.name for path in find_quality_layers(list(map(Path, names))))
        ['a_num.tif', 'a_slope.tif']
    """
    stems = {(path.parent, path.stem.lower()) for path in paths}

    def is_quality_layer(path: Path) -> bool:
        if _PRODUCER_LAYER.fullmatch(path.stem):
            return True
        match = _DERIVED_LAYER.fullmatch(path.stem)
        if not match:
            return False
        return any((path.parent, match["stem"].lower() + suffix) in stems for suffix in ("", "_dem", "_dsm", "_dtm"))

    return set(filter(is_quality_layer, paths))
