"""The layouts of imagery: directories of images, labels and DSMs, COCO files, DFC2019 Track 1, and images alone."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from dem_jax.config.buildings import BuildingData
from dem_jax.data.directory_names import DataFile, RoleNames
from dem_jax.data.listing import list_dataset, scan_directory
from dem_jax.data.pairing import index_by_name, match_files, remove_mosaic_duplicates
from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.file_listing import IMAGE_SUFFIXES, RASTER_SUFFIXES, find_quality_layers
from dem_jax.geo.readers.json_files import identify_json
from dem_jax.tasks.buildings.dataset import Example, ImageExample
from dem_jax.tasks.buildings.labels import coco
from dem_jax.tasks.buildings.labels.reader import LabelSource, resolve_labels
from dem_jax.tasks.buildings.labels.statistics import summarize_labels

_DFC_NAME = re.compile(r"(?P<name>(?P<region>[A-Z]+_\d+)_\d+)_(?P<layer>RGB|AGL|CLS)")


def _match_dfc_name(file: DataFile) -> re.Match[str] | None:
    return _DFC_NAME.fullmatch(file.path.stem) if file.path.suffix.lower() in RASTER_SUFFIXES else None


def _select_rasters(files: Sequence[DataFile], suffixes: set[str], skipped: dict[Path, str]) -> list[DataFile]:
    rasters = [file for file in files if file.path.suffix.lower() in suffixes]
    quality_layers = find_quality_layers([file.path for file in rasters])
    skipped.update(dict.fromkeys(quality_layers, "quality layer"))
    return [file for file in rasters if file.path not in quality_layers]


def select_label_files(files: Sequence[DataFile], skipped: dict[Path, str]) -> list[DataFile]:
    """Return the masks and polygon files of `files`, without COCO files and JSON metadata such as STAC items."""
    label_files = []
    for file in files:
        kind = identify_json(file.path) if file.path.suffix.lower() == ".json" else "features"
        if kind == "features":
            label_files.append(file)
        elif kind == "metadata":
            skipped[file.path] = "JSON that is neither GeoJSON labels nor COCO"
    return label_files


def match_or_share(images: Mapping[str, DataFile], files: Sequence[DataFile], role: str) -> dict[str, DataFile]:
    """Return each image's file of the same name. The only file of a group serves all its images if it matches none."""
    matches = match_files(images, files, role)
    matched_paths = {file.path for file in matches.values()}
    files_by_group = collections.defaultdict(list)
    for file in files:
        files_by_group[file.group].append(file)
    for name, image in images.items():
        candidates = files_by_group.get(image.group) or files_by_group.get((), [])
        if name not in matches and len(candidates) == 1 and candidates[0].path not in matched_paths:
            matches[name] = candidates[0]
    return matches


def _match_dsms(images: Mapping[str, DataFile], files: Sequence[DataFile], skipped: dict[Path, str]) -> dict[str, Path]:
    """Return the DSM of each image that has one. DSMs of which none matches an image are an error."""
    dsm_files = _select_rasters([file for file in files if file.role == "dsm"], RASTER_SUFFIXES, skipped)
    dsm_files = remove_mosaic_duplicates(dsm_files, images, skipped, prefer_tiles=False)
    dsms = match_or_share(images, dsm_files, "DSM")
    if images and dsm_files and not dsms:
        image = next(iter(images.values()))
        raise InputError(f"{image.path} has no file of the same name in {dsm_files[0].role_directory}")
    return {name: file.path for name, file in dsms.items()}


