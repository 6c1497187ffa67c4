"""The one listing of a data set, which `train`, `prepare`, `eval` and `inspect` share."""

import contextlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from dem_jax.data.directory_names import SPLIT_NAMES, DataFile, RoleNames, parse_directory_name, parse_file_path
from dem_jax.data.overlap import find_overlapping_rasters
from dem_jax.data.pairing import normalize_name
from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.file_listing import IMAGE_SUFFIXES, RASTER_SUFFIXES, VECTOR_SUFFIXES, walk_directory
from dem_jax.geo.readers.raster import Raster

type Purpose = Literal["train", "eval", "inspect"]

# Up to this fraction of the test rasters may overlap another split with a warning. The model itself is then valid,
# and `eval` has a row for each raster. Above it, the test split is not a held-out set.
_MAX_TEST_OVERLAP_FRACTION = 0.25

_logger = logging.getLogger("dem_jax")


class Example(Protocol):
    """The files that show one piece of ground."""

    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> Grid:
        """The grid of the first file in `paths`."""

    @property
    def paths(self) -> dict[str, Path]:
        """The file of each role. The first is the raster that defines the example's extent."""


class Layout[E: Example](Protocol):
    """The directory conventions of one task."""

    @property
    def role_names(self) -> RoleNames:
        """The directory names of each role. The first role is that of the primary files."""

    @property
    def role_description(self) -> str:
        """What a split must hold, for error messages."""

    def select_primary_files(self, files: Sequence[DataFile], skipped: dict[Path, str]) -> list[DataFile]:
        """Return the rasters of one split that each define an example, and record exclusions in `skipped`."""

    def pair_files(
        self, primary_files: Sequence[DataFile], files: Sequence[DataFile], skipped: dict[Path, str]
    ) -> list[E]:
        """Return the examples of `primary_files`, with their partners from `files`."""

    def validate_examples(self, examples: Sequence[E]) -> list[E]:
        """Check the content of examples that are used together, and return them with their encodings resolved."""

    def summarize_examples(self, examples: Sequence[E]) -> dict[str, Any]:
        """Return the task's own entries in the summary of a split, for `inspect`."""


@dataclass(frozen=True)
class Listing[E: Example]:
    """The content of one data set.

    Attributes:
        splits: The examples under "train", "val" and "test". For `eval`, all are under "test".
        skipped: The reason for each data file or directory that no example uses.
        errors: The overlaps for which training refuses the set. Only a listing for `inspect` has any.
    """

    directory: Path
    splits: dict[str, list[E]]
    skipped: dict[Path, str]
    errors: list[str] = field(default_factory=list)


def scan_directory(directory: Path, role_names: RoleNames) -> tuple[list[DataFile], dict[Path, str]]:
    """Return the classified data files below `directory`, or itself if it is a file, and the skipped directories."""
    if directory.is_file():
        return [DataFile(directory, directory.stem, role=next(iter(role_names), None))], {}
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    paths, skipped = walk_directory(directory, RASTER_SUFFIXES | IMAGE_SUFFIXES | VECTOR_SUFFIXES)
    return [parse_file_path(path, directory, role_names) for path in paths], skipped


def _select_evaluation_split(directory: Path, files: Sequence[DataFile], role_names: RoleNames) -> list[DataFile]:
    split_directories = {file.split: file.split_directory for file in files if file.split}
    primary_role = next(iter(role_names))
    has_other_rasters = any(
        not file.split and file.role in (None, primary_role) and file.path.suffix.lower() in RASTER_SUFFIXES
        for file in files
    )
    if "train" in split_directories or len(split_directories) + has_other_rasters > 1:
        example = split_directories.get("test") or split_directories.get("val") or split_directories["train"]
        raise InputError(f"{directory} is a whole set; name one split, such as {example}")
    return list(files)


def _assign_splits_by_file_name(files: list[DataFile]) -> list[DataFile]:
    """Without split directories, names such as train_1.tif and test_1.tif give the splits, if there are several."""
    splits = [parse_directory_name(normalize_name(file.path.stem), {})[0] for file in files]
    raster_splits = {
        split for file, split in zip(files, splits, strict=True) if file.path.suffix.lower() not in VECTOR_SUFFIXES
    }
    if any(file.split for file in files) or "train" not in raster_splits or not {"val", "test"} & raster_splits:
        return files
    return [replace(file, split=split) for file, split in zip(files, splits, strict=True)]


def _group_by_split(directory: Path, files: Sequence[DataFile], skipped: dict[Path, str]) -> dict[str, list[DataFile]]:
    """Files outside the split directories are the training split, unless there is a training directory."""
    has_train_directory = any(file.split == "train" for file in files)
    groups: dict[str, list[DataFile]] = {"train": [], "val": [], "test": []}
    for file in files:
        if file.split or not has_train_directory:
            groups[file.split or "train"].append(file)
        else:
            skipped[file.path] = "outside the split directories"
    if not groups["train"] and (groups["val"] or groups["test"]):
        raise InputError(f"{directory} has {'test' if groups['test'] else 'val'}/ but no train/")
    return {split: members for split, members in groups.items() if members or split == "train"}


def _select_shared_files(files: Sequence[DataFile], split: str) -> list[DataFile]:
    """Return the files outside the split directories that may be partners in `split`, such as one label directory."""
    shared_files = []
    for file in files:
        is_json = file.path.suffix.lower() == ".json"
        named_split = parse_directory_name(file.path.stem, {})[0] if is_json else None  # as in instances_val2017.json
        if not file.split and (file.role or is_json) and named_split in (None, split):
            shared_files.append(file)
    return shared_files


