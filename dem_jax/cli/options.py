"""Options and start-up steps that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer.core
from typer import Argument, Option

from dem_jax._internal.imports import import_module
from dem_jax.errors import InputError

ModelOption = Annotated[str, Option(metavar="M", help="A shipped name, a model file or a run directory.")]
Precision = Annotated[
    Literal["float32", "tf32", "bfloat16"], Option(help="The networks' arithmetic. The last two are faster on a GPU.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output, once the new one is whole.")]
Config = Annotated[str, Argument(help="A YAML file, or the name of a shipped config.")]
Data = Annotated[Path, Option(metavar="DIR", help="A data set, a directory of sets, or a prepared cache.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a config key.")]
SourceCrs = Annotated[str | None, Option(metavar="CRS", help="The CRS of an input that names none, such as EPSG:4326.")]
SourceNodata = Annotated[
    str | None, Option(metavar="VALUE|none", help="An untagged value that marks voids, or none to infer no voids.")
]
SourceUnit = Annotated[str | None, Option(metavar="UNIT", help="The unit of heights that name none, such as m or ft.")]
SourceResolution = Annotated[
    str | None, Option(metavar="METRES|native", help="The cell size from which the DEM was upsampled, if it was.")
]
# A command with this option must have the class StretchCommand, and pass the value through parse_stretch.
Stretch = Annotated[
    tuple[str, str] | None, Option(metavar="MIN MAX|none", help="The image values that map to black and white.")
]
Imports = Annotated[
    list[str] | None, Option("--import", metavar="MODULE", help="First import the module of your own network.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the tiles on Dask.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Also write the figures as JSON.")]


class StretchCommand(typer.core.TyperCommand):
    """Accepts `--stretch none`. An option has a fixed number of values, so the keyword is repeated before parsing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for argument in args:
            if argument.lower() == "--stretch=none":
                expanded_args += ["--stretch", "none", "none"]
            elif argument.lower() == "none" and expanded_args[-1:] == ["--stretch"]:
                expanded_args += ["none", "none"]
            else:
                expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


def parse_stretch(values: tuple[str, str] | None) -> Any:
    """Convert the value of a `Stretch` option to that of the keyword `stretch`, which validates it."""
    return "none" if values == ("none", "none") else values


def parse_integers(text: str | None, option: str) -> list[int] | None:
    """Parse the comma-separated integers that were given for `option`."""
    try:
        return [int(number) for number in text.split(",")] if text else None
    except ValueError:
        raise InputError(f"{option} takes whole numbers with commas between them, such as 3,2,1") from None


def initialize_process(modules: list[str] | None = None) -> None:
    """Enable the compilation cache, and import `modules`."""
    from dem_jax.compilation import use_compilation_cache

    use_compilation_cache()
    for name in modules or ():
        import_module(name)