@dataclass(frozen=True)
class BuildingLayout:
    """Implements `data.listing.Layout` for footprints.

    Attributes:
        check_image: Called with the path and the grid of each image, before any label is read.
    """

    data: BuildingData
    check_image: Callable[[Path, Grid], None] | None = None

    role_names: ClassVar[RoleNames] = {
        "image": {"image", "images", "img", "imgs", "imagery", "rgb", "ortho", "jpegimages"},
        "label": {"label", "labels", "mask", "masks", "msk", "gt", "groundtruth", "annotation", "annotations"},
        "dsm": {"dsm", "dsms", "ndsm", "ndsms"},
    }
    role_description: ClassVar[str] = "images: expected image/ and label/ directories, a COCO file, or DFC2019 files"

    def select_primary_files(self, files: Sequence[DataFile], skipped: dict[Path, str]) -> list[DataFile]:
        dfc_layers = [(file, match["layer"]) for file in files if (match := _match_dfc_name(file))]
        images = _select_rasters(
            [file for file in files if file.role == "image"], RASTER_SUFFIXES | IMAGE_SUFFIXES, skipped
        )
        if dfc_layers and (not images or any(layer == "CLS" for _, layer in dfc_layers)):
            return [replace(file, role="dfc") for file, layer in dfc_layers if layer == "RGB"]
        if not images:  # the images of a COCO set may lie directly in the split's directory
            images = _select_rasters(
                [file for file in files if not file.role], RASTER_SUFFIXES | IMAGE_SUFFIXES, skipped
            )
        return remove_mosaic_duplicates(images, {file.name for file in files if file.role == "label"}, skipped)

    def pair_files(
        self, primary_files: Sequence[DataFile], files: Sequence[DataFile], skipped: dict[Path, str]
    ) -> list[Example]:
        if all(file.role == "dfc" for file in primary_files):
            return self._pair_dfc_files(files)
        images = index_by_name(primary_files, "image")
        label_files = select_label_files([file for file in files if file.role == "label"], skipped)
        label_files = remove_mosaic_duplicates(label_files, images, skipped, prefer_tiles=False)
        json_paths = [file.path for file in files if file.path.suffix.lower() == ".json"]
        coco_paths = [path for path in json_paths if identify_json(path) == "coco"]
        if not (label_files or coco_paths or primary_files[0].role):
            return []

        coco_images = coco.match_images([file.path for file in primary_files], coco_paths)
        labels = match_or_share(images, label_files, "labels")
        dsm_paths = _match_dsms(images, files, skipped)
        examples = []
        for name, image in images.items():
            if name in labels and image.path in coco_images:
                raise InputError(
                    f"{labels[name].path} and {coco_images[image.path][0]} are both candidates for the labels of "
                    f"{name}; remove one"
                )
            if image.path in coco_images:
                coco_path, image_id = coco_images[image.path]
                source = LabelSource(coco_path, self.data, coco_image_id=image_id)
            elif name in labels:
                source = LabelSource(labels[name].path, self.data)
            else:
                locations = [file.role_directory for file in label_files] or coco_paths or ["label/ or masks/"]
                raise InputError(f"{image.path} has no labels of the same name in {locations[0]}")
            examples.append(Example(name, name, image.path, dsm_paths.get(name), self.data, source))
        return examples

    def _pair_dfc_files(self, files: Sequence[DataFile]) -> list[Example]:
        matches = [(file, match) for file in files if (match := _match_dfc_name(file))]
        layers = index_by_name((replace(file, name=file.path.stem) for file, _ in matches), "file")
        data = self.data.model_copy(update={"building_codes": self.data.building_codes or (6,), "other_codes": None})
        data = data.model_copy(update={"unlabelled_codes": (65, *self.data.unlabelled_codes)})
        examples = []
        for name, region in dict.fromkeys((match["name"], match["region"]) for _, match in matches):
            image, label, dsm = (layers.get(f"{name}_{layer}") for layer in ("RGB", "CLS", "AGL"))
            if not (image and label):
                directory = next(filter(None, [image, label, dsm])).path.parent
                raise InputError(f"{directory} lacks {name}_{'CLS' if image else 'RGB'}.tif")
            source = LabelSource(label.path, data)
            examples.append(Example(name, region, image.path, dsm.path if dsm else None, self.data, source))
        return examples

    def validate_examples(self, examples: Sequence[Example]) -> list[Example]:
        grids = [example.grid for example in examples]
        if self.check_image:
            for example, grid in zip(examples, grids, strict=True):
                self.check_image(example.image_path, grid)
        sources = resolve_labels([example.labels for example in examples], grids)
        return [replace(example, labels=source) for example, source in zip(examples, sources, strict=True)]

    def summarize_examples(self, examples: Sequence[Example]) -> dict[str, Any]:
        return summarize_labels([example.labels for example in examples], [example.grid for example in examples])


@dataclass(frozen=True)
class UnlabelledLayout:
    """Implements `data.listing.Layout` for the images that a teacher labels, with optional DSMs."""

    data: BuildingData

    role_names: ClassVar[RoleNames] = BuildingLayout.role_names
    role_description: ClassVar[str] = "images"

    def select_primary_files(self, files: Sequence[DataFile], skipped: dict[Path, str]) -> list[DataFile]:
        return BuildingLayout(self.data).select_primary_files(files, skipped)

    def pair_files(
        self, primary_files: Sequence[DataFile], files: Sequence[DataFile], skipped: dict[Path, str]
    ) -> list[ImageExample]:
        skipped.update({file.path: "label in an unlabelled set" for file in files if file.role == "label"})
        images = index_by_name(primary_files, "image")
        dsm_paths = _match_dsms(images, files, skipped)
        return [ImageExample(name, name, image.path, dsm_paths.get(name), self.data) for name, image in images.items()]

    def validate_examples(self, examples: Sequence[ImageExample]) -> list[ImageExample]:
        return list(examples)

    def summarize_examples(self, examples: Sequence[ImageExample]) -> dict[str, Any]:
        return {"label_codes": {}, "class_balance": {"building": 0.0, "background": 0.0, "unlabelled": 100.0}}


def matches_dataset_layout(directory: Path) -> bool:
    """Return whether `directory` holds labelled imagery."""
    files = scan_directory(directory, BuildingLayout.role_names)[0]
    if {"image", "label"} <= {file.role for file in files} or any(map(_match_dfc_name, files)):
        return True
    return any(file.path.suffix.lower() == ".json" and identify_json(file.path) == "coco" for file in files)


def find_examples(directory: Path, data: BuildingData) -> list[Example]:
    """Return the labelled images of one split."""
    return list_dataset(directory, BuildingLayout(data), "eval").splits["test"]
