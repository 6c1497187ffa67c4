"""Output transactions commit all of their files or none."""

import errno
import os
from pathlib import Path

import pytest

from dem_jax._internal.atomic_write import open_output_transaction, write_text
from dem_jax.errors import OutputError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_directory_tree():
    return {str(path): path.read_text() if path.is_file() else None for path in Path().rglob("*")}


def write_three_outputs():
    with open_output_transaction(overwrite=True) as transaction:
        first = transaction.reserve_file("a", sidecars=["{name}.ovr", "{stem}.aux"])
        directory = transaction.reserve_directory("b")
        last = transaction.reserve_file("c")
        directory.mkdir()
        for temporary_path in (first, Path(f"{first}.aux"), directory / "tile", last):
            temporary_path.write_text("new")


def test_transaction_commits_files_and_sidecars():
    Path("a.ovr").write_text("old")
    write_three_outputs()
    assert read_directory_tree() == {"a": "new", "a.aux": "new", "b": None, "b/tile": "new", "c": "new"}


@pytest.mark.parametrize("failing_call_index", range(7))
def test_transaction_rolls_back_after_failed_rename(monkeypatch, failing_call_index):
    for name in ("a", "a.ovr", "c"):
        Path(name).write_text("old")
    before = read_directory_tree()
    calls = iter(range(100))
    replace = Path.replace

    def fail_once(source, destination):
        if next(calls) == failing_call_index:
            raise OSError(errno.EIO, "Input/output error", str(source))
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises(OutputError, match=r"cannot write .*: Input/output error"):
        write_three_outputs()
    assert read_directory_tree() == before


def test_transaction_rolls_back_after_failed_fsync(monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OutputError, match="No space left"):
        write_three_outputs()
    assert read_directory_tree() == {}


def test_transaction_preserves_symlink_and_mode():
    Path("store").mkdir()
    for name in ("store/real", "store/real.ovr", "a.ovr"):
        Path(name).write_text("old")
    Path("store/real").chmod(0o640)
    Path("a").symlink_to("store/real")
    write_three_outputs()
    assert Path("a").is_symlink()
    assert Path("store/real").stat().st_mode & 0o777 == 0o640
    assert read_directory_tree()["store/real"] == read_directory_tree()["store/real.aux"] == "new"
    assert not list(Path().rglob("*.ovr"))


def test_transaction_locks_path_through_symlink():
    Path("link").symlink_to("a")
    with open_output_transaction() as transaction:
        transaction.reserve_file("a").write_text("first")
        for name in ("a", "link"):
            with pytest.raises(OutputError, match=f"{name} is in use by another run"):
                write_text(name, "second")
        with pytest.raises(OutputError, match="two outputs"):
            transaction.reserve_file("link")
    assert read_directory_tree() == {"a": "first", "link": "first"}


def test_transaction_keeps_concurrently_created_file():
    with pytest.raises(OutputError, match="overwrite="), open_output_transaction() as transaction:
        transaction.reserve_file("a").write_text("output")
        Path("a").write_text("concurrent")
    assert read_directory_tree() == {"a": "concurrent"}


def test_transaction_rejects_inputs_and_nonempty_directories():
    Path("b").mkdir()
    Path("b/in.ovr").write_text("input")
    os.link("b/in.ovr", "hard")
    for message, register_output in [
        ("is an input", lambda transaction: transaction.reserve_file("hard")),
        ("is an input", lambda transaction: transaction.reserve_file("b/in", sidecars=["{name}.ovr"])),
        ("holds an input", lambda transaction: transaction.reserve_directory("b", overwrite=True)),
        ("not a regular file", lambda transaction: transaction.reserve_file("b")),
    ]:
        with (
            pytest.raises(OutputError, match=message),
            open_output_transaction([Path("b/in.ovr")], overwrite=True) as transaction,
        ):
            register_output(transaction)
    with pytest.raises(OutputError, match="not empty"), open_output_transaction(overwrite=True) as transaction:
        transaction.reserve_directory("b")
    assert read_directory_tree() == {"b": None, "b/in.ovr": "input", "hard": "input"}


def test_transaction_recovers_after_killed_run():
    Path(".a.partial/a").mkdir(parents=True)
    Path(".a.partial/.old").write_text("old")
    with pytest.raises(OutputError, match="overwrite="), open_output_transaction() as transaction:
        transaction.reserve_file("a")
    assert read_directory_tree() == {"a": "old"}
