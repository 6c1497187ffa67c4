"""Finds the rasters in a directory or an archive, and the files on disk behind GDAL's names."""

import contextlib
import gzip
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, cast

from dem_jax.errors import InputError
from dem_jax.geo.readers.file_listing import IMAGE_SUFFIXES, RASTER_SUFFIXES, find_quality_layers, list_data_files

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_ARCHIVE_SUFFIXES = {".zip", ".gz", ".tar", ".tgz"}
_GRID_SUFFIXES = RASTER_SUFFIXES - {".vrt"} | {
    ".nc",
    ".grd",
    ".bsq",
    ".bip",
    ".dt0",
    ".sdat",
    ".bt",
    ".bag",
    ".ers",
    ".rst",
}
# The first group that occurs in a directory gives its tiles. Later groups are then indexes, previews or metadata.
_SUFFIX_GROUPS = (_GRID_SUFFIXES, {".vrt"}, {".xyz"}, IMAGE_SUFFIXES)
# Hidden files, and the resource forks that macOS adds to an archive.
_HIDDEN_MEMBER = re.compile(r"/(__MACOSX/|\.[^/]*$)", re.IGNORECASE)
_MAX_VERIFIED_BYTES = 2**28  # the maximum total size of archives whose checksums are verified
_ARCINFO_HEADER = "hdr.adf"  # identifies the directory of an ArcInfo grid
_ARCHIVE_PREFIX = re.compile(r"(/vsi(zip|gzip|tar)/\{?)+")


def list_rasters(path: str) -> list[str]:
    """Return the GDAL names of the tiles in the directory or archive `path`, or `[path]` for any other name."""
    local_path = Path(path)
    if local_path.is_dir() and local_path.suffix != ".zarr":
        files = list_data_files(local_path, _ARCHIVE_SUFFIXES.union(*_SUFFIX_GROUPS, {".adf"}))
    elif local_path.is_file() and local_path.suffix.lower() in _ARCHIVE_SUFFIXES:
        files = [local_path]
    else:
        return [path]
    archives = [file for file in files if file.suffix.lower() in _ARCHIVE_SUFFIXES and file.exists()]
    verify = sum(file.stat().st_size for file in archives) <= _MAX_VERIFIED_BYTES
    names = [name for file in files for name in _list_members(file, verify)]
    if len(names) == 1 and local_path.is_file():
        return names
    names = [name for name in names if not _HIDDEN_MEMBER.search(name)]
    quality_layers = find_quality_layers(list(map(Path, names)))
    names = [name for name in names if Path(name) not in quality_layers]
    for suffixes in _SUFFIX_GROUPS:
        tiles = [name for name in names if _get_suffix(name) in suffixes or name.lower().endswith(_ARCINFO_HEADER)]
        if tiles:
            return tiles
    raise InputError(f"{path} holds no raster with a known suffix, such as .tif, .hgt or .asc")


def _get_suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _list_members(file: Path, verify: bool) -> list[str]:
    """Return the GDAL names of the members of the archive `file`, or its own name if it is not an archive."""
    try:
        if verify:
            _verify_checksums(file)
        if file.name.lower().endswith(_TAR_SUFFIXES):
            with tarfile.open(file) as tar:
                names = [f"/vsitar/{file}/{PurePosixPath(member.name)}" for member in tar if member.isfile()]
        elif file.suffix.lower() == ".zip":
            names = list(_read_member_sizes(file))
        else:
            names = [str(file)]
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise InputError(f"cannot read {file}: the archive is damaged or cut short") from error
    return [f"/vsigzip/{name}" if name.lower().endswith(".gz") else name for name in sorted(names)]


def _verify_checksums(file: Path) -> None:
    """Test an archive's checksums. GDAL does not, and would read damaged bytes as heights."""
    if file.suffix.lower() in (".gz", ".tgz"):
        with gzip.open(file) as stream:
            while stream.read(2**22):
                pass
    elif file.suffix.lower() == ".zip":
        # Python lacks Deflate64, which GDAL reads, and GDAL itself reports a password.
        with zipfile.ZipFile(file) as archive, contextlib.suppress(NotImplementedError, RuntimeError):
            if archive.testzip():
                raise zipfile.BadZipFile


def _read_member_sizes(file: Path) -> dict[str, int]:
    with zipfile.ZipFile(file) as archive:
        return {f"/vsizip/{file}/{member.filename}": member.file_size for member in archive.infolist()}


def find_local_file(name: str) -> Path | None:
    """Return the file on disk for the GDAL name `name`, which may be its archive, or None if there is none."""
    prefix = _ARCHIVE_PREFIX.match(name)
    path = Path(name[prefix.end() :].split("}/")[0] if prefix else name)
    with contextlib.suppress(OSError):  # raised if `name` is too long for a path, as the XML of a VRT is
        return next((file.absolute() for file in [path, *(path.parents if prefix else [])] if file.is_file()), None)
    return None


def get_file_size(name: str) -> int | None:
    """Return the uncompressed size in bytes of a file on disk or in a zip archive, or None for any other name."""
    file = find_local_file(name)
    if file and name.startswith("/vsizip/"):
        return _read_member_sizes(file).get(name)
    return file.stat().st_size if file and not name.startswith("/vsi") else None


@contextlib.contextmanager
def open_binary(name: str) -> Iterator[IO[bytes]]:
    """Open the GDAL name of a local file, which may be compressed or in an archive.

    Raises:
        OSError: If there is no such file.
    """
    path = find_local_file(name)
    if not path:
        raise FileNotFoundError(name)
    full_path = Path(_ARCHIVE_PREFIX.sub("", name, 1).replace("}/", "/") if name.startswith("/vsi") else name)
    member_name = os.path.relpath(full_path, path)
    with contextlib.ExitStack() as stack:
        try:
            if "/vsizip/" in name:
                stream = stack.enter_context(zipfile.ZipFile(path)).open(member_name)
            elif "/vsitar/" in name:
                archive = stack.enter_context(tarfile.open(path))
                members = {str(PurePosixPath(member.name)): member for member in archive}
                stream = cast("IO[bytes]", archive.extractfile(members[member_name]))
            else:
                stream = path.open("rb")
        except (KeyError, RuntimeError, zipfile.BadZipFile, tarfile.TarError) as error:
            raise OSError(f"cannot open {name}: {error}") from error
        stack.enter_context(stream)
        if name.startswith("/vsigzip/"):
            stream = cast("IO[bytes]", stack.enter_context(gzip.open(stream)))
        yield stream


def read_prj_files(name: str) -> Iterator[tuple[Path, str]]:
    """Yield each `.prj` beside the raster `name`, as its path on disk (or that of its archive) and its text."""
    file = find_local_file(name)
    if not file:
        return
    if name.startswith("/vsizip/"):
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                if member.lower().endswith(".prj") and name.rpartition(".")[0].endswith(f"/{member[:-4]}"):
                    yield file, _decode_text(archive.read(member))
        return
    uncompressed_path = file.with_suffix("") if file.suffix.lower() == ".gz" else file
    for prj in (
        uncompressed_path.with_suffix(".prj"),
        uncompressed_path.with_suffix(".PRJ"),
        uncompressed_path.with_name(f"{uncompressed_path.name}.prj"),
    ):
        if prj.is_file():
            yield prj, _decode_text(prj.read_bytes())


def _decode_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").strip()
