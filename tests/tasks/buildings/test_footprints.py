"""Runs `footprints` on common kinds of imagery, with a model that detects red pixels."""

import functools
import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from helpers import (
    NORTH,
    WEST,
    create_red_roof_model,
    generate_red_roof_town,
    read_buildings,
    read_raster,
    write_raster,
)
from rasterio import warp
from rasterio.transform import Affine

import dem_jax
from dem_jax.errors import InputError, ModelError
from dem_jax.serialization import model_file
from dem_jax.tasks.buildings.town import generate_town

SHIPPED_MODEL = model_file.find_model_file("buildings")
TOWN = generate_red_roof_town()
ABOVE_GROUND = (TOWN.surface - 120 - 0.01 * np.arange(240)).astype("float32")


@pytest.fixture(scope="module", autouse=True)
def _use_red_roof_default_model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_file, "WEIGHTS_DIRECTORY", tmp_path_factory.mktemp("weights"))
        dem_jax.save_model(create_red_roof_model(), model_file.WEIGHTS_DIRECTORY / "buildings.safetensors")
        yield


def compute_iou(a, b):
    return ((a == 1) & (b == 1)).sum() / ((a == 1) | (b == 1)).sum()


@pytest.fixture
def image(tmp_path):
    return write_raster(tmp_path / "image.tif", TOWN.colour, 0.5)


@pytest.fixture
def run_footprints(run_command, tmp_path):
    """Run `dem-jax footprints`, and return the mask, the polygons and their fields."""

    def run_cli(image, **options):
        out = tmp_path / "out.gpkg"
        options = options | {"mask": tmp_path / "mask.tif"}
        flags = [(f"--{key}", ",".join(map(str, np.atleast_1d(value)))) for key, value in options.items()]
        status, _, error = run_command("footprints", image, out, "--overwrite", *np.ravel(flags))
        assert status == 0, error
        return read_raster(options["mask"]), *read_buildings(out)

    return run_cli


@pytest.fixture(scope="module")
def get_reference_mask(tmp_path_factory):
    @functools.cache
    def predict_mask(with_dsm):
        directory = tmp_path_factory.mktemp("clean")
        dsm = write_raster(directory / "dsm.tif", ABOVE_GROUND, 0.5) if with_dsm else None
        dem_jax.footprints(
            write_raster(directory / "a.tif", TOWN.colour, 0.5), directory / "a.gpkg", dsm=dsm, mask=directory / "m.tif"
        )
        return read_raster(directory / "m.tif")

    return predict_mask


def test_footprints_writes_valid_polygons_with_attributes(run_footprints, image, tmp_path):
    mask, polygons, fields = run_footprints(image, dsm=write_raster(tmp_path / "dsm.tif", TOWN.surface, 0.5))
    assert compute_iou(mask, TOWN.buildings) > 0.75
    assert shapely.is_valid(polygons).all()
    assert shapely.get_num_coordinates(polygons).mean() < 14
    assert pyogrio.read_info(tmp_path / "out.gpkg")["crs"] == "EPSG:32632"
    np.testing.assert_allclose(fields["area_m2"], shapely.area(polygons), rtol=2e-3)
    assert ((fields["confidence"] > 0.5) & (fields["confidence"] <= 1)).all()
    assert np.median(fields["height_m"]) == pytest.approx(np.median(ABOVE_GROUND[TOWN.buildings]), abs=1)


@pytest.mark.parametrize(
    ("colour", "options"),
    [
        (TOWN.colour.astype("uint16") * 16, {}),
        (TOWN.colour.astype("float32") / 255, {}),
        (np.dstack([TOWN.colour, 255 - TOWN.colour[..., 0]]), {}),
        (np.dstack([TOWN.colour[..., ::-1], TOWN.colour[..., 1]]).astype("uint16"), {"bands": (3, 2, 1)}),
    ],
)
def test_footprints_accepts_bit_depths_and_band_orders(run_footprints, get_reference_mask, tmp_path, colour, options):
    mask, _, fields = run_footprints(write_raster(tmp_path / "a.tif", colour, 0.5), **options)
    assert compute_iou(mask, get_reference_mask(False)) > 0.99
    assert np.isnan(fields["height_m"]).all()


