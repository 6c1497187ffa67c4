import numpy as np
import pytest
from dataset_builders import GREY_IMAGE, MASK, write_tile
from helpers import generate_dem

import dem_jax


def test_summary_has_roles_codes_balance_and_skipped_files(tmp_path):
    for index, split in enumerate(["Train", "val", "test"]):
        write_tile(tmp_path / split / "images/a.tif", 100 * index, values=GREY_IMAGE)
        write_tile(tmp_path / split / "masks/a.tif", 100 * index, values=MASK * 255)
    write_tile(tmp_path / "val/masks/b.tif", values=MASK)
    report = tmp_path / "report.html"
    content = dem_jax.inspect("buildings_finetune", tmp_path, report=report, settings=["data.crop=32"])["sets"]["."]
    train = content["splits"]["train"]
    assert list(content["splits"]) == ["train", "val", "test"]
    assert train["examples"][0]["files"] == {"image": "Train/images/a.tif", "label": "Train/masks/a.tif"}
    assert train["cell_size"] == pytest.approx([1, 1], rel=1e-3)
    assert train["label_codes"] == {"0": "background", "255": "building"}
    assert train["class_balance"]["building"] == pytest.approx(100 * np.mean(MASK))
    assert content["skipped"] == {"val/masks/b.tif": "no partner"}
    assert report.read_text().count('src="data:image/png') == 3  # the map and two sheets


def test_command_shows_the_held_out_strip_and_escapes_names(tmp_path, run_command):
    for name in ("<b>_dem", "<b>_num"):
        write_tile(tmp_path / f"{name}.tif", values=generate_dem((80, 80)))
    report = tmp_path / "report.html"
    status, output, _ = run_command(
        "inspect", "dsrfb_small", "--data", tmp_path, "--report", report, "--set", "data.crop=16"
    )
    assert status == 0
    assert "rows 64 to 79" in output
    assert "quality layer" in output
    assert "<b>" not in report.read_text()


def test_command_reports_overlapping_splits_and_fails(tmp_path, run_command):
    for split in ("train", "val"):
        write_tile(tmp_path / split / "a.tif")
    status, _, error = run_command("inspect", "dsrfb_small", "--data", tmp_path, "--report", tmp_path / "report.html")
    assert status == 1
    assert "overlap" in error
    assert "Map of the splits" in (tmp_path / "report.html").read_text()
