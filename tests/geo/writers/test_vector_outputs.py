"""Vector outputs are written atomically and preserve concurrent edits to a GeoPackage."""

import contextlib
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyogrio
import pytest
import shapely
from helpers import NORTH, WEST, file_size_limit, list_file_names, read_raster, write_raster
from rasterio.crs import CRS

import dem_jax
from dem_jax import demo
from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax.errors import InputError, OutputError
from dem_jax.geo.writers.vector import reserve_polygon_file
from dem_jax.tasks.buildings.vectorization.scene_polygons import Buildings

BOXES = shapely.box(WEST + 2 * np.arange(400), NORTH - 4, WEST + 2 * np.arange(400) + 1, NORTH)


def write_boxes(path, count=400, on_prediction=lambda: None, crs="EPSG:32632"):
    with open_output_transaction(overwrite=True) as transaction:
        write_polygons = reserve_polygon_file(transaction, path, CRS.from_user_input(crs))
        on_prediction()
        write_polygons([(part, {}) for part in np.array_split(BOXES[:count], 2)], dict)


def fail_if_called():
    pytest.fail("prediction started before the output was checked")


def count_rows(path, table):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def geopackage(tmp_path):
    path = tmp_path / "a.gpkg"
    roads = shapely.to_wkb(BOXES[:3])
    pyogrio.raw.write(path, roads, [], [], layer="roads", driver="GPKG", geometry_type="Polygon", crs="EPSG:32632")
    return path


@pytest.mark.parametrize(
    ("statements", "is_process_visible"),
    [
        ("SELECT * FROM roads", True),
        ("BEGIN; SELECT * FROM roads", False),
        ("BEGIN IMMEDIATE", False),
        ("BEGIN EXCLUSIVE", False),
        ("PRAGMA journal_mode = WAL; SELECT * FROM roads", False),
    ],
)
def test_open_geopackage_fails_before_prediction(geopackage, monkeypatch, statements, is_process_visible):
    if not is_process_visible:  # another user's process is detectable only by its lock
        monkeypatch.setattr(psutil, "process_iter", list)
    with contextlib.closing(sqlite3.connect(geopackage)) as connection:
        connection.executescript(statements)
        with pytest.raises(OutputError, match=r"a\.gpkg is open in another program"):
            write_boxes(geopackage, on_prediction=fail_if_called)
    assert list_file_names(geopackage.parent) == ["a.gpkg"]
    assert count_rows(geopackage, "roads") == 3


def test_geopackage_keeps_concurrent_edits(geopackage):
    program = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.executescript("PRAGMA journal_mode = WAL; DELETE FROM roads WHERE fid = 1")
os._exit(0)  # a crash, which leaves the edit in the log
"""
    write_boxes(
        geopackage, on_prediction=lambda: subprocess.run([sys.executable, "-c", program, geopackage], check=True)
    )
    assert list_file_names(geopackage.parent) == ["a.gpkg"]
    assert (count_rows(geopackage, "roads"), count_rows(geopackage, "buildings")) == (2, 400)

    with contextlib.ExitStack() as stack, pytest.raises(OutputError, match="open in another program"):
        write_boxes(
            geopackage, 5, on_prediction=lambda: stack.enter_context(contextlib.closing(sqlite3.connect(geopackage)))
        )
    assert count_rows(geopackage, "buildings") == 400


def test_unwritable_vector_fails_before_prediction(tmp_path):
    (tmp_path / "text.gpkg").write_text("mine" * 100)
    with contextlib.closing(sqlite3.connect(tmp_path / "other.gpkg")) as database:
        database.execute("CREATE TABLE mine (a)")
    for name in ("text.gpkg", "other.gpkg"):
        with pytest.raises(OutputError, match=f"cannot keep .*{name}"):
            write_boxes(tmp_path / name, on_prediction=fail_if_called)
    with pytest.raises(InputError, match="WGS84"):
        write_boxes(tmp_path / "a.geojson", on_prediction=fail_if_called, crs='LOCAL_CS["site",UNIT["metre",1]]')


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
@pytest.mark.parametrize("missing_bytes", [3, 50_000])
def test_full_disk_leaves_no_vector_file(tmp_path, name, missing_bytes):
    path = tmp_path / name
    write_boxes(path)
    size = path.stat().st_size
    path.unlink()
    with (
        file_size_limit(size - missing_bytes),
        pytest.raises(OutputError, match=f"{name}: .*(is the disk full|too large)"),
    ):
        write_boxes(path)
    assert list_file_names(tmp_path) == []


@pytest.mark.parametrize("name", ["new!out", "a;b?c#d", "directory!/out", "caf\udce9"])
def test_special_characters_in_vector_names_are_literal(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("directory!").mkdir()
    Path("out.geojson").write_text("mine")
    for count in (2, 3):
        write_boxes(Path(f"{name}.geojson"), count)
        write_boxes(Path(f"{name}.gpkg"), count)
    assert (
        len(json.loads(Path(f"{name}.geojson").read_bytes())["features"])
        == count_rows(f"{name}.gpkg", "buildings")
        == 3
    )
    assert Path("out.geojson").read_text() == "mine"
    assert len(list(Path().rglob("*"))) == 4


def test_polygons_and_mask_commit_atomically(tmp_path, monkeypatch):
    image = write_raster(tmp_path / "image.tif", np.full((16, 16, 3), 99, "uint8"), 1)
    out = tmp_path / "a.gpkg"
    mask = tmp_path / "mask.tif"
    monkeypatch.setattr(
        "dem_jax.tasks.buildings.footprints.stream_buildings", lambda *_: (Buildings(BOXES[:2], {}) for _ in "1")
    )
    mask.write_text("old")
    with file_size_limit(20_000), pytest.raises(OutputError, match=r"cannot write \S*a\.gpkg:"):
        dem_jax.footprints(image, out, mask=mask, overwrite=True)
    assert list_file_names(tmp_path) == ["image.tif", "mask.tif"]
    assert mask.read_text() == "old"
    dem_jax.footprints(image, out, mask=mask, overwrite=True)
    assert count_rows(out, "buildings") == 2
    assert read_raster(mask).sum() == 8


def test_failed_demo_leaves_no_output(tmp_path, monkeypatch):
    def write_and_interrupt(source, result):
        result.write_text("new")
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "_run_terrain_demo", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        dem_jax.run_demo(tmp_path)
    assert list_file_names(tmp_path) == []


def test_geopackage_version_is_1_2(tmp_path):
    path = tmp_path / "a.gpkg"
    write_boxes(path)
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (10200,)
