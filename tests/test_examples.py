"""The worked examples run as they are written, on generated data and with short training."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyogrio
import pytest
from helpers import (
    SHORT_INTERVAL_SETTINGS,
    TINY_DSRFB,
    create_red_roof_model,
    format_overrides,
    generate_dem,
    read_code_blocks,
    read_raster,
    read_shell_commands,
    write_building_dataset,
    write_raster,
)

import dem_jax
from dem_jax.serialization import model_file
from dem_jax.tasks.buildings.town import generate_town


@pytest.fixture
def run_tutorial(run_command, tmp_path, monkeypatch):
    """Run a page's commands in an empty directory, and return their stdout."""
    monkeypatch.chdir(tmp_path)

    def run_page(page, train_overrides=()):
        printed = ""
        for program, *arguments in read_shell_commands(page):
            if program == "dem-jax":
                status, out, error = run_command(
                    *arguments[:1], *(train_overrides if arguments[0] == "train" else ()), *arguments[1:]
                )
                assert status == 0, error
            elif shutil.which(program):
                out = subprocess.run([program, *arguments], capture_output=True, check=True, text=True).stdout
            else:
                pytest.skip(f"could not import GDAL's {program}")
            printed += out
        return printed

    return run_page


def read_expected_output(page):
    return read_code_blocks(page, "text")[-1].splitlines()


@pytest.mark.slow
def test_hillshade_tutorial_runs(run_tutorial, tmp_path):
    with zipfile.ZipFile(tmp_path / "N42E001.hgt.zip", "w") as archive:
        archive.writestr("N42E001.hgt", generate_dem((1201, 1201)).astype(">i2").tobytes())
    assert set(read_expected_output("hillshade.md")) <= set(run_tutorial("hillshade.md").splitlines())
    assert np.std(read_raster("hillshade.tif")) > 5


@pytest.mark.slow
def test_qgis_tutorial_runs(run_tutorial, tmp_path):
    write_raster(tmp_path / "ortho.tif", generate_town(3).colour, 0.5, crs="EPSG:25832")
    printed = run_tutorial("qgis.md").splitlines()
    assert set(read_expected_output("qgis.md")[1:]) <= set(printed)
    count = pyogrio.read_info("buildings.gpkg")["features"]
    assert count > 3
    assert printed[0] == f"buildings.gpkg: {count} buildings"


@pytest.mark.slow
def test_fine_tuning_tutorial_runs(run_tutorial, tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "WEIGHTS_DIRECTORY", tmp_path)
    dem_jax.save_model(create_red_roof_model(), tmp_path / "buildings.safetensors")
    tiles = write_building_dataset(tmp_path / "tiles")
    for path in map(Path, read_code_blocks("fine-tuning.md", "text")[0].split()):
        path.parent.mkdir(parents=True)
        shutil.copy(tiles / path.parent.name / "a.tif", path)
    printed = run_tutorial(
        "fine-tuning.md", ["--steps", 2, *format_overrides(["data.crop=16", *SHORT_INTERVAL_SETTINGS])]
    )
    for line in read_expected_output("fine-tuning.md"):
        assert re.search(" +".join(line.split()[:3]), printed)
    assert Path("north.gpkg").exists()
    assert "was invented" in Path("report.html").read_text("utf-8")


@pytest.mark.slow
def test_custom_network_tutorial_runs(run_tutorial, tmp_path, terrain_set, monkeypatch):
    monkeypatch.delitem(sys.modules, "idea", raising=False)
    (tmp_path / "idea.py").write_text(read_code_blocks("idea.md", "python")[0].replace("1, 2, 4, 8, 4, 2, 1", "1, 2"))
    shutil.copytree(terrain_set, tmp_path / "lidar")
    try:
        printed = run_tutorial("idea.md", format_overrides(TINY_DSRFB))
    finally:
        sys.modules.pop("idea", None)
    for line in read_expected_output("idea.md"):
        assert re.search(" +".join(line.split()[1:3]), printed)
    assert "runs/idea" in Path("scores.tex").read_text("utf-8")
