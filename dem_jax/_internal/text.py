"""Text that is safe to print, and JSON that is safe to parse."""

import unicodedata
from typing import Any

import pydantic_core

_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}  # control codes, bytes that are not UTF-8, and line breaks


def escape_unprintable(text: object) -> str:
    r"""Return `text` as one line, with control characters and undecodable bytes escaped.

    >>> print(escape_unprintable("é\x1b[31m caf\udce9.tif"))
    é\x1b[31m caf\xe9.tif
    """
    return "".join(
        ascii(character)[1:-1].replace(r"\udc", r"\x") if unicodedata.category(character) in _UNPRINTABLE else character
        for character in str(text)
    )


def format_json(value: Any) -> str:
    """Return `value` as indented JSON, with null for NaN and infinity."""
    return pydantic_core.to_json(value, indent=1, inf_nan_mode="null").decode() + "\n"
