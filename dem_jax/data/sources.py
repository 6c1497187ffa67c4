"""A data set before it is cached: its scenes, their splits and their digests. This module does not import rasterio."""

import functools
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dem_jax.errors import InputError
from dem_jax.windows import Window

if TYPE_CHECKING:
    from dem_jax.data.listing import Layout
    from dem_jax.geo.georeferencing.grid import Grid

Layers = dict[str, np.ndarray]

_STATISTICS_AND_TAGS = re.compile(rb'<Histograms>.*?</Histograms>|<MDI key="STATISTICS_.*?</MDI>|<[^>]*>|\s', re.DOTALL)


@dataclass(frozen=True, eq=False)
class SceneSource:
    """One scene.

    Attributes:
        region: Scenes with the same value are held out together, wherever they lie.
        area: The window of `grid` that is used.
        read: Returns the layers of a window, and under "valid" the mask of the pixels to train on.
        files: Every file that `read` depends on.
        cell_size: The height and width of a cell of `grid` in metres, or None if they are unknown.
        is_georeferenced: False if the transform of `grid` only aligns the files of a pair.
    """

    name: str
    region: str
    grid: "Grid"
    area: Window
    read: Callable[[Window], Layers]
    files: Sequence[Path]
    cell_size: tuple[float, float] | None = None
    is_georeferenced: bool = True

    def get_label(self, split: str) -> str:
        """Return the scene's identifier in cache indexes and run directories."""
        return f"{split}/{self.name} {self.area.height}x{self.area.width}"


Splits = dict[str, list[SceneSource]]


def get_cell_size(grid: "Grid") -> tuple[float, float] | None:
    """Return the height and width of a cell in metres, or None if `grid` does not determine them."""
    return grid.get_ground_resolution() if grid.is_georeferenced and not grid.unit_error_message else None


@dataclass(frozen=True)
class DatasetSpec:
    """How a task reads its data.

    Attributes:
        cache_parameters: The settings that determine the content of the cache.
        sets: The subdirectory of each set, under the prefix of its splits' names.
        create_layout: Returns the task's layout. Its argument is true for a resumed run.
        create_sources: Returns the scenes of examples of that layout.
        allow_split_overlap: Do not check whether two splits cover the same ground.
        unlabelled_layouts: Under the prefix of each set that has no labels, the function that returns its layout.
            Such a set has no "val" split.
    """

    cache_parameters: dict[str, Any]
    sets: Mapping[str, str]
    create_layout: Callable[[bool], "Layout[Any]"]
    create_sources: Callable[[Sequence[Any]], list[SceneSource]]
    allow_split_overlap: bool = False
    unlabelled_layouts: Mapping[str, Callable[[], "Layout[Any]"]] = field(default_factory=dict)

    def create_set_layout(self, prefix: str, is_resumed: bool = False) -> "Layout[Any]":
        """Return the layout of the set `prefix`."""
        if prefix in self.unlabelled_layouts:
            return self.unlabelled_layouts[prefix]()
        return self.create_layout(is_resumed)

    def locate_sets(self, directory: Path) -> dict[str, Path]:
        """Return the directory of each set, under its prefix. `directory` may itself be the set of its name."""
        set_directories = {}
        for prefix, name in self.sets.items():
            is_set_itself = directory.resolve().name == name and not (directory / name).exists()
            set_directories[prefix] = directory if is_set_itself else directory / name
            if not set_directories[prefix].is_dir():
                raise InputError(f"{set_directories[prefix]}: no such directory")
        return set_directories

    def split_examples(
        self, prefix: str, examples: Mapping[str, Sequence[Any]], previous_labels: Collection[str] = ()
    ) -> Splits:
        """Return the "train" and "val" scenes of the set `prefix`. Without "val", a part of "train" is held out."""
        from dem_jax.data.splits import hold_out_validation

        sources = self.create_sources(examples["train"])
        if prefix in self.unlabelled_layouts:
            return {"train": sources}
        if "val" in examples:
            return {"train": sources, "val": self.create_sources(examples["val"])}
        return hold_out_validation(sources, previous_labels, self.allow_split_overlap)

    def list_splits(self, directory: Path, previous_labels: Collection[str] = ()) -> Splits:
        """Return the "train" and "val" scenes of every set, under the set's prefix.

        `previous_labels` are the scene labels of the run that is resumed, which keeps its splits.
        """
        from dem_jax.data.listing import list_dataset

        is_resumed = bool(previous_labels)
        splits: Splits = {}
        for prefix, set_directory in self.locate_sets(directory).items():
            layout = self.create_set_layout(prefix, is_resumed)
            listing = list_dataset(set_directory, layout, "train", self.allow_split_overlap or is_resumed)
            set_labels = {label.removeprefix(prefix) for label in previous_labels if label.startswith(prefix)}
            for split, sources in self.split_examples(prefix, listing.splits, set_labels).items():
                splits[prefix + split] = sources
        return splits


def _compute_file_digest(path: Path) -> str:
    """Overviews and statistics are excluded, because a viewer may add them at any time."""
    if path.suffix == ".ovr" or not path.stat().st_size:
        return ""
    if path.name.endswith(".aux.xml"):
        return _STATISTICS_AND_TAGS.sub(b"", path.read_bytes()).hex()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_splits(splits: Splits) -> dict[str, Any]:
    """Identify the data of `splits`, independently of its location on disk.

    Returns:
        The scene labels under "scenes", and the SHA-256 of each scene's files, by label, under "digests".
    """
    compute_file_digest = functools.cache(_compute_file_digest)  # one label file may serve every scene
    labels = []
    digests = {}
    for split, sources in splits.items():
        for source in sources:
            labels.append(source.get_label(split))
            file_digests = "".join(sorted(map(compute_file_digest, source.files)))
            digests[labels[-1]] = hashlib.sha256(file_digests.encode()).hexdigest()
    return {"scenes": labels, "digests": digests}
