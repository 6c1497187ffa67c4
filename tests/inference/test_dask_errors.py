"""Errors that a task raises on a Dask worker."""

import os

import pytest

from dem_jax.inference import dask_backend
from dem_jax.windows import Window


def test_task_os_error_is_raised_unchanged(tmp_path):
    distributed = pytest.importorskip("distributed")
    missing_path = str(tmp_path / "missing.tif")
    with (
        distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster,
        dask_backend.connect_to_scheduler(cluster.scheduler_address) as map_windows,
        pytest.raises(FileNotFoundError, match=r"missing\.tif"),
    ):
        list(map_windows(lambda _: os.stat(missing_path), [Window(0, 0, 1, 1)], "Reading"))  # noqa: PTH116
