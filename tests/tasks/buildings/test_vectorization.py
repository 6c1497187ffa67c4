import threading

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from shapely import affinity

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.vector import rasterize_polygons
from dem_jax.tasks.buildings.prediction import WINDOW_MARGIN, WindowPrediction
from dem_jax.tasks.buildings.vectorization.scene_polygons import find_buildings
from dem_jax.windows import crop_array, get_full_window, subdivide_window

GRID = Grid((96, 96))


def rasterize_probability(polygon):
    fine = rasterize_polygons(shapely.STRtree([polygon]), GRID.scale_by(4)).reshape(96, 4, 96, 4).mean((1, 3))
    return ndimage.gaussian_filter(fine, 0.8).astype("float32")


def vectorize_layers(building, edge=None, tile=96):
    layers = building, 0 * building if edge is None else edge, 7 + 0 * building
    windows = subdivide_window(get_full_window(GRID.shape), (tile, tile))
    return find_buildings(
        lambda w: WindowPrediction(*(crop_array(x, w.add_margin(WINDOW_MARGIN)) for x in layers)), windows, GRID
    )


@pytest.mark.parametrize("tile", [96, 48, 16])
@pytest.mark.parametrize("angle", [0, 17, 45])
def test_vectorization_keeps_holes_and_right_angles_across_tiles(angle, tile):
    target = affinity.rotate(
        shapely.box(20, 25, 76, 70) - shapely.box(35, 38, 60, 58) - shapely.box(66, 25, 76, 35), angle
    )
    (polygon,), fields = vectorize_layers(rasterize_probability(target), tile=tile)
    assert [len(ring.coords) - 1 for ring in (polygon.exterior, *polygon.interiors)] == [6, 4]
    walls = np.diff(shapely.get_coordinates(polygon.exterior), axis=0)
    np.testing.assert_allclose((walls * np.roll(walls, 1, 0)).sum(1), 0, atol=1e-6)
    assert polygon.symmetric_difference(target).area < 0.03 * target.area
    assert fields["height_m"] == [7]


def test_regularization_keeps_oblique_wall():
    target = shapely.Polygon([(10, 10), (80, 10), (50, 50), (10, 50)])
    (polygon,), _ = vectorize_layers(rasterize_probability(target))
    assert polygon.symmetric_difference(target).area < 0.03 * target.area


@pytest.mark.parametrize("tile", [96, 32])
def test_edge_band_splits_adjacent_buildings(tile):
    building = rasterize_probability(shapely.box(20, 20, 70, 45))
    assert len(vectorize_layers(building, tile=tile).polygons) == 1
    a, b = vectorize_layers(building, rasterize_probability(shapely.box(39, 18, 42, 47)), tile).polygons
    assert sorted([a.area, b.area]) == pytest.approx([510, 735], rel=0.05)
    assert not a.overlaps(b)


@given(st.integers(0, 10**6), st.floats(1, 5))
@pytest.mark.slow
def test_vectorization_of_random_blobs_is_valid(seed, sigma):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 96, 96)), (0, sigma, sigma))
    probability, edge = (1 / (1 + np.exp(2 - 4 * field / field.std()))).astype("float32")
    polygons = vectorize_layers(probability, edge, tile=40).polygons
    assert shapely.is_valid(polygons).all()
    assert (shapely.get_type_id(polygons) == 3).all()
    assert shapely.area(polygons).sum() == pytest.approx((probability > 0.5).sum(), rel=0.2)


@pytest.mark.parametrize("angle", [10, 17, 35])
def test_polygon_is_clipped_to_image(angle):
    target = affinity.rotate(shapely.box(-2, 30, 30, 50), angle)
    frame = shapely.box(0, 0, 96, 96)
    (polygon,), fields = vectorize_layers(rasterize_probability(target))
    assert frame.covers(polygon)
    assert fields["area_m2"] == pytest.approx([(target & frame).area], rel=0.03)


def test_vectorization_uses_thread_count_of_predictor():
    barrier = threading.Barrier(4, timeout=10)

    def wait_at_barrier(window):
        barrier.wait()

    wait_at_barrier.threads = 4
    assert not len(
        find_buildings(wait_at_barrier, subdivide_window(get_full_window(GRID.shape), (48, 48)), GRID).polygons
    )
