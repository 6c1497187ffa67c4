"""Heights from a DSM and a DTM."""

import contextlib
import json
import pickle

import numpy as np
import pyogrio
import pytest
from helpers import NORTH, WEST, compute_plane, create_red_roof_model, generate_dem, read_buildings, write_raster
from rasterio import warp
from rasterio.transform import Affine

import dem_jax
from dem_jax.config.buildings import BuildingData
from dem_jax.errors import InputError, OutputError
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.inference import streaming
from dem_jax.tasks.buildings import resumable
from dem_jax.tasks.buildings.inputs import open_inputs
from dem_jax.tasks.buildings.scene import Scene
from dem_jax.windows import get_full_window

SHAPE = (120, 120)
ROOFS = np.zeros(SHAPE, "float32")
ROOFS[10:30, 10:40] = 9
ROOFS[70:90, 60:100] = 5
COLOUR = np.where(ROOFS[..., None] > 0, (200, 80, 60), (70, 90, 60)).astype("uint8")
HILLS = generate_dem(SHAPE, grain=15) / 5
FEET_PER_METER = 1 / 0.3048


@pytest.fixture(autouse=True)
def _write_rasters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "image.tif", COLOUR, 1)
    write_raster(tmp_path / "dsm.tif", HILLS + ROOFS, 1)
    write_raster(tmp_path / "dtm.tif", HILLS, 1)


def open_scene(dsm="dsm.tif", dtm="dtm.tif", src_crs=None, **options):
    inputs = open_inputs("image.tif", dsm, SourceOptions(**options), dtm=dtm, src_crs=src_crs)
    scene = Scene(inputs.image, inputs.dsm, BuildingData(drop_heights=0.3), dtm=inputs.dtm)
    scene.check_dtm()
    return scene


def read_heights(**options):
    return pickle.loads(pickle.dumps(open_scene(**options))).read_heights(get_full_window(SHAPE))


def test_heights_are_dsm_minus_dtm():
    np.testing.assert_allclose(read_heights(), ROOFS, atol=1e-4)


def test_dtm_may_have_another_grid_crs_and_unit(tmp_path):
    write_raster(tmp_path / "dsm.tif", (compute_plane("dsm.tif") + ROOFS).astype("float32"), 1)
    (west,), (north,) = warp.transform("EPSG:32632", "EPSG:4326", [WEST - 100], [NORTH + 100])
    transform = Affine(1e-4, 0, west, 0, -1e-4, north)
    rows, columns = np.indices((40, 50)) + 0.5
    x, y = np.array(warp.transform("EPSG:4326", "EPSG:32632", *(transform @ (columns.ravel(), rows.ravel()))))
    feet = FEET_PER_METER * (0.2 * (x - WEST) - 0.1 * (y - NORTH) + 300).reshape(rows.shape)
    write_raster(tmp_path / "dtm.tif", feet, crs="EPSG:4326", transform=transform, attributes={"units": ["ft"]})
    np.testing.assert_allclose(read_heights(), ROOFS, atol=0.02)


def test_source_options_apply_to_the_raster_that_declares_none(tmp_path):
    write_raster(tmp_path / "dsm.tif", HILLS + ROOFS, 1, attributes={"units": ["m"]})
    write_raster(tmp_path / "dtm.tif", FEET_PER_METER * HILLS, 1, crs=None)
    np.testing.assert_allclose(read_heights(src_crs="EPSG:32632", src_unit="ft"), ROOFS, atol=1e-3)


@pytest.mark.parametrize("fill_value", [np.nan, -9999, 0])
def test_void_in_either_raster_gives_unknown_heights(tmp_path, fill_value):
    rows, columns = np.indices(SHAPE)
    write_raster(tmp_path / "dsm.tif", np.where(rows >= 100, fill_value, HILLS + ROOFS), 1)
    write_raster(tmp_path / "dtm.tif", np.where(columns >= 104, fill_value, HILLS), 1)
    np.testing.assert_allclose(read_heights(), np.where((rows >= 100) | (columns >= 104), np.nan, ROOFS), atol=1e-4)


