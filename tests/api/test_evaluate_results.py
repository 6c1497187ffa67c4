import json
import re
import shutil
import weakref

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from dataset_builders import GREY_IMAGE, MASK, write_polygons, write_tile
from helpers import NORTH, WEST, generate_dem, write_raster

import dem_jax
from dem_jax.errors import InputError
from dem_jax.tasks.buildings import town
from dem_jax.tasks.terrain.cases import Case


@pytest.mark.slow
def test_terrain_rows_cover_regions_samplings_and_baselines(run_command, terrain_set, tmp_path):
    status, table, _ = run_command("eval", "terrain", terrain_set / "test", "--json", tmp_path / "a.json", "--scale", 4)
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert status == 0
    assert "sampling: noisy" in table
    assert len(rows) == 5 * 3 * 4
    assert list(dict.fromkeys(row["region"] for row in rows)) == ["pooled", "d", "group"]
    assert [(row["model"], row["method"]) for row in rows[2:4]] == [("terrain", "model"), ("terrain", "told")]
    linear_cuts = [row["cut"] for row in rows if (row["method"], row["sampling"]) == ("linear", "tent")]
    assert len(linear_cuts) == 3
    assert min(linear_cuts) > 0
    assert all((row["rmse_low"] is None) == (row["region"] == "d") for row in rows)  # which has one tile


def test_terrain_model_scores_as_its_upscale_output(terrain_set, tmp_path, run_failing_command):
    split = terrain_set / "test"
    inputs = tmp_path / "inputs"
    own = tmp_path / "own"
    dem_jax.evaluate([], split, predictions={"truth": split}, scale=4, samplings=["tent"], save_inputs=inputs)
    (own / "group").mkdir(parents=True)
    for path in (inputs / "tent").rglob("*.tif"):
        dem_jax.upscale_file(path, own / path.relative_to(inputs / "tent"), scale=4)
    rows = dem_jax.evaluate("terrain", split, predictions={"own": own, "truth": split}, scale=4, samplings=["tent"])[
        "rows"
    ]
    cuts = {row["model"]: row["cut"] for row in rows if (row["region"], row["method"]) == ("pooled", "model")}
    assert cuts == pytest.approx({"terrain": cuts["own"], "own": cuts["terrain"], "truth": 100}, abs=1e-3)
    (own / "d.tif").unlink()
    assert "no raster named d" in run_failing_command("eval", split, "--predictions", f"own={own}")
    assert "one --sampling" in run_failing_command(
        "eval", split, "--predictions", f"a={own}", "--sampling=area", "--sampling=tent"
    )


@pytest.mark.slow
def test_footprint_model_scores_as_its_footprints_output(tmp_path):
    scene = town.generate_town()
    image = write_raster(tmp_path / "split/image/a.tif", scene.colour[:160, :160], town.PIXEL_SIZE_M)
    write_raster(
        tmp_path / "split/label/a.tif",
        (scene.surface - scene.surface.min() > 6)[:160, :160].astype("uint8"),
        town.PIXEL_SIZE_M,
    )
    files = {"polygons": tmp_path / "a.gpkg", "mask": tmp_path / "a.tif", "probabilities": tmp_path / "b.tif"}
    assert dem_jax.footprints(image, files["polygons"], mask=files["mask"], probability=files["probabilities"])
    predictions = files | {"labels": tmp_path / "split/label"}
    rows = dem_jax.evaluate("buildings", tmp_path / "split", predictions=predictions, report=tmp_path / "a.html")[
        "rows"
    ]
    iou = {(row["model"], row["method"]): row.get("iou") for row in rows}
    assert iou["polygons", "polygons"] == iou["mask", "polygons"] == iou["buildings", "polygons"] > 0
    assert iou["probabilities", "mask"] == iou["buildings", "mask"]
    assert iou["labels", "polygons"] == 100
    assert "was missed" in (tmp_path / "a.html").read_text()


def test_touching_polygons_as_predictions_score_100(tmp_path):
    write_raster(tmp_path / "image/a.tif", np.full((32, 32, 3), 99, "uint8"), 1)
    boxes = shapely.box(WEST + np.array([2, 9, 10]), NORTH - 20, WEST + np.array([9, 10, 25]), NORTH - 5)
    (tmp_path / "label").mkdir()
    pyogrio.raw.write(
        tmp_path / "label/a.gpkg", shapely.to_wkb(boxes), [], [], geometry_type="Polygon", crs="EPSG:32632"
    )
    row = dem_jax.evaluate([], tmp_path, predictions={"labels": tmp_path / "label"})["rows"][1]
    assert (row["iou"], row["boundary_f1"], row["building_f1"], row["vertices"]) == (100, 100, 100, 4)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (".csv", "'=a|b_&<i>\\$x$"),
        (".md", r"| =a\|b\_\&\<i\>\\\$x\$ |"),
        (".tex", r"=a\textbar{}b\_\&\textless{}i\textgreater{}\textbackslash{}\$x\$ &"),
    ],
)
def test_names_stay_text_in_tables(terrain_set, tmp_path, suffix, expected):
    split = terrain_set / "val"
    table = tmp_path / f"a{suffix}"
    dem_jax.evaluate([], split, predictions={"=a|b_&<i>\\$x$": split}, table=table)
    assert expected in table.read_text()


