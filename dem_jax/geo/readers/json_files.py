"""Tells the kinds of JSON file in a data set apart."""

import functools
import json
from pathlib import Path
from typing import Any, Literal

from dem_jax.errors import InputError


@functools.lru_cache(2)
def _read_json_cached(path: Path, mtime_ns: int) -> Any:
    try:
        return json.loads(path.read_text("utf-8-sig", "replace"), strict=False)
    except ValueError as error:
        raise InputError(f"cannot read {path}: it is not valid JSON in UTF-8 ({error})") from None


def read_json(path: Path) -> Any:
    """Return the parsed file. The result is cached, so it must not be modified."""
    return _read_json_cached(path, path.stat().st_mtime_ns)


def identify_json(path: Path) -> Literal["coco", "features", "metadata"]:
    """Return whether a JSON file holds COCO annotations, features that GDAL reads, or neither."""
    content = read_json(path)
    if not isinstance(content, dict) or "stac_version" in content:
        return "metadata"
    if "images" in content and "annotations" in content:
        return "coco"
    return "features" if content.keys() & {"features", "geometry", "coordinates", "geometries"} else "metadata"
