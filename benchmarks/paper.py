"""Functions shared by the scripts that reproduce the two papers' tables."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dem_jax
from dem_jax.evaluation.table_files import TABLE_FORMATTERS
from dem_jax.evaluation.tables import print_tables

Settings = Annotated[list[str] | None, typer.Option("--set", help="Change a key of the config, as in `train`.")]

dem_jax.keep_freed_memory()
dem_jax.compilation.use_compilation_cache()


def create_symlink(file: Path, directory: Path) -> None:
    """Create a symlink to `file` in `directory`, unless `file` is missing or the link exists."""
    directory.mkdir(parents=True, exist_ok=True)
    if file.exists() and not (directory / file.name).exists():
        (directory / file.name).symlink_to(file.resolve())


def write_tables(result: dict[str, Any], directory: Path) -> None:
    """Print the `result` of `evaluate`, and write its rows to `directory` in every table format."""
    print_tables(result)
    for suffix, writer in TABLE_FORMATTERS.items():
        (directory / f"table{suffix}").write_text(writer(result["rows"]), "utf-8", newline="")