@pytest.mark.slow
def test_report_is_self_contained_escaped_and_sorted(dsrfb_run, tmp_path):
    for name, grain in ("<b>", 5), ("z", 0.5):
        write_raster(tmp_path / f"split/{name}.tif", generate_dem((64, 64), grain=grain))
    rows = dem_jax.evaluate({"$\\x{$": dsrfb_run}, tmp_path / "split", report=tmp_path / "a.html")["rows"]
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert page.count('src="') == page.count('src="data:image/png') == 11
    assert "Each feedback step" in page
    assert "Loss by step" in page
    cuts = sorted(row["cut"] for row in rows[len(rows) // 3 :] if row["method"] == "model")
    assert re.findall(r"an RMSE (\S+)% below", page) == [f"{cut:.1f}" for cut in cuts]


def test_summary_output_cannot_replace_data(run_failing_command, terrain_set, tmp_path):
    split = shutil.copytree(terrain_set / "val", tmp_path / "val")
    assert ".json" in run_failing_command("eval", "terrain", split, "--json", split / "c.tif")
    assert "one split" in run_failing_command("eval", "terrain", terrain_set)


def test_json_output_cannot_replace_labels(tmp_path, run_failing_command):
    write_raster(tmp_path / "images/a.tif", GREY_IMAGE, 1)
    labels = write_polygons(tmp_path / "labels/a.json", driver="GeoJSON")
    assert "is an input" in run_failing_command("eval", "buildings", tmp_path, "--json", labels)


def test_upsampled_coarse_dem_scores_as_its_upscale_output(tmp_path):
    fine = generate_dem((128, 128), grain=6)
    coarse = fine.reshape(32, 4, 32, 4).mean((1, 3)).repeat(2, 0).repeat(2, 1)
    fine_path = write_raster(tmp_path / "pair/fine/a.tif", fine, 2)
    output = dem_jax.upscale_file(
        write_raster(tmp_path / "pair/coarse/a.tif", coarse, 4), tmp_path / "a.tif", like=fine_path
    )
    _, model_row, file_row = dem_jax.evaluate("terrain", tmp_path / "pair", predictions={"file": output})["rows"]
    assert model_row["rmse"] == pytest.approx(file_row["rmse"], rel=1e-4)


@pytest.mark.parametrize(("level", "nodata"), [(0, None), (255, None), (255, 255)])
@pytest.mark.parametrize("label_name", ["a.tif", "a.geojson"])
def test_missed_black_or_white_roof_is_scored(tmp_path, level, nodata, label_name):
    image = GREY_IMAGE.copy()
    image[:, 20:] = level
    write_raster(tmp_path / "data/image/a.tif", image, 1, nodata=nodata)
    label_path = tmp_path / "data/label" / label_name
    write_raster(label_path, MASK, 1) if label_name == "a.tif" else write_polygons(label_path)
    prediction = write_raster(tmp_path / "a.tif", MASK * (image[..., 0] != level), 1)
    assert dem_jax.evaluate([], tmp_path / "data", predictions={"other": prediction})["rows"][0]["iou"] == 50


def test_label_options_reach_eval_from_the_command_line(tmp_path, run_command):
    write_raster(tmp_path / "image/a.tif", GREY_IMAGE, 1)
    write_polygons(tmp_path / "label/a.geojson", fields={"class": ["building", "tree"]})
    options = ["--label-filter", "class=building", "--unlabelled-codes", "none", "--stretch", "none"]
    prediction = write_raster(tmp_path / "a.tif", MASK, 1)
    run_command("eval", tmp_path, "--predictions", f"all={prediction}", "--json", tmp_path / "a.json", *options)
    assert json.loads((tmp_path / "a.json").read_text())["rows"][0]["precision"] == 50


@pytest.mark.parametrize("names", [["a"], ["image/a", "label/a"]])
def test_raster_that_cannot_fit_is_rejected_before_it_is_read(tmp_path, names):
    for name in names:
        path = write_raster(tmp_path / f"{name}.tif", GREY_IMAGE, 1)
        with rasterio.open(path) as dataset:
            profile = dataset.profile | {"width": 10**6, "height": 10**6, "count": 1, "tiled": True}
        rasterio.open(path, "w", **profile | {"blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}).close()
    with pytest.raises(InputError, match="too large to score"):
        dem_jax.evaluate([], tmp_path, predictions={"truth": path})


def test_terrain_tiles_are_released_after_scoring(tmp_path, monkeypatch):
    for index in range(8):
        write_tile(tmp_path / f"site/{index}.tif", 1000 * index)
    load_case = Case.from_example
    references = []
    live_counts = []

    def load_and_track_case(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        case = load_case(*arguments)
        references.append(weakref.ref(case.truth.values))
        return case

    monkeypatch.setattr(Case, "from_example", load_and_track_case)
    dem_jax.evaluate([], tmp_path, predictions={"truth": tmp_path})
    assert max(live_counts) == 1
