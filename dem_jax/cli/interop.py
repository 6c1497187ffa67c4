"""The commands `convert` and `bench`."""

import atexit
import gc
import re
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core
from typer import Argument, Option

import dem_jax
from dem_jax._internal.imports import import_object
from dem_jax._internal.text import escape_unprintable
from dem_jax.cli.options import Imports, Json, Overwrite, Settings, initialize_process
from dem_jax.errors import InputError

app = typer.Typer()


@app.command(epilog="Example: dem-jax convert terrain terrain.onnx")
def convert(
    src: Annotated[str, Argument(help="The DSRFB authors' .pth; or a shipped name, a model file or a run directory.")],
    dst: Annotated[Path, Argument(help="For a .pth, a .safetensors file. For a model, a .onnx or a .pt file.")],
    overwrite: Overwrite = False,
    modules: Imports = None,
) -> None:
    """Import the DSRFB authors' weights, or export a model to ONNX or PyTorch."""
    initialize_process(modules)
    # The entry point freezes the garbage collector before exit. The nanobind modules that PyTorch's exporter imports
    # would then report their uncollected types as leaks.
    atexit.register(gc.unfreeze)
    print(escape_unprintable(dem_jax.convert(src, dst, overwrite=overwrite)))


class _SizePairCommand(typer.core.TyperCommand):
    """Joins each `--size H W` into one argument, because Typer cannot repeat an option of two values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined = re.sub(r"(--size[\0=]\d+)\0(\d+)", r"\1,\2", "\0".join(args))
        return super().parse_args(ctx, joined.split("\0") if args else [])


@app.command(cls=_SizePairCommand, epilog="Example: dem-jax bench --flax idea:Mine --torch idea:Twin --channels 1")
def bench(
    flax: Annotated[str | None, Option(metavar="MODULE:CLASS", help="A linen or NNX network of your own.")] = None,
    torch: Annotated[str | None, Option(metavar="MODULE:CLASS", help="Its twin in PyTorch, if any.")] = None,
    channels: Annotated[int | None, Option(metavar="N", help="The channels of their input.")] = None,
    case: Annotated[list[str] | None, Option(metavar="NAME", help="Such as unet-train. [default: all]")] = None,
    runner: Annotated[list[str] | None, Option(metavar="NAME", help="Such as jax or torch-compile.")] = None,
    dtype: Annotated[list[str] | None, Option(metavar="NAME", help="float32 (default) or bfloat16.")] = None,
    tf32: Annotated[
        bool | None, Option("--tf32/--no-tf32", help="TF32 on a GPU, for both frameworks. [default: as the commands]")
    ] = None,
    batch: Annotated[list[int] | None, Option(metavar="N", help="A batch to time. Repeat it for a sweep.")] = None,
    size: Annotated[list[str] | None, Option(metavar="H W", help="A size to time. Repeat it for a sweep.")] = None,
    rounds: Annotated[int | None, Option(metavar="N", help="Timed rounds. [default: up to 5]")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="Threads of each runner. [default: the cores]")] = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Runners that compile at once. [default: the CPUs]")] = None,
    config: Annotated[
        str | None, Option("--config", metavar="CONFIG", help="Time this config's training loop and its bare step.")
    ] = None,
    data: Annotated[Path | None, Option(metavar="DIR", help="The data set or cache for --config.")] = None,
    settings: Settings = None,
    steps: Annotated[int | None, Option(metavar="N", help="Steps between checkpoints, with --config.")] = None,
    json: Json = None,
    chart: Annotated[Path | None, Option(metavar="FILE.png", help="Also draw the results.")] = None,
    profile: Annotated[Path | None, Option(metavar="DIR", help="Also write a trace of each runner.")] = None,
    modules: Imports = None,
) -> None:
    """Time JAX against PyTorch on this machine."""
    from dem_jax.bench.tables import print_benchmark
    from dem_jax.bench.worker import disable_gpu_preallocation

    if not all(re.fullmatch(r"\d+,\d+", text) for text in size or ()):
        raise InputError(f"--size takes a height and a width, such as --size 131 257; got {' '.join(size or ())}")
    sizes = [(int(height), int(width)) for height, width in (text.split(",") for text in size or ())]
    if not config:
        disable_gpu_preallocation()  # before the user's module is imported, which may create arrays
    initialize_process(modules)
    result = dem_jax.benchmark(
        flax=flax and import_object(flax), torch=torch and import_object(torch), channels=channels, cases=case,
        runners=runner, dtypes=dtype, tf32=tf32, batch=batch, size=sizes, rounds=rounds, threads=threads, jobs=jobs,
        config=config, data=data, settings=settings or (), steps=steps, json=json, chart=chart, profile=profile,
    )  # fmt: skip
    print_benchmark(result)
