"""Keeps compiled programs on disk, so that a second run starts sooner."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import platformdirs

MAX_CACHE_BYTES = 2**31
# JAX writes an entry in place, so a crash can truncate one. It then warns on every run, and never replaces it.
_READ_ERROR = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def _delete_entries_that_fail_to_read(directory: Path) -> None:
    """Replace JAX's warning by the deletion of that program's entries. JAX then stores the one that it compiles."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        match = _READ_ERROR.match(str(message))
        if not match:
            show_warning(message, *args, **kwargs)
            return
        for path in directory.iterdir():
            if path.name.startswith(f"{match[1]}-"):
                path.unlink(missing_ok=True)

    warnings.showwarning = handle_warning


def use_compilation_cache() -> None:
    """Cache compiled programs in the user's cache directory, unless `JAX_COMPILATION_CACHE_DIR` names another.

    The user's cache is limited to `MAX_CACHE_BYTES`, and a damaged entry in it is replaced.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        directory = platformdirs.user_cache_path("dem-jax") / "xla"
        with contextlib.suppress(OSError):  # a read-only home only costs time
            directory.mkdir(parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        _delete_entries_that_fail_to_read(directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
