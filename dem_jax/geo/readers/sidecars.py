"""Rejects a raster whose sidecar file exists but was not read. GDAL ignores a sidecar that it cannot parse."""

import os
import xml.etree.ElementTree as ET
from pathlib import Path

from rasterio.enums import MaskFlags
from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo.readers import discovery, text_formats


def _find_sidecar(base_name: str, suffixes: list[str]) -> str | None:
    """Return the name of the first existing file with one of `suffixes`, in lower or upper case."""
    names = (base_name + spelling for suffix in suffixes for spelling in (suffix.lower(), suffix.upper()))
    return next((name for name in names if discovery.get_file_size(name) is not None), None)


def _create_error(sidecar: str, raster: str, requirement: str) -> InputError:
    cause = text_formats.diagnose_encoding(sidecar) or requirement
    return InputError(f"{sidecar} was not read with {Path(raster).name}: {cause}")


def check_sidecars_were_read(dataset: DatasetReader) -> None:
    """Raise `InputError` if `dataset` lacks the position, metadata or mask that a file beside it should give."""
    if not dataset.files or not discovery.find_local_file(dataset.files[0]):
        return
    name = dataset.files[0]
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (Path would alter GDAL's /vsi paths)

    if dataset.transform.is_identity and suffix:
        world_suffixes = [f".{suffix[1]}{suffix[-1]}w", f"{suffix}w", ".wld", ".tab"]
        world_file = _find_sidecar(stem, world_suffixes)
        if world_file and world_file not in dataset.files:
            raise _create_error(world_file, name, "a world file must have six numbers, one on each line")

    metadata_file = _find_sidecar(name, [".aux.xml"])
    if metadata_file:
        try:
            with discovery.open_binary(metadata_file) as stream:
                ET.fromstring(stream.read().decode("utf-8-sig", "replace").strip())
        except ET.ParseError as error:
            raise _create_error(metadata_file, name, f"it is not valid XML ({error}); correct or delete it") from None

    mask_file = _find_sidecar(name, [".msk"])
    if mask_file and mask_file not in dataset.files and MaskFlags.per_dataset not in dataset.mask_flag_enums[0]:
        raise InputError(f"{mask_file} was not read with {Path(name).name}: it is not a valid mask")
