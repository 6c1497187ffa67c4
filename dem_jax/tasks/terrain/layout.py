"""The layouts of terrain data: fine DEMs, real coarse and fine pairs, the paper's text pairs, and orthophotos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from dem_jax.config.terrain import TerrainData
from dem_jax.data.directory_names import SPLIT_NAMES, DataFile, RoleNames
from dem_jax.data.listing import list_dataset, scan_directory
from dem_jax.data.pairing import index_by_name, match_files, remove_mosaic_duplicates
from dem_jax.errors import InputError
from dem_jax.geo.readers.file_listing import IMAGE_SUFFIXES, RASTER_SUFFIXES, find_quality_layers
from dem_jax.tasks.terrain import pair_validation
from dem_jax.tasks.terrain.dataset import TEXT_COARSE_SUFFIX, TEXT_FINE_SUFFIX, TEXT_IMAGE_SUFFIX, Example, is_text_grid


def select_dems(files: Sequence[DataFile], skipped: dict[Path, str]) -> list[DataFile]:
    """Return the elevation rasters of `files`. A PNG counts only in a role directory that has no other raster."""
    dems = [file for file in files if file.path.suffix.lower() in RASTER_SUFFIXES]
    raster_directories = {file.role_directory for file in dems}
    dems += [
        file
        for file in files
        if file.path.suffix.lower() == ".png"
        and file.role in ("fine", "coarse")
        and file.role_directory not in raster_directories
    ]
    quality_layers = find_quality_layers([file.path for file in dems])
    skipped.update(dict.fromkeys(quality_layers, "quality layer"))
    return [file for file in dems if file.path not in quality_layers]


def _get_qualified_name(file: DataFile) -> str:
    """Return the name of `file` with its role directory, for a directory that has no partner and so gives no role."""
    if not file.role_directory:
        return file.name
    parts = file.name.split("/")
    parts.insert(len(file.group), file.role_directory.name)
    return "/".join(parts)


@dataclass(frozen=True)
class TerrainLayout:
    """Implements `data.listing.Layout` for terrain."""

    data: TerrainData

    role_names: ClassVar[RoleNames] = {
        "fine": {"fine", "hr", "hq", "highres", "hires", "highresolution", "gt", "groundtruth"},
        "coarse": {"coarse", "lr", "lq", "lowres", "lores", "lowresolution"},
        "image": {"image", "images", "img", "imagery", "ortho", "orthophoto", "orthophotos", "rgb"},
        "auxiliary": {"mask", "masks", "auxfiles", "preview", "previews", "hillshade", "hillshades"},
    }
    role_description: ClassVar[str] = "elevation raster"

    def _is_in_pairs_directory(self, file: DataFile) -> bool:
        return bool(self.data.pairs) and _get_qualified_name(file).startswith(f"{self.data.pairs}/")

    def select_primary_files(self, files: Sequence[DataFile], skipped: dict[Path, str]) -> list[DataFile]:
        if any(file.role and not file.role_directory for file in files):
            return list(files)
        dems = [file for file in select_dems(files, skipped) if not self._is_in_pairs_directory(file)]
        fine_groups = {file.group for file in dems if file.role == "fine"}
        paired_groups = fine_groups & {file.group for file in files if file.role in ("coarse", "image")}
        primary_files = []
        for file in dems:
            if file.role == "coarse" and file.group not in fine_groups:
                raise InputError(f"{file.role_directory} holds coarse DEMs, but has no fine/ or HR/ beside it")
            parts = tuple(file.name.split("/"))
            if file.role is None and any(parts[: len(group)] == group for group in paired_groups):
                skipped[file.path] = "outside the role directories"
            elif file.role in (None, "fine") and not file.path.name.lower().endswith(TEXT_COARSE_SUFFIX):
                primary_files.append(file)
        primary_files = primary_files or [file for file in dems if file.role == "image"]
        partner_names = {file.name for file in files if file.role == "coarse"}
        return remove_mosaic_duplicates(primary_files, partner_names, skipped)

    def pair_files(
        self, primary_files: Sequence[DataFile], files: Sequence[DataFile], skipped: dict[Path, str]
    ) -> list[Example]:
        fine_groups = {file.group for file in primary_files if file.role == "fine"}
        partners = [file for file in files if file.group in fine_groups and not self._is_in_pairs_directory(file)]
        fine_names = [file.name for file in primary_files if file.role == "fine"]
        coarse_files = select_dems([file for file in partners if file.role == "coarse"], skipped)
        coarse_files = remove_mosaic_duplicates(coarse_files, set(fine_names), skipped, prefer_tiles=False)
        image_files = [file for file in partners if file.role == "image"]
        image_files = [file for file in image_files if file.path.suffix.lower() in RASTER_SUFFIXES | IMAGE_SUFFIXES]
        coarse_matches = match_files(fine_names, coarse_files, "coarse DEM")
        image_matches = match_files(fine_names, image_files, "orthophoto")
        coarse_directories = {file.group: file.role_directory for file in coarse_files}
        paired_groups = {file.group for file in [*coarse_files, *image_files]}

        named_files = [
            file
            if file.role == "fine" and file.group in paired_groups
            else replace(file, name=_get_qualified_name(file))
            for file in primary_files
        ]
        text_paths = {(file.path.parent, file.path.name.lower()): file.path for file in files}
        examples = []
        for name, file in index_by_name(named_files, "fine DEM").items():
            if is_text_grid(file.path) and file.role is None:
                examples.append(self._pair_text_grid(file, text_paths))
                continue
            coarse_file = coarse_matches.get(name) if file.role else None
            if file.role == "fine" and file.group in coarse_directories and not coarse_file:
                raise InputError(f"{file.path} has no file of the same name in {coarse_directories[file.group]}")
            image_file = image_matches.get(name) if file.role else None
            coarse_path = coarse_file.path if coarse_file else None
            image_path = image_file.path if image_file else None
            examples.append(
                Example(name, name.split("/")[0], file.path, coarse_path, image_path, self.data.source_options)
            )
        for file in files:
            if file.path.name.lower().endswith(TEXT_COARSE_SUFFIX) and file.role is None:
                self._pair_text_grid(file, text_paths)  # raises if the fine grid is missing
        return examples + self._create_levelled_pairs(named_files, examples, files)

    def _pair_text_grid(self, file: DataFile, paths: dict[tuple[Path, str], Path]) -> Example:
        stem = file.path.name.rpartition("_")[0]
        fine_path, coarse_path, image_path = (
            paths.get((file.path.parent, stem.lower() + suffix))
            for suffix in (TEXT_FINE_SUFFIX, TEXT_COARSE_SUFFIX, TEXT_IMAGE_SUFFIX)
        )
        if not (fine_path and coarse_path):
            raise InputError(
                f"{file.path} has no partner: both {stem}{TEXT_FINE_SUFFIX} and {stem}{TEXT_COARSE_SUFFIX} are needed"
            )
        name = file.name.rpartition("_")[0]
        return Example(name, name.split("/")[0], fine_path, coarse_path, image_path)

    def _create_levelled_pairs(
        self, primary_files: Sequence[DataFile], examples: Sequence[Example], files: Sequence[DataFile]
    ) -> list[Example]:
        """Return each fine DEM once more, with the coarse DEM of its name in the directory `data.pairs`."""
        if not self.data.pairs:
            return []
        prefix = f"{self.data.pairs}/"
        unsplit_files = [
            replace(file, name=_get_qualified_name(file).removeprefix(prefix))
            for file in files
            if self._is_in_pairs_directory(file)
        ]
        indexes: dict[Path | None, dict[str, DataFile]] = {}  # by split directory
        indexes[None] = index_by_name(select_dems(unsplit_files, {}), "coarse DEM")
        pairs = []
        for file, example in zip(primary_files, examples, strict=True):
            split_directory = file.split_directory
            if file.split == "test" or (split_directory and SPLIT_NAMES.get(split_directory.name.lower()) == "test"):
                continue
            if split_directory and split_directory not in indexes:
                directory = split_directory.parent / self.data.pairs
                candidates = scan_directory(directory, {})[0] if directory.is_dir() else []
                indexes[split_directory] = index_by_name(select_dems(candidates, {}), "coarse DEM")
            index = indexes[split_directory]
            local_name = file.path.relative_to(split_directory or file.path.parent).with_suffix("").as_posix()
            partner = index.get(example.name) or (index.get(local_name) if split_directory else None)
            if partner:
                name = f"{Path(self.data.pairs).name}/{example.name}"
                pairs.append(replace(example, name=name, coarse_path=partner.path, is_levelled=True))
        return pairs

    def validate_examples(self, examples: Sequence[Example]) -> list[Example]:
        pair_validation.check_no_coarse_copies(examples)
        aligned_examples = []
        for example in map(pair_validation.align_pair, examples):
            pair_validation.check_resolution_order(example)
            if not self.data.allow_height_mismatch:
                pair_validation.check_heights(example)
            aligned_examples.append(example)
        return aligned_examples

    def summarize_examples(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Return the range of the pairs' cell size ratios under "pair_ratio", if there are pairs."""
        ratios = [max(example.coarse.grid.get_cell_size_in(example.grid)) for example in examples if example.coarse]
        return {"pair_ratio": [min(ratios), max(ratios)]} if ratios else {}


def find_examples(directory: Path, data: TerrainData | None = None) -> list[Example]:
    """Return the examples of one split, or of one file. Each file is a region, and so is each subdirectory."""
    return list_dataset(directory, TerrainLayout(data or TerrainData()), "eval").splits["test"]
