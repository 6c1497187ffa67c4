"""Derives the split, the role and the name of a data file from the directories in its path."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

type RoleNames = Mapping[str, Collection[str]]  # the directory names of each role, in lower case and without separators

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Words that may follow a split or a role in a directory name, as in test_set and LR_bicubic_x4.
_QUALIFIERS = {"set", "data", "dataset", "split", "tiles", "patches", "site", "sites", "area", "areas"}
_QUALIFIERS |= {"public", "private", "dem", "dems", "bicubic", "x"}


@dataclass(frozen=True)
class DataFile:
    """A file of a data set.

    Attributes:
        name: The path below the data set's directory, without its split and role directories and its suffix.
        split: "train", "val", "test", or None outside any split directory.
        role: A key of the layout's `RoleNames`, or None outside any role directory.
        group: The part of `name` that precedes the role directory.
        role_directory: The directory that gives `role`. It is None for a file that the user named directly.
        split_directory: The directory that gives `split`, or else the data set's own if it has a split's name.
    """

    path: Path
    name: str
    split: str | None = None
    role: str | None = None
    group: tuple[str, ...] = ()
    role_directory: Path | None = None
    split_directory: Path | None = None


def _find_role(words: list[str], role_names: RoleNames) -> str | None:
    return next((role for role, names in role_names.items() if "".join(words) in names), None)


def parse_directory_name(name: str, role_names: RoleNames) -> tuple[str | None, str | None]:
    """Return the split and the role that a directory name denotes. Each is None if there is none.

    A split word counts at the end of the name, or before a role, so that a site such as val_gardena is no split.

    Examples:
        >>> names = ["Train", "val2017", "DIV2K_valid_HR", "HR", "val_gardena", "train_test_split"]
        >>> [parse_directory_name(name, {"fine": ["hr"]}) for name in names]
        [('train', None), ('val', None), ('val', 'fine'), (None, 'fine'), (None, None), (None, None)]
    """
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]
    words = [re.sub(r"(?<=.{3})(set|data)$", "", word) for word in words if word not in _QUALIFIERS]
    split_indices = [index for index, word in enumerate(words) if word in SPLIT_NAMES]
    if not split_indices:
        return None, _find_role(words, role_names)
    if len(split_indices) > 1:
        return None, None
    index = split_indices[0]
    trailing_words = words[index + 1 :]
    role = _find_role(trailing_words or words[:index], role_names)
    if trailing_words and not role:
        return None, None
    return SPLIT_NAMES[words[index]], role


def parse_file_path(path: Path, directory: Path, role_names: RoleNames) -> DataFile:
    """Classify `path` by its parent directories below `directory`.

    The outermost role applies. The innermost split applies, except that anything below a test directory is "test".
    """
    split = role = role_directory = None
    split_directory = directory if directory.name.lower() in SPLIT_NAMES else None
    name_parts: list[str] = []
    group: tuple[str, ...] = ()
    parent = directory
    for part in path.relative_to(directory).parent.parts:
        parent /= part
        part_split, part_role = parse_directory_name(part, role_names)
        if part_split and split != "test":
            split = part_split
            split_directory = parent
        if part_role and not role:
            role = part_role
            role_directory = parent
            group = tuple(name_parts)
        elif part.lower() not in SPLIT_NAMES:
            name_parts.append(part)
    return DataFile(path, "/".join([*name_parts, path.stem]), split, role, group, role_directory, split_directory)
