"""Expands seeds and sweeps into the configs of separate runs."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dem_jax.config import Config
from dem_jax.errors import InputError


def _format_directory_name(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return quote(f"{key}={text}", safe="=,[]{}:+")


def expand_sweep(sweep: Mapping[str, Sequence[Any]]) -> dict[Path, list[str]]:
    """Return the settings of each combination of values, under its relative directory `KEY=VALUE/KEY=VALUE`."""
    for key, values in sweep.items():
        is_list = isinstance(values, list | tuple | range)
        if not is_list or not values or len({_format_directory_name(key, value) for value in values}) < len(values):
            raise InputError(f"sweep[{key!r}] must be a list of distinct values; got {values!r}")
    combinations = itertools.product(*([(key, value) for value in values] for key, values in sweep.items()))
    return {
        Path(*itertools.starmap(_format_directory_name, pairs)): [f"{key}={json.dumps(value)}" for key, value in pairs]
        for pairs in combinations
    }


def expand_seeds(config: Config, seed_count: int) -> dict[Path, list[str]]:
    """Return the settings of `seed_count` seeds from `train.seed`, under their relative directories `seed-N`."""
    if seed_count < 1:
        raise InputError(f"seeds must be a positive integer; got {seed_count!r}")
    stages = config.get_stages()
    runs = {}
    for offset in range(seed_count):
        seed = config.train.seed + offset
        stage_settings = [
            f"stages.{index}.seed={stage.seed + offset * len(stages)}"
            for index, stage in enumerate(stages)
            if stage.seed is not None
        ]
        runs[Path(f"seed-{seed}")] = [f"train.seed={seed}", *stage_settings]
    return runs
