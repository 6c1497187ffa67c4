"""The commands `prepare` and `train`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core
from typer import Option

import dem_jax
from dem_jax._internal.text import escape_unprintable
from dem_jax.cli.options import Config, Data, Imports, Settings, initialize_process
from dem_jax.errors import InputError

app = typer.Typer()


@app.command(epilog="Example: dem-jax prepare dsrfb_paper --data lidar --out cache")
def prepare(
    config: Config,
    data: Data,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the cache.")],
    settings: Settings = None,
) -> None:
    """Write a compressed training cache, to carry to another machine."""
    print(escape_unprintable(dem_jax.prepare(config, data, out, settings=settings or ())))


@app.command(epilog="Example: dem-jax train dsrfb_small --data lidar --workdir runs/small")
def train(
    config: Config,
    data: Data,
    workdir: Annotated[Path, Option(metavar="DIR", help="For checkpoints, metrics and the model.")],
    steps: Annotated[int | None, Option(metavar="N", help="Steps to train, in every stage.")] = None,
    settings: Settings = None,
    distributed: Annotated[bool, Option("--distributed", help="Join the other tasks of a Slurm job.")] = False,
    join: Annotated[
        tuple[str, int, int] | None,
        Option(metavar="HOST:PORT COUNT INDEX", help="Or join processes that were started by hand."),
    ] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Train N runs, in WORKDIR/seed-N.")] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="Train a run for each value, in WORKDIR/KEY=VALUE.")
    ] = None,
    profile: Annotated[
        str | None, Option(metavar="FIRST:LAST", help="Trace these steps with JAX's profiler, for TensorBoard.")
    ] = None,
    modules: Imports = None,
) -> None:
    """Train a model. Run the same command again to resume."""
    if profile and not re.fullmatch(r"\d+:\d+", profile):
        raise InputError(f"--profile takes FIRST:LAST, such as 20:30; got {profile!r}")
    first_step, _, last_step = (profile or "").partition(":")
    if distributed or join:
        from dem_jax.training.distributed import join_hosts

        join_hosts(*join or ())
    initialize_process(modules)
    result = dem_jax.train(
        config,
        data,
        workdir,
        seeds=seeds,
        sweep=_parse_sweeps(sweep or []),
        steps=steps,
        settings=settings or (),
        profile=(int(first_step), int(last_step)) if profile else None,
    )
    for directory in result if isinstance(result, dict) else [workdir]:
        print(escape_unprintable(directory / "model.safetensors"))


def _parse_sweeps(options: list[str]) -> dict[str, Any]:
    from dem_jax.api.config_loading import parse_yaml

    sweep = {}
    for option in options:
        key, _, values = option.partition("=")
        if not values or key in sweep:
            raise InputError(f"--sweep takes KEY=A,B, with another key each time; got {option!r}")
        sweep[key] = parse_yaml(f"[{values}]", f"--sweep {key}")
    return sweep
