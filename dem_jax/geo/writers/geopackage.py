"""Copies a GeoPackage that is to be replaced, so that no other program's edit is lost."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import psutil

from dem_jax._internal import files
from dem_jax.errors import OutputError

SIDECAR_PATTERNS = ("{name}-wal", "{name}-shm", "{name}-journal")


def _check_not_open(path: Path) -> None:
    """Raise `OutputError` if an accessible process has `path` open. An idle SQLite reader holds no lock to detect."""
    name = str(files.resolve_path(path))
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if any(file.path == name for file in process.open_files()):
                holder = f"{process.name()}, process {process.pid}"
                raise OutputError(f"{path} is open in another program ({holder}); close it there first")


@contextlib.contextmanager
def lock_exclusively(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection with an exclusive lock on `path`. Raise `OutputError` if another program has it open."""
    _check_not_open(path)
    with contextlib.ExitStack() as stack:
        try:
            database = stack.enter_context(contextlib.closing(sqlite3.connect(files.resolve_path(path), timeout=0)))
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # applies the log of a program that crashed
            tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise OutputError(f"{path} is open in another program; close it there first") from None
            raise OutputError(f"cannot keep the other layers of {path}: {error}") from None
        if tables and "gpkg_contents" not in tables:
            raise OutputError(f"cannot keep the tables of {path}: it is a database, but not a GeoPackage")
        yield database


def copy_database(database: sqlite3.Connection, temporary_path: Path) -> None:
    """Copy `database` to `temporary_path` with SQLite's backup API."""
    try:
        with contextlib.closing(sqlite3.connect(temporary_path)) as destination:
            database.backup(destination)
            destination.execute("PRAGMA journal_mode = DELETE")  # leaves no -wal file beside the copy
    except sqlite3.Error as error:
        raise OSError(None, str(error), temporary_path) from error
