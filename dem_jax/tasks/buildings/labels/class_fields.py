"""Selects the building polygons by `label_filter`, and detects a class field that makes a filter necessary."""

import collections
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from dem_jax.errors import InputError
from dem_jax.geo.readers.vector import Features

_CLASS_FIELD = re.compile(
    r"(f|feature|object|sub)?_?(class|category|label|type|kind|land_?cover|land_?use)_?(name|id)?"
)
_BUILDING_VALUES = {"building", "buildings"}
# The most common values of OpenStreetMap's building key, and synonyms of "building".
_BUILDING_KINDS = _BUILDING_VALUES | {"yes", "house", "detached", "semidetached_house", "apartments", "residential"}
_BUILDING_KINDS |= {"terrace", "garage", "garages", "shed", "hut", "roof", "commercial", "retail", "industrial"}
_BUILDING_KINDS |= {"warehouse", "office", "school", "church", "barn", "farm_auxiliary", "outbuilding", "footprint"}
_OTHER_CLASS = re.compile(r"(tree|vegetation|forest|grass|road|water|car|vehicle|background|parcel|pool)s?")
_NEGATIVE_VALUES = {"", "no", "false", "0"}
_MAX_LISTED_VALUES = 6


def _normalize_value(value: Any) -> str:
    """Return a field value as lower-case text, with 1.0 equal to 1, and with null as the empty string."""
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip().lower())


def get_field_values(features: Features, field_name: str) -> list[str] | None:
    """Return the normalized values of a field, whose name may differ in letter case, or None if there is none."""
    for name, values in features.fields.items():
        if name.lower() == field_name.strip().lower():
            return list(map(_normalize_value, values))
    return None


def apply_label_filter(features: Features, label_filter: str | None, path: Path) -> np.ndarray:
    """Return the polygons that FIELD=VALUE[,VALUE...] selects. None and "none" select all."""
    if label_filter in (None, "none") or not len(features.polygons):
        return features.polygons
    field_name, _, text = str(label_filter).partition("=")
    values = get_field_values(features, field_name)
    if values is None:
        raise InputError(f"{path} has no field {field_name}; its fields are: {', '.join(features.fields) or 'none'}")
    return features.polygons[np.isin(values, list(map(_normalize_value, text.split(","))))]


def _has_other_classes(field_name: str, values: set[str]) -> bool:
    if field_name == "building":  # as in OpenStreetMap, where any value but "no" is a kind of building
        return bool(values & _NEGATIVE_VALUES) and values != {""}
    classes = values - {""}
    if classes <= _BUILDING_KINDS:
        return False
    if not _CLASS_FIELD.fullmatch(field_name):
        return bool(classes & _BUILDING_VALUES) and (field_name != "name" or any(map(_OTHER_CLASS.fullmatch, classes)))
    return len(classes) > 1 or any(map(_OTHER_CLASS.fullmatch, classes))


class ClassFieldSummary:
    """Collects the field values of a set's polygon files, because each file may hold only one of the classes."""

    def __init__(self) -> None:
        self._paths: dict[str, dict[str, Path]] = collections.defaultdict(dict)  # by field, then by value
        self._field_names: dict[str, str] = {}

    def add_features(self, features: Features, path: Path) -> None:
        for name, values in features.fields.items():
            is_text = values.dtype == object
            if is_text or name.lower() == "building" or _CLASS_FIELD.fullmatch(name.lower()):
                self._field_names.setdefault(name.lower(), name)
                for value in set(map(_normalize_value, values)):
                    self._paths[name.lower()].setdefault(value, path)

    def check_single_class(self) -> None:
        """Raise InputError if a field distinguishes buildings from other classes."""
        for key, paths in self._paths.items():
            if not _has_other_classes(key, set(paths)):
                continue
            name = self._field_names[key]
            values = sorted(
                paths, key=lambda value: (value not in _BUILDING_VALUES, value not in _BUILDING_KINDS, value)
            )
            listed = ", ".join(value or "null" for value in values[:_MAX_LISTED_VALUES])
            example = values[0] if values[0] in _BUILDING_KINDS else "VALUE"
            raise InputError(
                f"{paths[values[-1]]} has polygons that may not be buildings: the field {name} has the values {listed}"
                f"; select the buildings with `label_filter='{name}={example}'`, or all polygons with "
                "`label_filter='none'` (data.label_filter in a config)"
            )