@pytest.mark.parametrize("collar", ["black", "alpha", "white"])
def test_footprints_ignores_collar(run_footprints, tmp_path, collar):
    colour = np.dstack([TOWN.colour, np.full((240, 240), 255, "uint8")])
    colour[:, 160:] = {"black": (0, 0, 0, 255), "alpha": (200, 90, 70, 0), "white": 255}[collar]
    mask, *_ = run_footprints(write_raster(tmp_path / "a.tif", colour, 0.5))
    assert (mask[:, :160] == 1).any()
    assert np.isnan(mask[:, 160:]).all()


def test_footprints_accepts_other_resolutions_and_degrees(run_footprints, get_reference_mask, tmp_path):
    fine = write_raster(tmp_path / "a.tif", TOWN.colour.repeat(4, 0).repeat(4, 1), 0.125)
    assert compute_iou(run_footprints(fine)[0][2::4, 2::4], get_reference_mask(False)) > 0.85
    transform = Affine(0.5 / 55_800, 0, 10, 0, -0.5 / 111_412, 60)
    mask, _, fields = run_footprints(
        write_raster(tmp_path / "a.tif", TOWN.colour, crs="EPSG:4326", transform=transform)
    )
    assert compute_iou(mask, get_reference_mask(False)) > 0.98
    assert fields["area_m2"].sum() == pytest.approx(mask.sum() / 4, rel=0.03)


def test_footprints_is_invariant_to_slope_and_height_unit(run_footprints, get_reference_mask, image, tmp_path):
    hillside = ABOVE_GROUND + 600 + np.float32(0.05) * np.indices((240, 240), "float32")[0]
    mask, _, metres = run_footprints(image, dsm=write_raster(tmp_path / "dsm.tif", hillside, 0.5))
    assert compute_iou(mask, get_reference_mask(True)) > 0.97
    feet = write_raster(tmp_path / "dsm.tif", hillside / np.float32(0.3048), 0.5, attributes={"units": ["foot"]})
    np.testing.assert_allclose(run_footprints(image, dsm=feet)[2]["height_m"], metres["height_m"], atol=0.05)


def test_footprints_accepts_partial_dsm_in_other_crs(run_footprints, get_reference_mask, image, tmp_path):
    source = write_raster(tmp_path / "half.tif", TOWN.surface[:, :160], 0.5)
    with rasterio.open(source) as half, rasterio.vrt.WarpedVRT(half, crs="EPSG:4326", nodata=-9999) as warped:
        rasterio.shutil.copy(warped, tmp_path / "dsm.tif")
    mask, polygons, fields = run_footprints(image, dsm=tmp_path / "dsm.tif")
    assert compute_iou(mask[:, :160], get_reference_mask(True)[:, :160]) > 0.85
    assert mask[:, 160:].any()
    np.testing.assert_array_equal(np.isnan(fields["height_m"]), shapely.get_x(shapely.centroid(polygons)) > WEST + 80)


def test_footprints_rejects_unusable_inputs(run_failing_command, image, tmp_path):
    out = tmp_path / "out.gpkg"
    disjoint_transform = Affine(1, 0, WEST + 9000, 0, -1, NORTH)
    assert "too coarse" in run_failing_command(
        "footprints", image, out, "--dsm", write_raster(tmp_path / "a.tif", TOWN.surface, 30)
    )
    assert "overlap" in run_failing_command(
        "footprints", image, out, "--dsm", write_raster(tmp_path / "a.tif", TOWN.surface, transform=disjoint_transform)
    )
    assert "three colour bands" in run_failing_command("footprints", tmp_path / "a.tif", out)
    assert "is an input" in run_failing_command("footprints", image, out, "--mask", image, "--overwrite")
    assert ".gpkg" in run_failing_command("footprints", image, tmp_path / "out.txt")
    assert "WGS84" in run_failing_command(
        "footprints", write_raster(image, TOWN.colour, 0.5, crs=None), tmp_path / "out.geojson"
    )
    assert not out.exists()


@pytest.mark.parametrize("value", [0, 110])
def test_footprints_writes_empty_layer_without_buildings(run_footprints, tmp_path, value):
    field = (value * np.random.default_rng(0).normal((0.8, 1, 0.6), 0.03, (240, 240, 3))).astype("uint8")
    mask, polygons, fields = run_footprints(write_raster(tmp_path / "a.tif", field, 0.5))
    assert not (mask == 1).any()
    assert not len(polygons)
    assert list(fields) == ["area_m2", "confidence", "height_m"]


