"""Raster outputs are written atomically and never replace an input."""

import errno
import os
import shutil
import signal
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import (
    ROOT,
    file_size_limit,
    generate_dem,
    list_file_names,
    read_raster,
    start_cli_process,
    wait_until,
    write_raster,
)
from rasterio.env import get_gdal_config
from rasterio.transform import Affine

import dem_jax
from dem_jax.errors import InputError, OutputError
from dem_jax.evaluation.tables import print_tables
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile
from dem_jax.serialization.model_file import find_model_file
from dem_jax.tasks.terrain import inference


def test_overwrite_is_required_and_removes_stale_sidecars(run_command, run_failing_command, dem, tmp_path):
    for name in ("out.tif", "out.tif.ovr", "out.tif.aux.xml"):
        (tmp_path / name).write_text("old")
    assert "--overwrite" in run_failing_command("upscale", dem, tmp_path / "out.tif")
    assert (tmp_path / "out.tif").read_text() == "old"
    assert run_command("upscale", dem, tmp_path / "out.tif", "--overwrite")[0] == 0
    assert list_file_names(tmp_path) == ["dem.tif", "out.tif"]


def test_output_cannot_replace_input(run_failing_command, dem, tmp_path):
    rasterio.shutil.copy(dem, tmp_path / "inner.vrt", driver="VRT")
    (tmp_path / "outer.vrt").write_text((tmp_path / "inner.vrt").read_text().replace("dem.tif", "inner.vrt"))
    (tmp_path / "link.tif").symlink_to(dem)
    for source in ("dem.tif", "link.tif", "inner.vrt", "outer.vrt"):
        assert "is an input" in run_failing_command("upscale", tmp_path / source, dem, "--overwrite")
    like = shutil.copy(dem, tmp_path / "like.tif")
    assert "is an input" in run_failing_command("upscale", dem, like, "--like", like, "--overwrite")


def test_output_cannot_be_inside_source_directory(run_failing_command, tmp_path, monkeypatch):
    tile = write_raster(tmp_path / "tiles/north/a.tif", generate_dem())
    monkeypatch.chdir(tmp_path / "tiles")
    for name in ("out.tif", "north/out.vrt"):
        assert "would become a tile of the input" in run_failing_command("upscale", ".", name)
    assert run_failing_command("upscale", ".", tile, "--overwrite")
    assert list_file_names(Path()) == ["north"]
    assert read_raster(dem_jax.upscale_file(".", "../out.tif")).shape == (192, 256)


def test_unwritable_directory_fails_before_prediction(dem, tmp_path, monkeypatch):
    def raise_permission_error(path, *_, **__):  # directory permissions do not apply to root
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(Path, "mkdir", raise_permission_error)
    monkeypatch.setattr("dem_jax.tasks.terrain.upscale_file.Upscaler", None)
    with pytest.raises(OutputError, match=r"cannot write \S*/out\.tif: Permission denied$"):
        dem_jax.upscale_file(dem, tmp_path / "out.tif")


@pytest.mark.parametrize("name", ["out.tif", "out.vrt"])
def test_ungeoreferenced_output_emits_no_warning(tmp_path, name):
    source = write_raster(tmp_path / "dem.tif", generate_dem(), crs=None, transform=None)
    with warnings.catch_warnings(action="error", category=rasterio.errors.NotGeoreferencedWarning):
        out = dem_jax.upscale_file(source, tmp_path / name, scale=1, cog=True, creation_options={"LEVEL": "2"})
    assert read_raster(out).shape == (24, 32)


