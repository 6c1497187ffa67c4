"""Names the cause when GDAL rejects a text grid, and rejects text that GDAL would silently read as other numbers."""

import codecs
import os
import re

from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo import gdal
from dem_jax.geo.readers import discovery

_HEAD_BYTES = 4096
_CHUNK_BYTES = 2**22
_TEXT_SUFFIXES = (".asc", ".xyz", ".csv", ".txt", ".grd", ".dem")
_ASCII_GRID_DRIVERS = ("AAIGrid", "GRASSASCIIGrid")

_NUMERIC_BYTES = b"0123456789+-.eE \t\r\n"
_PLACEHOLDERS = frozenset([b"-", b"--", b"---", b".", b"..", b"..."])
# GDAL also reads a decimal comma, and these spellings of non-finite values. It reads "-nan" and "NULL" as 0.
_VALUE = re.compile(rb"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|nan|NaN|NAN|null|-?(inf|Inf|INF)")
_HEADER_LINE = re.compile(
    rb"\s*(?P<key>(?!nan\b|inf\b|null\s)[a-z_]{2,}):?[ \t]+(?P<value>\S+)[ \t]*(?=[\r\n])", re.IGNORECASE
)
_XYZ_HEADER = re.compile(rb"\A(?:[ \t]*(?:[^-+.\d\s][^\r\n]*)?[\r\n])*")
_XYZ_SEPARATORS = bytes.maketrans(b",;\x1a", b"   ")
_POSITION_KEY = re.compile(rb"[xy]ll(corner|center)|cellsize|d[xy]")


def _read_head(name: str) -> bytes:
    if not discovery.find_local_file(name):
        return b""
    try:
        with discovery.open_binary(name) as stream:
            return stream.read(_HEAD_BYTES)
    except OSError:
        return b""


def diagnose_encoding(name: str) -> str | None:
    """Return the reason why GDAL cannot read the text file `name`, if it starts with a byte order mark."""
    head = _read_head(name)
    if head.startswith(codecs.BOM_UTF8):
        return "it starts with a byte order mark (BOM); save it as UTF-8 without one"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it is UTF-16 text with a byte order mark (BOM); save it as UTF-8 without one"
    return None


def _diagnose_failure(name: str) -> str | None:
    stem, suffix = os.path.splitext(name.removesuffix(".gz"))  # noqa: PTH122 (Path would alter GDAL's /vsi paths)
    header_cause = diagnose_encoding(f"{stem}.hdr")
    if header_cause:
        return f"in {stem}.hdr, {header_cause}"
    if suffix.lower() not in _TEXT_SUFFIXES:
        return None
    encoding_cause = diagnose_encoding(name)
    if encoding_cause is None and re.search(rb"[\"'][-+]?\d[\d.,]*[\"']", _read_head(name)):
        return "its numbers are quoted; save it without quotes"
    return encoding_cause


def open_with_diagnosis(name: str, display_name: str | None = None) -> DatasetReader:
    """Open a raster. If it is a text file that GDAL rejects for a known cause, the `InputError` names that cause."""
    try:
        return gdal.open_dataset(name, display_name)
    except InputError as error:
        cause = _diagnose_failure(name)
        if cause:
            raise InputError(f"cannot read {display_name or name}: {cause}") from error
        raise


def _check_header_line(key: bytes, value: bytes, dataset: DatasetReader) -> None:
    is_bad_position = _POSITION_KEY.fullmatch(key) and not _VALUE.fullmatch(value)
    is_ignored_nodata = key.replace(b"_", b"").startswith(b"nodata") and dataset.nodata is None
    if is_bad_position or is_ignored_nodata:
        line = b" ".join([key, value]).decode(errors="replace")
        raise InputError(
            f"{dataset.name} has the header line {line!r:.60}, which GDAL cannot read; use plain numbers, and the key "
            "NODATA_value for voids"
        )


def _count_values(text: bytes, null_tokens: set[bytes], name: str) -> int:
    """Return the number of values in `text`. Raise `InputError` if one is neither a number nor in `null_tokens`."""
    tokens = text.split()
    if text.translate(None, _NUMERIC_BYTES) or not _PLACEHOLDERS.isdisjoint(tokens):
        for token in dict.fromkeys(tokens):
            if token not in null_tokens and not _VALUE.fullmatch(token):
                raise InputError(
                    f"{name} has the value {token.decode(errors='replace')!r:.40}, which GDAL cannot read as a number; "
                    "use unquoted numbers, with spaces between them in an ASCII grid, and a number for voids"
                )
    return len(tokens)


def _check_xyz_file(dataset: DatasetReader) -> None:
    name = dataset.files[0]
    is_float = dataset.dtypes[0].startswith("float")
    with discovery.open_binary(name) as stream:
        # Comments and the column names precede the first line that starts with a number.
        text = _XYZ_HEADER.sub(b"", stream.read(_CHUNK_BYTES) + stream.readline(), count=1)
        while text:
            if not is_float and b"nan" in text.lower():
                raise InputError(f"{name} has NaN among integer heights, which GDAL reads as 0; delete those lines")
            _count_values(text.translate(_XYZ_SEPARATORS), set(), name)
            text = stream.read(_CHUNK_BYTES) + stream.readline()


def _check_ascii_grid(dataset: DatasetReader) -> None:
    name = dataset.files[0]
    null_tokens = set()
    value_count = 0
    with discovery.open_binary(name) as stream:
        text = stream.read(_CHUNK_BYTES) + stream.readline()
        header_line = _HEADER_LINE.match(text)
        while header_line:
            key = header_line["key"].lower()
            _check_header_line(key, header_line["value"], dataset)
            if key == b"null":  # the header of GRASS
                null_tokens.add(header_line["value"])
            text = text[header_line.end() :]
            header_line = _HEADER_LINE.match(text)
        while text:
            # GDAL accepts the end-of-file character of DOS, and padding.
            value_count += _count_values(text.rstrip(b"\x1a\0"), null_tokens, name)
            text = stream.read(_CHUNK_BYTES) + stream.readline()
    if value_count != dataset.height * dataset.width:
        raise InputError(
            f"{name} has {value_count:,} values, but its header describes {dataset.width:,} × {dataset.height:,} cells"
        )


def check_text_grid(dataset: DatasetReader) -> None:
    """Raise `InputError` if a local ASCII grid or XYZ file has text that is not a number. GDAL reads that as 0."""
    if dataset.driver in _ASCII_GRID_DRIVERS and discovery.find_local_file(dataset.files[0]):
        _check_ascii_grid(dataset)
    elif dataset.driver == "XYZ" and discovery.find_local_file(dataset.files[0]):
        _check_xyz_file(dataset)