def test_footprints_is_independent_of_tile_size(get_reference_mask, image, tmp_path):
    dem_jax.footprints(image, tmp_path / "a.gpkg", mask=tmp_path / "m.tif", tile=64)
    assert compute_iou(read_raster(tmp_path / "m.tif"), get_reference_mask(False)) > 0.97


def test_shipped_model_finds_synthetic_buildings_beside_nodata(tmp_path):
    town = generate_town(3)
    town.colour[:, 160:] = 0
    image = write_raster(tmp_path / "a.tif", town.colour, 0.5)
    dsm = write_raster(tmp_path / "dsm.tif", town.surface, 0.5)
    dem_jax.footprints(image, tmp_path / "a.gpkg", dsm=dsm, mask=tmp_path / "m.tif", model=SHIPPED_MODEL)
    mask = read_raster(tmp_path / "m.tif")
    assert compute_iou(mask[:, :160], town.buildings[:, :160]) > 0.8
    assert not (mask[:, 156:] == 1).any()


def test_geojson_output_is_wgs84(image, tmp_path):
    count = dem_jax.footprints(image, tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert len(features) == count > 0
    assert features[0]["properties"].get("height_m") is None
    centre = np.ravel(warp.transform("EPSG:32632", "EPSG:4326", [WEST + 60], [NORTH - 60]))
    np.testing.assert_allclose(features[0]["geometry"]["coordinates"][0][0], centre, atol=1e-3)


def test_overwrite_keeps_other_geopackage_layers(run_failing_command, image, tmp_path):
    out = tmp_path / "a.gpkg"
    point = shapely.to_wkb([shapely.Point(1, 2)])
    pyogrio.raw.write(out, point, [], [], layer="wells", driver="GPKG", geometry_type="Point", crs="EPSG:4326")
    assert "--overwrite" in run_failing_command("footprints", image, out)
    counts = [dem_jax.footprints(image, out, overwrite=True) for _ in range(2)]
    assert sorted(pyogrio.list_layers(out)[:, 0]) == ["buildings", "wells"]
    assert len(read_buildings(out)[0]) == counts[1]
    assert pyogrio.read_info(out, "wells")["features"] == 1


def test_shipped_model_finds_saturated_roofs_with_nodata_255(tmp_path):
    town = generate_town(3)
    town.colour[town.buildings] = 255
    image = write_raster(tmp_path / "a.tif", town.colour, 0.5, nodata=255)
    dem_jax.footprints(image, tmp_path / "a.gpkg", mask=tmp_path / "m.tif", model=SHIPPED_MODEL)
    assert compute_iou(read_raster(tmp_path / "m.tif"), town.buildings) > 0.7


def evaluate_town(directory, model, codes=(0, 1), **options):
    write_raster(directory / "image/a.tif", TOWN.colour, 0.5)
    write_raster(directory / "label/a.tif", np.array(codes, "uint8")[TOWN.buildings.astype(int)], 0.5)
    return dem_jax.evaluate(model, directory, **options)["rows"][0]


def test_evaluate_uses_label_codes_of_dataset(tmp_path):
    model = create_red_roof_model("data.building_codes=[6]", "data.unlabelled_codes=[0]")
    expected = evaluate_town(tmp_path, model)["iou"]
    assert 75 < expected < 100
    assert evaluate_town(tmp_path, model, (0, 255))["iou"] == expected
    assert evaluate_town(tmp_path, model, (2, 7), building_codes=[7, 8])["iou"] == expected
    with pytest.raises(InputError, match="building_codes="):
        evaluate_town(tmp_path, model, (2, 7))
    with pytest.raises(InputError, match="has the building codes 9"):
        evaluate_town(tmp_path, model, (2, 7), building_codes=[9])


def test_evaluate_handles_empty_and_nan_predictions(tmp_path):
    row = evaluate_town(tmp_path, create_red_roof_model(bias=-1000))
    assert [row[key] for key in ("iou", "f1", "recall", "boundary_f1", "building_f1")] == [0] * 5
    with pytest.raises(ModelError, match="NaN"):
        evaluate_town(tmp_path, create_red_roof_model(bias=np.nan))
