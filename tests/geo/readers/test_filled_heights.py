"""Holes are filled independently of the windows, and other voids stay nodata."""

import numpy as np
import pytest
from helpers import generate_dem
from rasterio.fill import fillnodata

from dem_jax.geo.readers import filled_heights
from dem_jax.geo.readers.elevation import HeightArray
from dem_jax.geo.readers.filled_heights import FilledHeights
from dem_jax.geo.resampling.inpainting import MAX_HOLE_SIZE
from dem_jax.windows import Window, get_full_window, subdivide_window

HEIGHTS = generate_dem((80, 300), grain=6)
FULL_WINDOW = get_full_window(HEIGHTS.shape)


def open_with_voids(*voids, heights=HEIGHTS):
    heights = heights.copy()
    for void in voids:
        heights[void] = np.nan
    return FilledHeights(HeightArray.from_array(heights))


def test_fill_reproduces_plane_in_adjacent_holes():
    plane = np.add.outer(0.5 * np.arange(80), -0.25 * np.arange(300)).astype("float32") + 900
    filled = open_with_voids(np.s_[10:40, 20:45], np.s_[10:40, 46:50], np.s_[1, 1], np.s_[42:, :], heights=plane)
    np.testing.assert_allclose(filled.read(FULL_WINDOW)[:42], plane[:42], atol=1e-3)


def test_fill_keeps_valid_cells():
    np.testing.assert_array_equal(open_with_voids(np.s_[10:20, 20:30]).read(FULL_WINDOW)[20:], HEIGHTS[20:])


def test_fill_has_lower_error_than_gdal():
    hole_mask = np.zeros(HEIGHTS.shape, bool)
    hole_mask[30:42] = np.arange(300) % 30 // 12 == 1
    gdal_error = fillnodata(np.where(hole_mask, 0, HEIGHTS), ~hole_mask) - HEIGHTS
    error = open_with_voids(hole_mask).read(FULL_WINDOW) - HEIGHTS
    assert np.linalg.norm(error) < 0.75 * np.linalg.norm(gdal_error)


@pytest.mark.parametrize(
    "void",
    [np.s_[:5, :5], np.s_[:, 100:102], np.s_[:3, 100:133], np.s_[40, 10 : 11 + MAX_HOLE_SIZE], np.s_[:, :]],
    ids=["corner", "stripe", "wide_opening", "too_long", "everything"],
)
def test_fill_keeps_voids_that_are_not_holes(void):
    assert np.isnan(open_with_voids(void).read(FULL_WINDOW)[void]).all()


@pytest.mark.parametrize("void", [np.s_[:3, 100:132], np.s_[30:35, -4:], np.s_[40, 10 : 10 + MAX_HOLE_SIZE]])
def test_fill_accepts_short_opening_and_largest_hole(void):
    assert np.isfinite(open_with_voids(void).read(FULL_WINDOW)).all()


def test_fill_leaves_cells_beyond_edge_nodata():
    assert np.isnan(open_with_voids(np.s_[:3, 100:105]).read(Window(-4, 98, 4, 10))).all()


@pytest.mark.parametrize("method", ["read", "read_deviation"])
def test_fill_is_independent_of_windows_and_blocks(method, monkeypatch):
    voids = np.s_[55:70, 50:140], np.s_[55:70, 141:150], np.s_[:4, 120:135], np.s_[20, 5:290], np.s_[22:26, 60:70]
    expected = getattr(open_with_voids(*voids), method)(FULL_WINDOW)
    monkeypatch.setattr(filled_heights, "_BLOCK_SIZE", 64)
    read = getattr(open_with_voids(*voids), method)
    actual = np.empty_like(expected)
    for window in subdivide_window(FULL_WINDOW, (23, 57)):
        actual[window.to_slices(FULL_WINDOW)] = read(window)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_deviation_marks_hole_in_level_ground():
    deviation = open_with_voids(np.s_[10:21, 20:31], heights=np.full_like(HEIGHTS, 7)).read_deviation(FULL_WINDOW)
    assert np.count_nonzero(deviation) == 11 * 11
    assert deviation[15, 25] > deviation[10, 25] > 0
