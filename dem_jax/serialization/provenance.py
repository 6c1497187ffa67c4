"""Formats the tags that record how an output was produced."""

import importlib.metadata
import json
import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from dem_jax._internal.files import expand_path, resolve_path
from dem_jax._internal.text import escape_unprintable
from dem_jax.serialization.model_file import Model


def _get_public_name(source: object) -> str:
    """Return the name of a file without its directory, or of a URL without its query. Either may be private."""
    if not isinstance(source, str | os.PathLike):
        return type(source).__name__
    text = os.fspath(source)
    path = (
        resolve_path(expand_path(text))
        if text.rstrip("/") in (".", "..")
        else PurePath(re.sub(r"(://.*?)\?.*", r"\1", text))
    )
    return escape_unprintable(path.name)


def format_tags(
    source: object, model: object, loaded_model: Model, rasters: dict[str, object], **settings: Any
) -> dict[str, str]:
    """Return the tags that name the software, the model, the inputs and the settings.

    Args:
        source: The main input.
        model: The model as the user named it.
        loaded_model: That model, loaded.
        rasters: The further inputs, by the name of their option. Entries that are None are omitted.
        **settings: The options. Entries that are None are omitted.
    """
    raster_names = {key: _get_public_name(raster) for key, raster in rasters.items() if raster is not None}
    set_options = {key: value for key, value in settings.items() if value is not None}
    if loaded_model.precision != "float32":
        set_options["precision"] = loaded_model.precision
    return {
        "TIFFTAG_SOFTWARE": f"dem-jax {importlib.metadata.version('dem-jax')}",
        "DEM_JAX_MODEL": _get_public_name(model),
        "DEM_JAX_MODEL_SHA256": loaded_model.digest,
        "DEM_JAX_SETTINGS": json.dumps(set_options | raster_names, default=str),
        "DEM_JAX_SOURCE": _get_public_name(source),
    }


def format_inference_tags(inferences: Mapping[str, Any]) -> dict[str, str]:
    """Return the tag that records `inferences`, whose values must be JSON values."""
    return {"DEM_JAX_INFERRED": json.dumps(inferences)}
