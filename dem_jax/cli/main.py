"""The command line. Each command parses, calls one function and prints."""

import gc
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
import typer.core
from typer import Option

from dem_jax._internal import allocator, log_setup, signals
from dem_jax._internal.text import escape_unprintable
from dem_jax.cli import evaluation, interop, prediction, training
from dem_jax.cli.messages import replace_keywords_with_flags
from dem_jax.errors import DemJaxError, Interrupted

app = typer.Typer(
    help="Finer elevation models and building footprints.",
    epilog="Example: dem-jax demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (prediction, training, evaluation, interop):
    app.add_typer(commands.app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("dem-jax"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. An error that the user can fix becomes one line and exit status 1."""
    log_setup.configure_logging(replace_keywords_with_flags)
    allocator.keep_freed_memory()
    try:
        with signals.exit_on_signal():
            app(arguments, prog_name="dem-jax")
    except (DemJaxError, OSError, MemoryError) as error:
        message = replace_keywords_with_flags(re.sub(r"\s*\n\s*", " ", str(error)))
        print("dem-jax:", escape_unprintable(message), file=sys.stderr)
        raise SystemExit(128 + error.signal if isinstance(error, Interrupted) else 1) from None


def run() -> None:
    """Run `main` with rare garbage collection, which would otherwise take a fifth of a short run."""
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()  # skips the collection at exit
