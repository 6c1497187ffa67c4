"""Validates plain data as the config of the task that it names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from dem_jax.config.buildings import BuildingsConfig
from dem_jax.config.schema import Config
from dem_jax.config.terrain import TerrainConfig
from dem_jax.config.values import check_size
from dem_jax.errors import ConfigError

CONFIG_CLASSES: dict[str, type[Config]] = {"terrain": TerrainConfig, "buildings": BuildingsConfig}


def parse_config(raw: Any, origin: str | Path) -> Config:
    """Check a config that is already plain data. `origin` names it in errors."""
    check_size(raw, origin)
    if not isinstance(raw, Mapping) or not isinstance(task := raw.get("task"), str) or task not in CONFIG_CLASSES:
        raise ConfigError(f"{origin}: task: must be one of {', '.join(CONFIG_CLASSES)}")
    try:
        return CONFIG_CLASSES[task].model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = "unknown key" if first["type"] == "extra_forbidden" else first["msg"]
        key = ".".join(map(str, first["loc"]))
        parts = [str(origin), key, cause.removeprefix("Value error, ")]
        raise ConfigError(": ".join(filter(None, parts))) from None