def _warn_about_unsplit_rasters(directory: Path, files: Sequence[DataFile], layout: Layout[Any]) -> None:
    """Log rasters of a site that has no splits, where other sites do. Directories beside `train` itself are normal."""
    split_parents = {file.split_directory.parent for file in files if file.split == "train" and file.split_directory}
    if not split_parents or directory in split_parents:
        return
    primary_role = next(iter(layout.role_names))
    for file in files:
        is_raster = file.role in (None, primary_role) and file.path.suffix.lower() in RASTER_SUFFIXES
        if is_raster and not file.split and split_parents.isdisjoint(file.path.parents):
            _logger.warning(
                f"{file.path} is in no split directory, so it is not used; `dem-jax inspect` lists all such"
            )
            return


def _find_overlap_errors(primary_files: Mapping[str, Sequence[DataFile]]) -> list[str]:
    """Return a message for each pair of splits that covers the same ground, or log it if it is a minor overlap."""
    rasters: list[tuple[str, Path, Grid]] = []
    for split, files in primary_files.items():
        for file in files:
            # A file that GDAL cannot open has no position. Where it is used, its reader reports the cause.
            with contextlib.suppress(InputError):
                rasters.append((split, file.path, Raster(file.path).grid))
    overlaps: dict[tuple[str, str], dict[Path, Path]] = {}
    for first, second in find_overlapping_rasters(rasters):
        split, path, _ = rasters[first]
        other_split, other_path, _ = rasters[second]
        overlaps.setdefault((split, other_split), {}).setdefault(other_path, path)
    errors = []
    for (split, other_split), paths in overlaps.items():
        other_path, path = next(iter(paths.items()))
        raster_count = len(primary_files[other_split])
        message = (
            f"{len(paths)} of the {raster_count} rasters in the split {other_split} overlap the split {split}, such as "
            f"{other_path} and {path}; remove one of each pair, or accept this with data.allow_split_overlap=true"
        )
        if other_split == "test" and len(paths) <= _MAX_TEST_OVERLAP_FRACTION * raster_count:
            _logger.warning(message)
        else:
            errors.append(message)
    return errors


def _validate_splits[E: Example](layout: Layout[E], splits: dict[str, list[E]]) -> dict[str, list[E]]:
    """Validate "train" and "val" together, and "test" separately, so that `inspect` agrees with each command."""
    validated_splits: dict[str, list[E]] = {}
    for names in ("train", "val"), ("test",):
        examples = [example for name in names for example in splits.get(name, ())]
        validated = iter(layout.validate_examples(examples) if examples else ())
        validated_splits |= {name: [next(validated) for _ in splits[name]] for name in names if name in splits}
    return validated_splits


def list_dataset[E: Example](
    directory: Path, layout: Layout[E], purpose: Purpose, allow_split_overlap: bool = False
) -> Listing[E]:
    """List the examples of the data set in `directory`.

    Args:
        directory: A data set, or for `eval` one split or one file.
        layout: The task's conventions.
        purpose: With "train", the test split is not listed, and only the extents of its rasters are read.
        allow_split_overlap: Do not check whether two splits cover the same ground.

    Raises:
        InputError: The files cannot be paired one to one, their content is ambiguous, or splits overlap.
    """
    files, skipped = scan_directory(directory, layout.role_names)
    if purpose == "eval":
        groups = {"test": _select_evaluation_split(directory, files, layout.role_names)}
    else:
        files = _assign_splits_by_file_name(files)
        is_test_directory = SPLIT_NAMES.get(directory.name.lower()) == "test" and not any(file.split for file in files)
        if is_test_directory and purpose == "train":
            raise InputError(f"{directory} is a test split, which training never reads; name its data set")
        groups = {"test": files} if is_test_directory else _group_by_split(directory, files, skipped)

    primary_files: dict[str, list[DataFile]] = {}
    splits: dict[str, list[E]] = {}
    for split, members in groups.items():
        if purpose == "train" and split == "test":
            with contextlib.suppress(InputError):  # a fault in the test split does not affect training
                primary_files[split] = layout.select_primary_files(members, skipped)
            continue
        primary_files[split] = layout.select_primary_files(members, skipped)
        shared_files = _select_shared_files(files, split) if all(file.split for file in members) else []
        candidates = [replace(file, split=split) for file in shared_files]
        split_skipped: dict[Path, str] = {}
        splits[split] = layout.pair_files(primary_files[split], [*members, *candidates], split_skipped)
        skipped = split_skipped | skipped
        if not splits[split]:
            raise InputError(f"{_get_split_directory(directory, members)} holds no {layout.role_description}")

    if purpose == "train":
        _warn_about_unsplit_rasters(directory, files, layout)
    errors = [] if allow_split_overlap or len(primary_files) < 2 else _find_overlap_errors(primary_files)
    if errors and purpose == "train":
        raise InputError(errors[0])
    splits = _validate_splits(layout, splits)
    return Listing(directory, splits, _collect_skipped(files, splits.values(), skipped), errors)


def _get_split_directory(directory: Path, files: Sequence[DataFile]) -> Path:
    return next((file.split_directory for file in files if file.split_directory), directory)


def _collect_skipped(
    files: Sequence[DataFile], splits: Collection[Sequence[Any]], reasons: Mapping[Path, str]
) -> dict[Path, str]:
    used_paths = {path for examples in splits for example in examples for path in example.paths.values()}
    skipped = {file.path: "no partner" if file.role else "no role in this layout" for file in files} | dict(reasons)
    return {path: reason for path, reason in sorted(skipped.items()) if path not in used_paths}