def test_invalid_input_leaves_no_output(run_failing_command, dem, tmp_path):
    truncated = tmp_path / "cut.tif"
    model = tmp_path / "cut.safetensors"
    out = tmp_path / "out.tif"
    truncated.write_bytes(dem.read_bytes()[:-900])
    model.write_bytes(find_model_file("terrain").read_bytes()[:-900])
    assert "cut.tif" in run_failing_command("upscale", truncated, out)
    assert "missing.tif" in run_failing_command("upscale", tmp_path / "missing.tif", out)
    assert "cut.safetensors" in run_failing_command("upscale", dem, out, "--model", model)
    assert "needs a terrain model" in run_failing_command(
        "upscale", dem, out, "--model", ROOT / "tests/fixtures/format-1/buildings.safetensors"
    )
    assert "does not exist" in run_failing_command("upscale", dem, tmp_path / "no/out.tif")
    assert "only one" in run_failing_command("upscale", dem, out, "--scale", 2, "--resolution", 5)
    assert "coarser" in run_failing_command("upscale", dem, out, "--resolution", 100)
    assert "outside" in run_failing_command("upscale", dem, out, "--bounds", 0, 0, 1, 1)
    assert "COMPRES" in run_failing_command("upscale", dem, out, "--co", "COMPRES=LZW")
    assert "NOPE" in run_failing_command("upscale", dem, out, "--co", "COMPRESS=NOPE")
    assert list_file_names(tmp_path) == ["cut.safetensors", "cut.tif", "dem.tif"]


def test_oversized_output_error_reports_size(run_failing_command, dem, tmp_path):
    assert "GB" in run_failing_command("upscale", dem, tmp_path / "out.tif", "--scale", 1e6)
    band = '<VRTRasterBand dataType="Float32" band="1"/>'
    (tmp_path / "a.vrt").write_text(
        f'<VRTDataset rasterXSize="2000000000" rasterYSize="2000000000">{band}</VRTDataset>'
    )
    assert "2,000,000,000" in run_failing_command("upscale", tmp_path / "a.vrt", tmp_path / "out.tif")


def test_bigtiff_is_selected_by_size():
    choices = [
        GeoTiffProfile().get_creation_options(Grid((n, n), Affine.scale(2)), "GTiff")["BIGTIFF"] for n in (1000, 32000)
    ]
    assert choices == ["NO", "YES"]


