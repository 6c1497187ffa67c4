"""Writes outputs atomically, so that a failure leaves either the old files or the new ones."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dem_jax._internal import signals
from dem_jax._internal.files import StrPath, acquire_lock, expand_path, remove_path, resolve_path
from dem_jax.errors import OutputError

# Names inside a staging directory.
_LOCK_FILE = ".held"
_BACKUP_PREFIX = ".old"
_NEW_SIDECAR_PREFIX = ".new"


@dataclass(frozen=True)
class _Output:
    path: Path  # as the user gave it
    target: Path  # with symbolic links resolved
    is_directory: bool
    overwrite: bool
    sidecars: Sequence[str] = ()

    @property
    def staging_directory(self) -> Path:
        return self.target.with_name(f".{self.target.name}.partial")

    @property
    def temporary_path(self) -> Path:
        return self.staging_directory / self.path.name

    def get_sidecar_paths(self) -> dict[Path, Path]:
        """Return the temporary path of each possible sidecar. A reader looks beside the name that it opened."""

        def format_sidecar(file: Path, pattern: str) -> Path:
            return file.with_name(pattern.format(name=file.name, stem=file.stem))

        return {
            format_sidecar(name, pattern): format_sidecar(self.temporary_path, pattern)
            for name in (resolve_path(self.path.parent) / self.path.name, self.target)
            for pattern in self.sidecars
        }

    def check_overwrite_allowed(self) -> None:
        if not self.target.exists():
            return
        if not (self.target.is_dir() if self.is_directory else self.target.is_file()):
            raise OutputError(f"{self.path} is not a {'directory' if self.is_directory else 'regular file'}")
        if not self.overwrite and not self.is_directory:
            raise OutputError(f"{self.path} exists; use `overwrite=True` to replace it")
        if not self.overwrite and any(self.target.iterdir()):
            raise OutputError(f"{self.path} exists, and is not empty")

    def check_no_input_replaced(self, inputs: Sequence[Path]) -> None:
        for replaced in filter(Path.exists, (self.target, *self.get_sidecar_paths())):
            if any(replaced.samefile(file) for file in inputs):
                raise OutputError(f"{replaced} is an input, so it cannot also be the output")
        if self.is_directory and any(resolve_path(file).is_relative_to(self.target) for file in inputs):
            raise OutputError(f"{self.path} holds an input, so it cannot also hold the output")

    def _clear_staging_directory(self) -> None:
        backup = self.staging_directory / _BACKUP_PREFIX
        if backup.exists() and not self.target.exists():  # a run was killed between two renames
            backup.rename(self.target)
        for leftover in set(self.staging_directory.iterdir()) - {self.staging_directory / _LOCK_FILE}:
            remove_path(leftover)

    @contextlib.contextmanager
    def lock_staging_directory(self) -> Iterator[None]:
        self.staging_directory.mkdir(0o700, exist_ok=True)
        try:
            with acquire_lock(self.staging_directory / _LOCK_FILE, self.path):
                try:
                    self._clear_staging_directory()
                    yield
                finally:
                    with signals.defer_signals(), contextlib.suppress(OSError):
                        self._clear_staging_directory()
                        (self.staging_directory / _LOCK_FILE).unlink()
        finally:
            with contextlib.suppress(OSError):  # another run may be using it
                self.staging_directory.rmdir()

    def prepare_commit(self) -> None:
        self.check_overwrite_allowed()
        for index, sidecar in enumerate(self.get_sidecar_paths().values()):
            if sidecar.exists():
                shutil.copy(sidecar, self.staging_directory / f"{_NEW_SIDECAR_PREFIX}{index}")
        for file in filter(Path.is_file, self.staging_directory.rglob("*")):
            if file.name != _LOCK_FILE:
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())  # some file systems report a full disk only now
        if self.target.exists():
            shutil.copymode(self.target, self.temporary_path)

    def list_backup_renames(self, is_only_output: bool) -> list[tuple[Path, Path]]:
        """Return the renames that move the old files away. A transaction's only file is replaced in one rename."""
        paths = enumerate(self.get_sidecar_paths())
        renames = [(path, self.staging_directory / f"{_BACKUP_PREFIX}{index}") for index, path in paths]
        if self.is_directory or not is_only_output:
            renames.append((self.target, self.staging_directory / _BACKUP_PREFIX))
        return renames

    def list_commit_renames(self) -> list[tuple[Path, Path]]:
        paths = enumerate(self.get_sidecar_paths())
        renames = [(self.staging_directory / f"{_NEW_SIDECAR_PREFIX}{index}", path) for index, path in paths]
        return [*renames, (self.temporary_path, self.target)]