def test_terrain_model_as_both_rasters_is_withheld():
    assert np.isnan(read_heights(dsm="dtm.tif")).all()


def test_check_refuses_swapped_pair():
    with pytest.raises(InputError, match="appear to be swapped"):
        open_scene("dtm.tif", "dsm.tif")


@pytest.mark.parametrize(
    ("dtm", "message"),
    [
        (HILLS - 47, "47.0 m above"),
        (HILLS + 47, "47.0 m below"),
        (HILLS + 3, "3.0 m below"),
        (HILLS * FEET_PER_METER, "a vertical datum or a unit"),
        (HILLS * np.nan, "no valid cell in common"),
    ],
    ids=["lower", "higher", "slightly_higher", "feet", "empty"],
)
def test_check_refuses_offset_dtm(tmp_path, dtm, message):
    write_raster(tmp_path / "dtm.tif", dtm, 1)
    with pytest.raises(InputError, match=message):
        open_scene()


def test_check_compares_declared_vertical_datums(tmp_path):
    write_raster(tmp_path / "dsm.tif", HILLS + ROOFS, 1, crs="EPSG:32632+5703")
    write_raster(tmp_path / "dtm.tif", FEET_PER_METER * HILLS, 1, crs="EPSG:32632+8228")
    np.testing.assert_allclose(read_heights(), ROOFS, atol=1e-3)
    write_raster(tmp_path / "dtm.tif", HILLS, 1, crs="EPSG:32632+5773")
    with pytest.raises(InputError, match=r"different vertical datums.*1988.*EGM96"):
        open_scene()


def test_check_accepts_pit_that_only_the_dsm_has(tmp_path):
    write_raster(tmp_path / "dsm.tif", HILLS - ROOFS, 1)
    assert open_scene().dtm


def test_scene_refuses_dtm_elsewhere(tmp_path):
    write_raster(tmp_path / "dtm.tif", HILLS, transform=Affine(1, 0, WEST + 9000, 0, -1, NORTH))
    with pytest.raises(InputError, match=r"dtm\.tif does not overlap"):
        open_scene()


def test_footprints_refuses_invalid_dtm_arguments():
    model = create_red_roof_model()
    with pytest.raises(InputError, match="`dtm=` requires `dsm=`"):
        dem_jax.footprints("image.tif", "out.gpkg", dtm="dtm.tif", model=model)
    with pytest.raises(InputError, match="appear to be swapped"):
        dem_jax.footprints("image.tif", "out.gpkg", dsm="dtm.tif", dtm="dsm.tif", model=model)
    with pytest.raises(OutputError, match="input"):
        dem_jax.footprints(
            "image.tif", "out.gpkg", dsm="dsm.tif", dtm="dtm.tif", mask="dtm.tif", model=model, overwrite=True
        )


def test_footprints_measures_and_records_dtm(tmp_path, monkeypatch):
    jobs = []

    def record_job(address, dst, job):
        jobs.append(job)
        return contextlib.nullcontext(streaming.map_windows)

    monkeypatch.setattr(resumable, "open_resumable_backend", record_job)
    write_raster(tmp_path / "dtm.tif", HILLS - 4, 1)
    options = {"dsm": "dsm.tif", "dtm": "dtm.tif", "allow_height_mismatch": True, "scheduler": "mock"}
    dem_jax.footprints("image.tif", "out.gpkg", model=create_red_roof_model(), **options)
    assert sorted(read_buildings("out.gpkg")[1]["height_m"]) == pytest.approx([9, 13], abs=0.01)
    tags = pyogrio.read_info("out.gpkg")
    tags = (tags["layer_metadata"] or {}) | (tags["dataset_metadata"] or {})
    assert json.loads(tags["DEM_JAX_SETTINGS"])["dtm"] == "dtm.tif"
    assert "dtm_unit" in json.loads(tags["DEM_JAX_INFERRED"])
    assert "dtm.tif" in json.dumps(jobs[0]["sources"])