@pytest.mark.parametrize("options", [[], ["--cog"]])
def test_full_disk_keeps_previous_output(run_command, dem, tmp_path, options):
    out = dem_jax.upscale_file(dem, tmp_path / "out.tif")  # compiles before the limit applies to the compilation cache
    out.write_text("old")
    with file_size_limit(60_000):
        status, _, error = run_command("upscale", dem, out, "--overwrite", *options)
    assert status == 1
    assert error.splitlines()[-1] == f"dem-jax: cannot write {out}: File too large"
    assert out.read_text() == "old"
    assert list_file_names(tmp_path) == ["dem.tif", "out.tif"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_signal_keeps_previous_output(dem, tmp_path, signal_number):
    out = tmp_path / "out.tif"
    out.write_text("old")
    process = start_cli_process("upscale", dem, out, "--overwrite", "--scale", 400)
    wait_until(lambda: any(path.stat().st_size > 1e5 for path in tmp_path.glob(".*/out.tif")), process)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    assert out.read_text() == "old"
    assert len(list_file_names(tmp_path)) == (3 if signal_number == signal.SIGKILL else 2)
    dem_jax.upscale_file(dem, out, overwrite=True)
    assert list_file_names(tmp_path) == ["dem.tif", "out.tif"]


def test_creation_options_reach_gdal(run_command, dem, tmp_path):
    assert run_command("upscale", dem, tmp_path / "out.tif", "--co", "compress=LERC", "--co", "BLOCKXSIZE=128")[0] == 0
    with rasterio.open(tmp_path / "out.tif") as out:
        assert out.compression.name == "lerc"
        assert out.block_shapes == [(256, 128)]


def test_cog_passes_gdal_validator(run_command, dem, tmp_path):
    assert run_command("upscale", dem, tmp_path / "out.tif", "--cog", "--scale", 40, "--co", "COMPRESS=ZSTD")[0] == 0
    with rasterio.open(tmp_path / "out.tif") as out:
        assert out.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert out.overviews(1)
    validator = ["/usr/bin/python3", "-m", "osgeo_utils.samples.validate_cloud_optimized_geotiff"]
    result = subprocess.run([*validator, "--full-check=yes", tmp_path / "out.tif"], capture_output=True, text=True)
    if "No module named" in result.stderr:
        pytest.skip("could not import GDAL's validator (Debian's python3-gdal)")
    assert "is a valid cloud optimized GeoTIFF" in result.stdout


def test_failed_cog_write_keeps_previous_output(dem, tmp_path):
    out = dem_jax.upscale_file(dem, tmp_path / "out.tif", cog=True, creation_options={"COMPRESS": "NONE"})
    old = out.read_bytes()
    with file_size_limit(len(old) - 10), pytest.raises(OutputError, match=r"out\.tif: File too large"):
        dem_jax.upscale_file(dem, out, cog=True, creation_options={"COMPRESS": "NONE"}, overwrite=True)
    assert out.read_bytes() == old
    assert list_file_names(tmp_path) == ["dem.tif", "out.tif"]


def test_world_file_is_committed_with_raster(dem, tmp_path):
    dem_jax.upscale_file(dem, tmp_path / "out.tif", scale=2, creation_options={"tfw": "YES"})
    assert float((tmp_path / "out.tfw").read_text().split()[0]) == 15


@pytest.mark.parametrize("suffix", [".tif", ".vrt"])
def test_special_characters_in_output_names_are_literal(
    run_command, run_failing_command, dem, tmp_path, monkeypatch, suffix
):
    monkeypatch.chdir(tmp_path)
    expected = dem_jax.upscale(read_raster(dem))
    for name in (" lead", "<b>&amp;", "a!b#c?d=%20", "zip:smile:", "~new", "[a]{b}*é", "esc\x1b[31m\n"):
        status, printed, _ = run_command("upscale", dem, name + suffix)
        assert (status, printed) == (0, name.replace("\x1b", r"\x1b").replace("\n", r"\n") + suffix + "\n")
        np.testing.assert_allclose(read_raster(tmp_path / (name + suffix)), expected, atol=1e-3)
    assert rf"caf\xe9{suffix}: the path of a raster must be UTF-8" in run_failing_command(
        "upscale", dem, f"caf\udce9{suffix}"
    )
    assert r"no  such\x1b/a" in run_failing_command("upscale", dem, f"no  such\x1b/a{suffix}")


def test_print_tables_escapes_special_characters(capsys):
    print_tables({"rows": [{"set": ":smile:\x1b", "file": "[red]a:smile:b\x1b[31m\udce9"}]})
    printed = capsys.readouterr().out
    assert r"set: :smile:\x1b" in printed
    assert r"[red]a:smile:b\x1b[31m\xe9" in printed


def test_source_change_during_run_leaves_no_output(dem, tmp_path, monkeypatch):
    forward = inference._predict_tiles
    monkeypatch.setattr(inference, "_predict_tiles", lambda *arguments: os.utime(dem, (1, 1)) or forward(*arguments))
    with pytest.raises(InputError, match=r"dem\.tif changed during the run"):
        dem_jax.upscale_file(dem, tmp_path / "out.tif")
    assert list_file_names(tmp_path) == ["dem.tif"]


def test_upscale_file_restores_gdal_cache_and_warning_filters(dem, tmp_path):
    upscale_file = dem_jax.upscale_file
    before = get_gdal_config("GDAL_CACHEMAX")
    filters = list(warnings.filters)
    with rasterio.Env():  # in a nested Env, rasterio does not restore GDAL_CACHEMAX
        upscale_file(dem, tmp_path / "out.tif")
        upscale_file(dem, tmp_path / "out.vrt")
        assert get_gdal_config("GDAL_CACHEMAX") == before
    assert warnings.filters == filters


def test_creation_option_disables_predictor(tmp_path, dem):
    for options, predictor in [({}, "3"), ({"PREDICTOR": "1"}, "1")]:
        with rasterio.open(dem_jax.upscale_file(dem, tmp_path / f"{predictor}.tif", creation_options=options)) as out:
            assert out.tags(ns="IMAGE_STRUCTURE").get("PREDICTOR", "1") == predictor
