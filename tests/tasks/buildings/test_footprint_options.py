"""The options of `footprints`, with a model that detects red pixels."""

import numpy as np
import pytest
import rasterio
import shapely
from helpers import NORTH, WEST, create_red_roof_model, read_buildings, read_raster, write_raster
from matplotlib.image import imread
from rasterio.transform import Affine

import dem_jax
from dem_jax.errors import DemJaxError

# Rows, columns, redness and height of a house of 20 × 30 m, a low shed of 6 × 6 m and a faint roof of 20 × 20 m.
ROOFS = [(np.s_[20:60, 20:80], 200, 9), (np.s_[100:112, 20:32], 200, 2.5), (np.s_[160:200, 160:200], 118, 6)]
COLOUR = np.full((240, 240, 3), (70, 90, 60), "uint8")
SURFACE = np.full((240, 240), 300, "float32")
for cells, red, height in ROOFS:
    COLOUR[cells] = (red, 80, 60)
    SURFACE[cells] = 300 + height


@pytest.fixture
def find_footprints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "image.tif", COLOUR, 0.5)
    write_raster(tmp_path / "dsm.tif", SURFACE, 0.5)

    def run_footprints(image="image.tif", **options):
        dem_jax.footprints(image, "out.gpkg", **{"model": create_red_roof_model(), "overwrite": True} | options)
        return read_buildings("out.gpkg")

    return run_footprints


@pytest.mark.parametrize(
    ("options", "areas"),
    [
        ({}, [36, 600]),
        ({"threshold": 0.1}, [45, 400, 600]),
        ({"min_area": 100}, [600]),
        ({"dsm": "dsm.tif", "min_height": 4}, [600]),
    ],
)
def test_filter_options_select_buildings(find_footprints, options, areas):
    assert sorted(find_footprints(**options)[1]["area_m2"]) == pytest.approx(areas, rel=0.25)


def test_min_height_keeps_buildings_of_unknown_height(find_footprints, tmp_path):
    write_raster(tmp_path / "dsm.tif", SURFACE[:80], 0.5)
    np.testing.assert_array_equal(find_footprints(dsm="dsm.tif", min_height=20)[1]["height_m"], [np.nan])


def test_bounds_clip_every_output(find_footprints, run_command, tmp_path):
    colour = COLOUR.copy()
    box = (WEST + 20, NORTH - 40, WEST + 60, NORTH - 5)
    colour[70:80, 110:120] = 0
    write_raster(tmp_path / "image.tif", colour, 0.5)
    dem_jax.save_model(create_red_roof_model(), "red.safetensors")
    outputs = ["--mask", "m.tif", "--probability", "p.tif", "--preview", "p.png"]
    assert (
        run_command("footprints", "image.tif", "out.gpkg", "--model", "red.safetensors", "--bounds", *box, *outputs)[0]
        == 0
    )
    (house,), _ = read_buildings("out.gpkg")
    assert house.bounds == pytest.approx((WEST + 20, NORTH - 30, WEST + 40, NORTH - 10), abs=0.6)
    expected = np.where(colour[..., 0], colour[..., 0] == 200, np.nan)[10:80, 40:120]
    for name in "m.tif", "p.tif":
        with rasterio.open(name) as file:
            assert tuple(file.bounds) == box
        np.testing.assert_array_equal(np.isnan(read_raster(name)), np.isnan(expected))
        assert np.nanmean(abs(read_raster(name) - expected)) < 0.03
        assert 0 <= np.nanmin(read_raster(name)) <= np.nanmax(read_raster(name)) <= 1
    rows, cols = np.nonzero((imread("p.png")[..., :3] == (1, 1, 0)).all(-1))
    outline_points = shapely.points(box[0] + 0.2 * cols, box[3] - 0.2 * rows)
    assert len(outline_points) > 250
    assert shapely.distance(outline_points, house.boundary).max() < 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 50}, "between 0 and 1"),
        ({"min_area": np.nan}, "`min_area=` must be"),
        ({"min_height": 2}, "needs `dsm=`"),
        ({"bounds": (0, 0, 1, 1)}, "outside"),
        ({"preview": "a.jpg"}, "must end in .png"),
        ({"probability": "image.tif"}, "is an input"),
    ],
)
def test_footprints_rejects_invalid_options(find_footprints, tmp_path, options, message):
    with pytest.raises(DemJaxError, match=message):
        find_footprints(**options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dsm.tif", "image.tif"]


def test_src_crs_applies_only_to_input_without_crs(find_footprints, tmp_path):
    write_raster(tmp_path / "bare.tif", COLOUR, 0.5, crs=None)
    zone_prefixed_transform = Affine(0.5, 0, 32_000_000 + WEST, 0, -0.5, NORTH)
    write_raster(tmp_path / "dsm.tif", SURFACE, crs="EPSG:4647", transform=zone_prefixed_transform)
    assert max(find_footprints("bare.tif", dsm="dsm.tif", src_crs="EPSG:32632")[1]["height_m"]) == pytest.approx(
        9, abs=0.2
    )
    with pytest.raises(DemJaxError, match="its own CRS"):
        find_footprints(dsm="dsm.tif", src_crs="EPSG:4326")


def test_dsm_is_required_only_by_height_dependent_model(find_footprints):
    with pytest.raises(DemJaxError, match="needs `dsm=`"):
        find_footprints(model=create_red_roof_model("data.drop_heights=0"))
    assert len(find_footprints(model=create_red_roof_model("data.drop_heights=0", "saw_heights=false"))[0]) == 2
