import concurrent.futures
import socket
import subprocess
import sys
import time

import numpy as np
import pyogrio
import pytest
from helpers import generate_dem, read_raster, write_raster

import dem_jax
from dem_jax.errors import InputError, OutputError
from dem_jax.inference import dask_backend
from dem_jax.tasks.buildings import town
from dem_jax.tasks.buildings.vectorization.tile_results import TileResult
from dem_jax.windows import Window


@pytest.fixture
def workers(tmp_path_factory):
    """Yield the address of a local scheduler and its two worker processes."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--host",
            "127.0.0.1",
        ]
        command += [
            "--nthreads",
            "1",
            "--no-nanny",
            "--no-dashboard",
            "--local-directory",
            tmp_path_factory.mktemp("dask"),
        ]
        processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        yield cluster.scheduler_address, processes
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_cluster_resumes_and_survives_killed_worker(workers, dem, tmp_path, monkeypatch):
    address, processes = workers
    saved = []
    save = TileResult.write_npz
    image = write_raster(tmp_path / "a.tif", town.generate_town().colour[:160, :160], town.PIXEL_SIZE_M)
    out = tmp_path / "a.gpkg"

    def save_with_failures(tile_result, file):
        saved.append(save(tile_result, file))
        if len(saved) == 2:
            processes[0].kill()
        if len(saved) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(TileResult, "write_npz", save_with_failures)
    with pytest.raises(KeyboardInterrupt):
        dem_jax.footprints(image, out, tile=64, scheduler=address)
    assert not out.exists()
    next(tmp_path.glob("a.gpkg.parts/*.npz")).write_text("damaged")
    building_count = dem_jax.footprints(image, out, tile=64, scheduler=address)
    assert building_count > 0
    assert building_count == dem_jax.footprints(image, tmp_path / "b.gpkg", tile=64)
    assert not (tmp_path / "a.gpkg.parts").exists()
    assert len(saved) == 9 + 2  # the interrupted tile and the corrupt tile are saved twice
    assert list(pyogrio.raw.read(out)[2]) == list(pyogrio.raw.read(tmp_path / "b.gpkg")[2])
    fine = read_raster(dem_jax.upscale_file(dem, tmp_path / "out.vrt", scale=100, scheduler=address))
    np.testing.assert_allclose(fine, dem_jax.upscale(read_raster(dem), scale=100), atol=1e-4)


@pytest.mark.slow
def test_cluster_fills_voids_and_writes_both_layers(workers, tmp_path):
    heights = generate_dem()
    heights[8:14, 10:20] = np.nan
    source = write_raster(tmp_path / "dem.tif", heights)
    outputs = {"uncertainty": tmp_path / "b.vrt", "hillshade": tmp_path / "shade.tif"}
    dem_jax.upscale_file(source, tmp_path / "a.vrt", fill_voids=True, scheduler=workers[0], **outputs)
    expected = dem_jax.upscale(heights, fill_voids=True, uncertainty=True)
    np.testing.assert_allclose([read_raster(tmp_path / name) for name in ("a.vrt", "b.vrt")], expected, atol=1e-4)
    assert np.isfinite(read_raster(tmp_path / "shade.tif")).all()


def test_scheduler_requires_vrt_output(run_failing_command, dem, tmp_path):
    assert ".vrt" in run_failing_command("upscale", dem, tmp_path / "out.tif", "--scheduler", "127.0.0.1:1")


def test_scheduler_loss_leaves_resumable_mosaic(dem, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    messages = []
    out = tmp_path / "out.vrt"
    monkeypatch.setattr(dask_backend._logger, "warning", messages.append)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
            address = cluster.scheduler_address
            future = pool.submit(dem_jax.upscale_file, dem, out, scheduler=address)
            while not (messages or future.done()):
                time.sleep(0.01)
        with pytest.raises(OutputError, match="run the same command"):
            future.result()
    assert messages == [f"waiting for a worker to join {address}"]
    np.testing.assert_allclose(
        read_raster(dem_jax.upscale_file(dem, out)), dem_jax.upscale(read_raster(dem)), atol=1e-4
    )


def test_unreachable_scheduler_keeps_previous_mosaic(dem, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(dask_backend, "_CONNECT_TIMEOUT_SECONDS", 0.1)
    out = dem_jax.upscale_file(dem, tmp_path / "out.vrt")
    old = read_raster(out)
    with socket.socket() as unlistening_socket, pytest.raises(InputError, match="cannot reach"):
        unlistening_socket.bind(("127.0.0.1", 0))
        dem_jax.upscale_file(
            dem, out, scale=4, overwrite=True, scheduler=f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
    np.testing.assert_array_equal(read_raster(out), old)


def test_worker_import_error_names_module():
    distributed = pytest.importorskip("distributed")

    class Unknown:
        def __reduce__(self):
            return __import__, ("own_missing_network",)

    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
        ) as cluster,
        dask_backend.connect_to_scheduler(cluster.scheduler_address) as map_on_cluster,
        pytest.raises(InputError, match=r"a worker cannot import .*own_missing_network"),
    ):
        next(map_on_cluster(Unknown(), [Window(0, 0, 1, 1)], ""))
