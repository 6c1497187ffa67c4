"""Parses the names of height units in raster metadata."""

import re

_US_SURVEY_FOOT_M = 1200 / 3937
_METERS_BY_NAME_PATTERN = {
    "m|met(er|re)s?|mètres?|metros?|masl|mamsl|gpm": 1.0,
    r"(us|u s|survey|united states).*(ft|foot|feet)|(ft|foot|feet) ?(us|survey).*": _US_SURVEY_FOOT_M,
    r"(int(ernational|l)? )?(ft|foot|feet)( int(ernational|l)?)?": 0.3048,
    "km|kilomet(er|re)s?": 1000.0,
    "dm|decimet(er|re)s?": 0.1,
    "cm|centimet(er|re)s?": 0.01,
    "mm|millimet(er|re)s?": 0.001,
    "fath|fathoms?": 1.8288,
    "yd|yards?": 0.9144,
    "in|inch(es)?": 0.0254,
}
_DATUM_SUFFIX = re.compile(r" (above|a ?m? ?s ?l|msl|nap|ahd|nhn|n[ag]vd ?\d*|egm ?\d*)\b.*")  # as in "m a.s.l."
_UNSPECIFIED_NAMES = ("", "unknown", "unspecified", "undefined", "none", "n a")


def _normalize_name(name: str | None) -> str:
    return re.sub(r"[\W_]+", " ", (name or "").lower()).strip()


def is_unspecified(name: str | None) -> bool:
    """Return whether `name` is empty, or a placeholder such as "unknown"."""
    return _normalize_name(name) in _UNSPECIFIED_NAMES


def parse_length_unit(name: str | None) -> float | None:
    """Return the size in metres of the unit `name`, or None if the name is not recognized.

    Examples:
        >>> parse_length_unit("dm"), parse_length_unit("Meters above sea level"), parse_length_unit("kelvin")
        (0.1, 1.0, None)
    """
    normalized_name = _DATUM_SUFFIX.sub("", _normalize_name(name))
    for pattern, meters_per_unit in _METERS_BY_NAME_PATTERN.items():
        if re.fullmatch(pattern, normalized_name):
            return meters_per_unit
    return None


def get_unit_name(meters_per_unit: float) -> str:
    """Return the unit tag for a map unit, which is the metre, the US survey foot or the foot."""
    if meters_per_unit == 1:
        return "m"
    return "US survey foot" if abs(meters_per_unit - _US_SURVEY_FOOT_M) < 1e-9 else "ft"
