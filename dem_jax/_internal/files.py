"""Paths and locks."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from dem_jax.errors import OutputError

StrPath = str | os.PathLike[str]


def expand_path(path: StrPath) -> Path:
    """Return `path` with a leading `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path would refuse a file named `~new.tif`)


def resolve_path(path: StrPath) -> Path:
    """Return the absolute path, with every symbolic link resolved."""
    return Path(os.path.realpath(path))


def remove_path(path: Path) -> None:
    """Remove a file or a directory, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def acquire_lock(file: Path, name: Path) -> filelock.AcquireReturnProxy:
    """Lock `file` until the result is released or the process ends. An error calls the locked object `name`."""
    try:
        return filelock.FileLock(file).acquire(timeout=0)
    except filelock.Timeout:
        raise OutputError(f"{name} is in use by another run") from None


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and lock it against other runs."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        acquired_lock = acquire_lock(directory / ".lock", directory)
    except OSError as error:
        raise OutputError(f"cannot write {directory}: {error.strerror}") from error
    with acquired_lock:
        yield