class OutputTransaction:
    """The outputs of one run. Each method reserves a path, and returns the temporary path to write instead.

    Attributes:
        stack: Contexts that are entered here stay open until the transaction has committed.
    """

    def __init__(self, inputs: Iterable[Path], overwrite: bool, stack: contextlib.ExitStack) -> None:
        self.inputs = list(filter(os.path.exists, inputs))
        self.overwrite = overwrite
        self.stack = stack
        self._outputs: list[_Output] = []

    def reserve_file(self, path: StrPath, *, overwrite: bool = False, sidecars: Sequence[str] = ()) -> Path:
        """Reserve a file. `sidecars` are patterns such as `{name}.ovr`, whose old files are replaced or removed."""
        return self._reserve_output(
            _Output(expand_path(path), resolve_path(expand_path(path)), False, overwrite or self.overwrite, sidecars)
        )

    def reserve_summary(self, path: StrPath | None, suffix: str) -> Path | None:
        """Reserve a table, page or picture, if `path` is set. It is always overwritten, so it must have `suffix`."""
        if path and expand_path(path).suffix.lower() != suffix:
            raise OutputError(f"{path} must end in {suffix}")
        return self.reserve_file(path, overwrite=True) if path else None

    def reserve_directory(self, path: StrPath, *, overwrite: bool = False) -> Path:
        """Reserve a directory, which the caller creates. One that is not empty is replaced only with `overwrite`."""
        return self._reserve_output(_Output(expand_path(path), resolve_path(expand_path(path)), True, overwrite))

    def _reserve_output(self, output: _Output) -> Path:
        if any(output.target == other.target for other in self._outputs):
            raise OutputError(f"{output.path} is given for two outputs")
        self._outputs.append(output)
        if not output.target.parent.is_dir():
            raise OutputError(f"cannot write {output.path}: the directory {output.target.parent} does not exist")
        output.check_no_input_replaced(self.inputs)
        output.check_overwrite_allowed()
        self.stack.enter_context(output.lock_staging_directory())
        output.check_overwrite_allowed()  # the run that had the lock may have just committed
        return output.temporary_path

    def _commit_outputs(self) -> None:
        written = [output for output in self._outputs if output.temporary_path.exists()]
        for output in written:
            output.prepare_commit()
        # Every old file is moved away before any new one is moved in, so that a kill cannot leave a mixture.
        renames = [rename for output in written for rename in output.list_backup_renames(len(written) == 1)]
        renames += [rename for output in written for rename in output.list_commit_renames()]
        with signals.defer_signals(), contextlib.ExitStack() as rollback:
            for source, destination in renames:
                if source.exists():
                    source.replace(destination)
                    rollback.callback(destination.replace, source)
            rollback.pop_all()

    def _translate_error(self, error: OSError) -> OutputError:
        file = Path(str(error.filename))
        owners = [o for o in self._outputs if file == o.target or file.is_relative_to(o.staging_directory)]
        names = " and ".join(str(output.path) for output in owners or self._outputs)
        suffix = f": {file}" if error.filename and not owners else ""
        return OutputError(f"cannot write {names}: {error.strerror or error}{suffix}")


@contextlib.contextmanager
def open_output_transaction(inputs: Iterable[Path] = (), *, overwrite: bool = False) -> Iterator[OutputTransaction]:
    """Open a transaction, whose outputs all replace their destinations if the block succeeds, and else none does.

    A temporary path is in `.NAME.partial`, beside its output. If it is never written, the output is left unchanged.

    Args:
        inputs: The files that the run reads, which are never replaced.
        overwrite: Replace files that exist.
    """
    stack = contextlib.ExitStack()
    transaction = OutputTransaction(inputs, overwrite, stack)
    try:
        with stack:
            yield transaction
            transaction._commit_outputs()
    except OSError as error:
        raise transaction._translate_error(error) from error


def write_text(path: StrPath, text: str) -> None:
    """Replace the file at `path` atomically with `text`, in UTF-8."""
    with open_output_transaction(overwrite=True) as transaction:
        transaction.reserve_file(path).write_text(text, "utf-8")
