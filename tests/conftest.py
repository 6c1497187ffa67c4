import gc
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Set before JAX loads, and inherited by the commands that tests start.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # on a GPU, the test processes share its memory
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"  # the tolerances assume no TF32
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # compiling takes most of the suite's time
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
# Tests that kill a command or fill its disk can leave half an entry in that shared cache.
os.environ["PYTHONWARNINGS"] = "ignore:Error reading persistent compilation cache"

import hypothesis
import jax
import pytest
from helpers import NORTH, TINY_DSRFB, WEST, generate_dem, write_raster
from rasterio.transform import Affine

import dem_jax
from dem_jax.cli.main import main

gc.set_threshold(200_000)  # tracing allocates many long-lived objects, which each collection rescans
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Run a command in this process, and return its exit status, stdout and stderr."""
    logger = logging.getLogger("dem_jax")
    for name in ("handlers", "propagate"):  # `main` changes both, so restore them afterwards
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run_main(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_main


@pytest.fixture
def run_failing_command(run_command):
    """Run a command that must exit with status 1 and one line on stderr, and return that line."""

    def run_expecting_error(*arguments):
        status, _, error = run_command(*arguments)
        assert status == 1
        assert error.count("\n") == 1, error
        return error

    return run_expecting_error


@pytest.fixture
def dem(tmp_path):
    return write_raster(tmp_path / "dem.tif", generate_dem())


@pytest.fixture(scope="session")
def terrain_set(tmp_path_factory):
    directory = tmp_path_factory.mktemp("terrain")
    for seed, name in enumerate(["train/a", "train/b", "val/c", "test/d", "test/group/e", "test/group/f"]):
        heights = generate_dem((96, 96), seed, grain=5)
        heights[:10, :20] = float("nan")
        write_raster(directory / f"{name}.tif", heights, transform=Affine(2, 0, WEST + 1000 * seed, 0, -2, NORTH))
    return directory


@pytest.fixture(scope="session")
def dsrfb_run(tmp_path_factory, terrain_set):
    directory = tmp_path_factory.mktemp("run")
    dem_jax.train("dsrfb_small", terrain_set, directory, settings=TINY_DSRFB)
    return directory


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("DEM_JAX_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip("no real data; set DEM_JAX_DATA")
    return directory


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """If DEM_JAX_NO_SKIPS is set, fail tests that are skipped for a missing library, but not for missing data."""
    report = yield
    if os.environ.get("DEM_JAX_NO_SKIPS") and report.skipped and "could not import" in str(report.longrepr):
        report.outcome = "failed"
    return report


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "cpu_backend: needs bit-identical training or several devices, so runs on the CPU"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """If the default backend is an accelerator, run a `cpu_backend` test in a subprocess with JAX_PLATFORMS=cpu."""
    if not pyfuncitem.get_closest_marker("cpu_backend") or jax.default_backend() == "cpu":
        return None
    command = [sys.executable, "-m", "pytest", pyfuncitem.nodeid]
    subprocess.run(command, cwd=pyfuncitem.config.rootpath, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
    return True
