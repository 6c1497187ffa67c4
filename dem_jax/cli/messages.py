"""Rewrites the library's messages, which name Python keywords, to name the command line's flags."""

import re

# A keyword in backticks with an equals sign and an optional value: `src_crs=`, `src_nodata='none'`, `overwrite=True`.
_KEYWORD = re.compile(r"`([a-z][a-z_]*)=([^`]*)`")


def _format_flag(match: re.Match[str]) -> str:
    keyword, value = match.groups()
    flag = "--" + keyword.replace("_", "-")
    if value in ("", "True"):
        return flag
    is_list = value.startswith("[")
    return f"{flag} {value[1:-1].replace(' ', '') if is_list else value.strip("'")}"


def replace_keywords_with_flags(message: str) -> str:
    """Return `message` with each keyword argument written as its flag.

    >>> replace_keywords_with_flags("pass `src_nodata='none'`, `building_codes=[1, 255]` or `overwrite=True`")
    'pass --src-nodata none, --building-codes 1,255 or --overwrite'
    """
    return _KEYWORD.sub(_format_flag, message)
