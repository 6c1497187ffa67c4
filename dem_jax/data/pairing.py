"""Pairs the files of a data set one to one, by name."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from dem_jax.data.directory_names import DataFile
from dem_jax.errors import InputError
from dem_jax.geo.readers.raster import Raster

_ROLE_WORD = "(image|img|rgb|sat|ortho|labels?|mask|msk|gt|dsm|ndsm|fine|coarse|hr|lr)"
_ROLE_AFFIX = re.compile(rf"([_.-]{_ROLE_WORD}|_?x\d+)$|(?<![^/]){_ROLE_WORD}[_-](?=[^/]+$)")


def normalize_name(name: str) -> str:
    """Return `name` in lower case and without a role affix, so that a_mask and MSK_a both match a."""
    return _ROLE_AFFIX.sub("", name.lower())


def index_by_name(files: Iterable[DataFile], role: str) -> dict[str, DataFile]:
    """Return `files` under their names. Two files of one name are an error, in which `role` describes them."""
    index: dict[str, DataFile] = {}
    for file in files:
        if file.name in index:
            raise InputError(
                f"{index[file.name].path} and {file.path} are both candidates for the {role} of {file.name}; "
                "remove or rename one"
            )
        index[file.name] = file
    return index


def match_files(names: Collection[str], candidates: Iterable[DataFile], role: str) -> dict[str, DataFile]:
    """Return the candidate for each of `names` that has one. An equal name wins over an equal normalized name."""
    index = index_by_name(candidates, role)
    matches = {name: index.pop(name) for name in names if name in index}
    unmatched_names = collections.defaultdict(list)
    for name in names:
        if name not in matches:
            unmatched_names[normalize_name(name)].append(name)
    for file in index.values():
        matching_names = unmatched_names.get(normalize_name(file.name), [])
        if len(matching_names) > 1:
            raise InputError(f"{file.path} could be the {role} of {' or of '.join(matching_names)}; rename it")
        for name in matching_names:
            if name in matches:
                raise InputError(
                    f"{matches[name].path} and {file.path} are both candidates for the {role} of {name}; "
                    "remove or rename one"
                )
            matches[name] = file
    return matches


def _get_value_metadata(raster: Raster) -> tuple[Any, ...]:
    dataset = raster.dataset
    return raster.grid.crs, str(dataset.nodata), dataset.count, dataset.scales, dataset.offsets


def remove_mosaic_duplicates(
    files: Sequence[DataFile], partner_names: Collection[str], skipped: dict[Path, str], prefer_tiles: bool = True
) -> list[DataFile]:
    """Of each VRT and its member files, keep only one side, and record the other in `skipped`.

    The side whose names are in `partner_names` is kept, and otherwise the one that `prefer_tiles` selects. The VRT is
    always kept if it changes its members' metadata, or has a member that is not in `files`.
    """
    vrt_files = [file for file in files if file.path.suffix.lower() == ".vrt"]
    files_by_path = {file.path.resolve(): file for file in files} if vrt_files else {}
    for vrt_file in vrt_files:
        mosaic = Raster(vrt_file.path)
        member_paths = {path.resolve() for path in mosaic.list_files()} - {vrt_file.path.resolve()}
        members = [files_by_path[path] for path in sorted(member_paths) if path in files_by_path]
        if not members:
            continue
        direct_paths = {Path(name).resolve() for name in mosaic.dataset.files if not name.endswith((".ovr", ".xml"))}
        has_same_metadata = _get_value_metadata(mosaic) == _get_value_metadata(Raster(members[0].path))
        is_plain_index = len(members) > 1 and direct_paths <= files_by_path.keys() and has_same_metadata
        tiles_have_partners = any(member.name in partner_names for member in members)
        if is_plain_index and vrt_file.name not in partner_names and (prefer_tiles or tiles_have_partners):
            skipped[vrt_file.path] = "VRT of tiles that are listed"
        else:
            skipped.update({member.path: f"member of {vrt_file.path.name}" for member in members})
    return [file for file in files if file.path not in skipped]
