"""Reads common kinds of images and surface models into network inputs."""

import pickle

import numpy as np
import pytest
import rasterio
import shapely
from helpers import NORTH, WEST, generate_dem, write_raster
from rasterio.transform import Affine
from scipy import ndimage

from dem_jax.config.buildings import BuildingData
from dem_jax.errors import InputError
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.tasks.buildings.raster_outputs import create_mask_reader
from dem_jax.tasks.buildings.scene import Scene
from dem_jax.tasks.buildings.town import generate_town
from dem_jax.windows import get_full_window, subdivide_window

TOWN = generate_town(3, seed=1)
FULL_WINDOW = get_full_window(TOWN.buildings.shape)
ROWS, COLS = np.indices(FULL_WINDOW.shape)
DIAMOND = abs(ROWS - 120) + abs(COLS - 120) < 135
RED, GREEN, BLUE = np.moveaxis(TOWN.colour, -1, 0)


@pytest.fixture
def open_image(tmp_path):
    def write_and_open(values, pixel=1, name="a.tif", **options):
        return Imagery(write_raster(tmp_path / name, values, pixel, **options))

    return write_and_open


@pytest.fixture
def reference_colors(open_image):
    return open_image(TOWN.colour, name="plain.tif").read(FULL_WINDOW)


@pytest.mark.parametrize(
    ("clouds", "gain", "level", "dtype"),
    [
        ([(30, 30, 30)], 8, 8000, "uint16"),
        ([(20, 20, 150)], 8, 8000, "uint16"),
        ([(30, 30, 15), (200, 60, 20), (90, 190, 25)], 8, 8000, "uint16"),
        ([(30, 30, 30)], 8, 90_000, "uint16"),  # saturated
        ([(30, 30, 30)], 0.5, 240, "uint8"),
        ([(30, 30, 30)], 0.001, 0.9, "float32"),
    ],
)
def test_stretch_ignores_clouds(open_image, clouds, gain, level, dtype):
    cloud_fraction = np.max([np.clip((r - np.hypot(ROWS - y, COLS - x)) / 10, 0, 1) for y, x, r in clouds], 0)[
        ..., None
    ]
    ground = TOWN.colour * float(gain)
    cloud = level * generate_dem(FULL_WINDOW.shape, grain=5)[..., None] / 500
    cloudy = (ground * (1 - cloud_fraction) + cloud * cloud_fraction).clip(0, 255 if dtype == "uint8" else 65535)
    change = open_image(cloudy.astype(dtype)).read(FULL_WINDOW) - open_image(ground.astype(dtype), name="b.tif").read(
        FULL_WINDOW
    )
    assert np.abs(change[cloud_fraction[..., 0] == 0]).mean() < 0.05


