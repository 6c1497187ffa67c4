"""Runs the windows of `footprints` on a Dask cluster, and stores their results so that a stopped run can resume."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from dem_jax._internal import files
from dem_jax.inference import dask_backend, streaming
from dem_jax.inference.change_detection import SourceChangedError
from dem_jax.inference.tile_store import TileStore, check_has_job_file, check_no_unknown_files, read_job
from dem_jax.tasks.buildings.vectorization.tile_results import TileResult
from dem_jax.windows import Window


@contextlib.contextmanager
def open_resumable_backend(scheduler_address: str, dst: Path, job: dict[str, Any]) -> Iterator[streaming.WindowMapper]:
    """Connect to a cluster, and keep each window's result in `DST.parts` until the `with` block succeeds.

    Args:
        scheduler_address: The address of the Dask scheduler.
        dst: The path of the output.
        job: Everything that the results depend on. Stored results of a different job are deleted.

    Yields:
        The `map_windows` function of `stream_buildings`.
    """
    store = TileStore(dst.with_name(f"{dst.name}.parts"), job, ".npz")
    check_has_job_file(store.directory)
    check_no_unknown_files(store.directory)

    def map_in_order(
        vectorize_window: Callable[[Window], TileResult], windows: Sequence[Window], title: str
    ) -> Generator[tuple[Window, TileResult], None, None]:
        if read_job(store.directory) != job:
            files.remove_path(store.directory)
        store.initialize_directory()
        pending_windows = dict.fromkeys(store.find_missing_windows(windows))
        with contextlib.closing(map_unordered(vectorize_window, list(pending_windows), title)) as results:
            for window in windows:
                while window in pending_windows:
                    completed_window, result = next(results)
                    with store.reserve_tile(completed_window) as temporary_path, temporary_path.open("wb") as file:
                        result.write_npz(file)
                    del pending_windows[completed_window]
                with store.get_tile_path(window).open("rb") as stored_file:
                    yield window, TileResult.read_npz(stored_file)

    with dask_backend.connect_to_scheduler(scheduler_address) as map_unordered:
        try:
            yield map_in_order
        except SourceChangedError:
            files.remove_path(store.directory)
            raise
    files.remove_path(store.directory)
