import contextlib
import json
import re
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from flax import traverse_util
from rasterio.transform import Affine
from scipy import ndimage

import dem_jax
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.tasks.buildings.town import generate_town

ROOT = Path(__file__).parents[1]
DOC_PATHS = {
    path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
WEST = 500_010
NORTH = 5_200_020
SHORT_INTERVAL_SETTINGS = [
    "train.log_every=2",
    "train.validate_every=4",
    "train.checkpoint_every=4",
    "train.validation_batches=1",
]
# With a constant schedule, runs of any length share one compiled training step.
TINY_DSRFB = [
    "model={name: dsrfb, features: 2, units: 2, steps: 2, zero_init: true}",
    "data.crop=16",
    "train={steps: 12, batch: 4, learning_rate: 0.01, schedule: constant}",
    *SHORT_INTERVAL_SETTINGS,
]


def generate_dem(shape=(24, 32), seed=0, grain=2):
    """Return float32 heights around 500 m: white noise blurred with a sigma of `grain` cells."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), grain)
    return (500 + 30 * field / max(field.std(), 1e-3)).astype("float32")


def write_raster(path, values, pixel=30, driver="GTiff", tags=None, mask=None, attributes=None, **options):
    """Write `values` [H, W] or [H, W, bands] with cells of `pixel` meters in UTM 32N, and return `path`."""
    bands = np.moveaxis(np.atleast_3d(values), 2, 0)
    options = {"crs": "EPSG:32632", "transform": Affine(pixel, 0, WEST, 0, -pixel, NORTH)} | options
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", driver, *bands.shape[:0:-1], len(bands), dtype=bands.dtype, **options) as file:
        file.update_tags(**tags or {})
        for name, value in (attributes or {}).items():
            setattr(file, name, value)
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
    return path


def read_raster(path):
    """Return band 1 as float32, with NaN for nodata."""
    with rasterio.open(path) as file:
        return file.read(1, masked=True).astype("float32").filled(np.nan)


def compute_plane(path):
    """Return the heights of a fixed tilted plane at the cell centers of the raster `path`."""
    with rasterio.open(path) as file:
        rows, cols = np.indices(file.shape) + 0.5
        x, y = file.transform @ (cols, rows)
    return 0.2 * (x - WEST) - 0.1 * (y - NORTH) + 300


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@contextlib.contextmanager
def file_size_limit(size):
    """Simulate a full disk by setting RLIMIT_FSIZE to `size` bytes."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def format_overrides(settings):
    return [part for setting in settings for part in ("--set", setting)]


def start_cli_process(*arguments, **options):
    """Start `dem-jax` in a subprocess, with stdout and stderr piped."""
    command = [sys.executable, "-m", "dem_jax", *map(str, arguments)]
    # A background job ignores SIGINT. A child inherits SIG_IGN, but a handler is reset to SIG_DFL.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_losses(directory):
    records = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record["loss"] for record in records if "loss" in record}


def create_random_variables(module, band_count=1):
    return NetworkAdapter(module, band_count).create_random_variables(16, np.random.default_rng(0))


def generate_red_roof_town():
    """Return a synthetic town of 240 × 240 pixels of 0.5 m, in which only the roofs are red."""
    town = generate_town(3, seed=1)
    town.colour[town.buildings] = (200, 80, 60)
    return town


def create_red_roof_model(*overrides, bias=-6):
    """Return a footprint model whose logit is 5 * relu(red - green) + `bias`, on normalized bands."""
    settings = [
        "model.widths=[1]",
        "edge_model=null",
        "bands=[colour, height]",
        "data={pixel_size: 1, drop_heights: 0.5}",
        "stages=[{name: a, trains: model}]",
    ]
    config = dem_jax.load_config("potsdam", [*settings, *overrides])
    template = traverse_util.flatten_dict(
        config.get_network().create_random_variables(32, np.random.default_rng(0)), sep="/"
    )
    arrays = {key: np.full_like(x, key.endswith(("scale", "var"))) for key, x in template.items()}
    arrays["params/down_0_a/conv/kernel"][1, 1, :2, 0] = 1, -1
    arrays["params/down_0_b/conv/kernel"][1, 1] = 1
    arrays["params/head/kernel"][:] = 5
    arrays["params/head/bias"][:] = bias
    return dem_jax.Model(config, {"model": traverse_util.unflatten_dict(arrays, sep="/")})


def write_building_dataset(directory, with_dsm=True):
    """Write one synthetic town as a footprint data set, and return `directory`."""
    town = generate_town(2)
    write_raster(directory / "image/a.tif", town.colour, 0.5)
    write_raster(directory / "label/a.tif", town.buildings.astype("uint8"), 0.5)
    if with_dsm:
        write_raster(directory / "dsm/a.tif", town.surface, 0.5)
    return directory


def read_buildings(path):
    """Return the polygons of the layer "buildings", and its columns by field name."""
    metadata, _, wkb, columns = pyogrio.raw.read(path, layer="buildings")
    return shapely.from_wkb(wkb), dict(zip(metadata["fields"], columns, strict=True))


def read_code_blocks(page, language):
    """Return the fenced blocks in `language` of the documentation file named `page`."""
    return re.findall(rf"```{language}\n(.*?)```", DOC_PATHS[page].read_text("utf-8"), re.DOTALL)


def read_shell_commands(page):
    """Return each line of the shell blocks of `page` as a list of arguments."""
    return [shlex.split(line, comments=True) for block in read_code_blocks(page, "sh") for line in block.splitlines()]