@pytest.mark.parametrize("white", [TOWN.buildings, ~TOWN.buildings & (GREEN > 70)], ids=["roofs", "snow"])
def test_stretch_includes_white_roofs_and_snow(open_image, white):
    bright = np.random.default_rng(0).integers(200, 240, TOWN.colour.shape, "uint8")
    colour = open_image(np.where(white[..., None], bright, TOWN.colour // 2), 0.5).read(FULL_WINDOW)
    assert colour[white].mean() == pytest.approx(0.91, abs=0.02)


@pytest.mark.parametrize(("level", "nodata"), [(255, 255), (255, None), (0, 0), (0, None)])
def test_collar_mask_includes_jpeg_fringe(open_image, level, nodata):
    framed = np.where(DIAMOND[..., None], TOWN.colour, np.uint8(level))
    np.testing.assert_array_equal(
        open_image(framed, nodata=nodata).read_nodata_mask(FULL_WINDOW)[RED > 32], ~DIAMOND[RED > 32]
    )
    lossy = open_image(framed, nodata=nodata, name="b.tif", compress="JPEG", photometric="YCBCR", tiled=True)
    nodata_mask = lossy.read_nodata_mask(FULL_WINDOW)
    assert nodata_mask[~ndimage.binary_dilation(DIAMOND, iterations=4)].all()
    assert nodata_mask[ndimage.binary_erosion(DIAMOND, iterations=4)].mean() < 0.002
    for window in subdivide_window(FULL_WINDOW, (50, 70)):
        np.testing.assert_array_equal(lossy.read_nodata_mask(window), nodata_mask[window.to_slices(FULL_WINDOW)])


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_saturated_roof_is_not_nodata(open_image, dtype):
    white = np.iinfo(dtype).max
    values = TOWN.colour.astype(dtype) * (white // 255)
    values[TOWN.buildings] = values[:, 230:] = values[50:190, :20] = white
    colour = open_image(values, nodata=white).read(FULL_WINDOW)
    assert (colour[50:190, :20] == 1).all()
    assert (colour[:, :210][TOWN.buildings[:, :210]] == 1).all()
    assert np.isnan(colour[:, 230:]).all()


@pytest.mark.parametrize("kind", ["black", "mask", "nodata", "nan"])
def test_mask_output_propagates_nodata(open_image, kind):
    nodata_mask = np.zeros(FULL_WINDOW.shape, bool)
    nodata_mask[100:130, 100:130] = True
    fill, dtype, options = {
        "black": (0, "uint8", {}),
        "mask": (255, "uint8", {"mask": ~nodata_mask, "nodata": 255}),
        "nodata": (65535, "uint16", {"nodata": 65535}),
        "nan": (np.nan, "float32", {}),
    }[kind]
    house = shapely.box(WEST + 90, NORTH - 110, WEST + 110, NORTH - 100)
    imagery = open_image(np.where(nodata_mask[..., None], np.array(fill, dtype), TOWN.colour), **options)
    mask = create_mask_reader(Scene(imagery, None, BuildingData()), np.array([house]))(FULL_WINDOW)
    np.testing.assert_array_equal(mask == 255, nodata_mask)
    assert (mask == 1).sum() == 100


@pytest.mark.parametrize(
    "descriptions",
    [
        ["coastal", "blue", "green", "red_edge", "red", "nir"],
        ["Coastal Blue", "Blue (490 nm)", "Green", "RedEdge", "Red", "Near infra-red"],
        ["green_i", "SR_B2 blue", "B03 - green", "red edge 1", "B04 - red", "B08"],
        ["C", "B", "G", "RE", "R", "N"],
        ["Küste", "Blau", "Grün", "Gelb", "Rot", "Infrarot"],
    ],
)
def test_imagery_selects_bands_by_description(open_image, reference_colors, descriptions):
    stack = open_image(np.dstack([~RED, BLUE, GREEN, ~GREEN, RED, ~BLUE]), attributes={"descriptions": descriptions})
    np.testing.assert_array_equal(stack.read(FULL_WINDOW), reference_colors)


def test_band_descriptions_override_color_interpretation(open_image):
    assert open_image(TOWN.colour, attributes={"descriptions": ["blue", "green", "red"]}).bands == [3, 2, 1]
    assert open_image(TOWN.colour, attributes={"descriptions": ["nir", "red", "green"]}).bands == [2, 3, 3]


def test_imagery_expands_palette(open_image, tmp_path):
    palette, indices = np.unique((TOWN.colour // 32 * 32 + 16).reshape(-1, 3), axis=0, return_inverse=True)
    indices = indices.reshape(FULL_WINDOW.shape).astype("uint8")
    with rasterio.open(write_raster(tmp_path / "p.tif", indices, 1), "r+") as file:
        file.write_colormap(1, dict(enumerate(palette.tolist())))
    np.testing.assert_array_equal(
        Imagery(tmp_path / "p.tif").read(FULL_WINDOW), open_image(palette[indices]).read(FULL_WINDOW)
    )


def test_imagery_replicates_grayscale_band(open_image):
    expected = open_image(np.dstack([GREEN] * 3), name="b.tif").read(FULL_WINDOW)
    np.testing.assert_array_equal(open_image(GREEN).read(FULL_WINDOW), expected)
    np.testing.assert_array_equal(open_image(~GREEN, photometric="MINISWHITE").read(FULL_WINDOW), expected)
    with_alpha = open_image(np.dstack([GREEN, DIAMOND * np.uint8(255)]), alpha="YES").read(FULL_WINDOW)
    np.testing.assert_allclose(with_alpha, np.where(DIAMOND[..., None], expected, np.nan), atol=0.03)
    with pytest.raises(InputError, match="bands="):
        open_image(TOWN.surface)


def test_imagery_pickle_preserves_bands_and_crs(tmp_path):
    copy = pickle.loads(
        pickle.dumps(Imagery(write_raster(tmp_path / "a.tif", TOWN.colour, 1, crs=None), (3, 2, 1), "EPSG:32632"))
    )
    assert copy.bands == [3, 2, 1]
    assert copy.grid.crs == "EPSG:32632"


@pytest.fixture
def read_ndsm(open_image, tmp_path):
    def compute_ndsm(surface, **settings):
        dsm = Elevation(write_raster(tmp_path / "dsm.tif", surface.astype("float32"), 1))
        return Scene(open_image(TOWN.colour), dsm, BuildingData(**settings)).read_heights(FULL_WINDOW)

    return compute_ndsm


HILLS = generate_dem(FULL_WINDOW.shape, grain=40) / 3
HOUSE = (abs(ROWS - 100) < 7) & (abs(COLS - 100) < 9)


@pytest.mark.parametrize("land", [300 + 0.01 * COLS, HILLS], ids=["flat", "hills"])
def test_scene_ignores_bare_earth_dsm(read_ndsm, caplog, land):
    assert np.isnan(read_ndsm(land, drop_heights=0.3)).all()
    assert "dsm.tif: it shows no buildings" in caplog.text


@pytest.mark.parametrize(("land", "roofs"), [(300, 3 * HOUSE), (HILLS, 8 * TOWN.buildings)], ids=["bungalow", "town"])
def test_scene_uses_sparse_or_hilly_dsm(read_ndsm, land, roofs):
    assert np.median(read_ndsm(land + roofs, drop_heights=0.3)[roofs > 0]) >= roofs.max() - 0.5


def test_scene_keeps_flat_dsm_when_heights_are_required(read_ndsm):
    np.testing.assert_allclose(read_ndsm(np.full(FULL_WINDOW.shape, 0.25), ground="zero"), 0.25)


@pytest.mark.parametrize("land", [300, -20, 0.1 * COLS], ids=["plateau", "polder", "coast"])
def test_scene_estimates_nonzero_ground(read_ndsm, land):
    roofs = 8.0 * TOWN.buildings + 0.5
    np.testing.assert_array_equal(read_ndsm(roofs, ground="zero"), roofs)
    assert np.abs(read_ndsm(land + roofs, ground="zero") - roofs).mean() < 1


def test_scene_bounds_reads_of_fine_dsm(open_image, tmp_path, monkeypatch):
    fine = TOWN.surface.repeat(4, 0).repeat(4, 1)
    dsm = Elevation(write_raster(tmp_path / "dsm.tif", fine, 0.25))
    read_sizes = []
    monkeypatch.setattr(
        dsm,
        "read",
        lambda window, read_window=dsm.read: read_sizes.append(np.prod(window.shape)) or read_window(window),
    )
    scene = Scene(open_image(TOWN.colour), dsm, BuildingData(drop_heights=0.3))
    parts = [scene.read_heights(window) for window in subdivide_window(FULL_WINDOW, (120, 120))]
    assert sum(read_sizes) < 3 * fine.size
    np.testing.assert_allclose(np.block([parts[:2], parts[2:]]), scene.read_heights(FULL_WINDOW), atol=1e-3)


def test_scene_reads_large_dsm_only_near_image(open_image, tmp_path, monkeypatch):
    transform = Affine(2, 0, WEST - 1000, 0, -2, NORTH + 1000)
    dsm = Elevation(write_raster(tmp_path / "dsm.tif", np.full((1200, 1200), 9, "int16"), transform=transform))
    read_sizes = []
    monkeypatch.setattr(
        dsm,
        "read",
        lambda window, read_window=dsm.read: read_sizes.append(np.prod(window.shape)) or read_window(window),
    )
    np.testing.assert_allclose(
        Scene(open_image(TOWN.colour), dsm, BuildingData()).read_heights(FULL_WINDOW), 0, atol=1e-3
    )
    assert sum(read_sizes) < 700**2


def test_scene_masks_untagged_zero_collar(read_ndsm):
    roofs = 8.0 * TOWN.buildings
    expected = np.where(DIAMOND, roofs, np.nan)
    actual = read_ndsm((300 + roofs) * DIAMOND, drop_heights=0.3)
    np.testing.assert_array_equal(np.isnan(actual), ~DIAMOND)
    assert np.nanmean(np.abs(actual - expected)) < 0.5


@pytest.mark.parametrize(("crs", "pixel"), [("EPSG:2263", 3937 / 1200), ("EPSG:32618+6360", 1)])
def test_scene_converts_crs_feet_to_meters(open_image, tmp_path, crs, pixel):
    feet = ((300 + 8 * TOWN.buildings) * 3937 / 1200).astype("float32")
    dsm = Elevation(write_raster(tmp_path / "dsm.tif", feet, pixel, crs=crs))
    height = Scene(open_image(TOWN.colour, pixel, crs=crs), dsm, BuildingData()).read_heights(FULL_WINDOW)
    assert np.median(height[TOWN.buildings]) == pytest.approx(8, abs=0.1)
