import numpy as np
import pytest
from helpers import generate_dem
from hypothesis import given
from hypothesis import strategies as st
from rasterio import warp
from rasterio.crs import CRS
from rasterio.transform import Affine

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.resampling import nodata_fill
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.windows import Window, crop_array, get_full_window

UTM = CRS.from_epsg(32632)
grids = st.builds(
    lambda shape, x, y, angle, x_resolution, y_resolution: Grid(
        shape, Affine.translation(x, y) @ Affine.rotation(angle) @ Affine.scale(x_resolution, y_resolution), UTM
    ),
    st.tuples(st.integers(2, 12), st.integers(2, 12)),
    st.floats(4e5, 6e5),
    st.floats(4e6, 6e6),
    st.sampled_from([0, 0, 30, 90]),
    st.floats(10, 40),
    st.sampled_from([-30, -17.3, 25]),
)


def compute_plane_heights(grid, origin):
    x, y = grid.to_map(*np.indices(grid.shape) + 0.5)
    return (0.3 * (x - origin.transform.c) - 0.2 * (y - origin.transform.f)).astype("float32")


def regrid_array(values, source, target):
    return Regridder(source, target).resample_window(
        lambda window: crop_array(values, window), get_full_window(target.shape)
    )


@given(grids, st.floats(0.5, 12))
def test_regrid_preserves_plane_at_any_scale(grid, scale):
    target = grid.scale_by(scale)
    assert target.bounds == pytest.approx(grid.bounds, abs=1e-6)
    np.testing.assert_allclose(
        regrid_array(compute_plane_heights(grid, grid), grid, target), compute_plane_heights(target, grid), atol=2e-3
    )


@given(grids, st.floats(2, 10))
def test_grid_at_resolution_is_snapped_and_covers_source(grid, metres):
    target = grid.align_to_resolution(metres)
    assert (target.transform.a, target.transform.e) == (metres, -metres)
    np.testing.assert_allclose(np.divide(target.bounds, metres), np.divide(target.bounds, metres).round(), atol=1e-6)
    margins = np.subtract(target.bounds, grid.bounds) * (-1, -1, 1, 1)
    assert ((margins > -1e-4) & (margins < metres + 1e-4)).all()
    values = regrid_array(compute_plane_heights(grid, grid), grid, target)
    assert np.nanmax(np.abs(values - compute_plane_heights(target, grid))) < 2e-3


def test_regrid_cubic_matches_gdal():
    source = Grid((24, 32), Affine(15, 0, 5e5, 0, -15, 5e6), UTM)
    target = source.scale_by(7.5)
    expected = np.zeros((180, 240), "float32")
    georeferencing = {
        "src_transform": source.transform,
        "dst_transform": target.transform,
        "src_crs": UTM,
        "dst_crs": UTM,
    }
    warp.reproject(generate_dem(), expected, resampling=warp.Resampling.cubic, **georeferencing)
    np.testing.assert_allclose(
        regrid_array(generate_dem(), source, target)[16:-16, 16:-16], expected[16:-16, 16:-16], atol=1e-3
    )


def test_regrid_ignores_transform_rounding():
    a, b = (Grid((24, 32), Affine(size, 0, 5e5, 0, -size, 5e6), UTM) for size in (1, 1.0000000000000047))
    np.testing.assert_array_equal(regrid_array(generate_dem(), a, b), generate_dem())
    assert b.align_to_resolution(0.5).shape == (48, 64)


@pytest.mark.parametrize(
    ("epsg", "transform", "expected"),
    [
        (4326, Affine(1 / 3600, 0, 10, 0, -1 / 3600, 60), (30.95, 15.5)),
        (3857, Affine(10, 0, 0, 0, -10, 8_399_738), (5, 5.01)),
        (2263, Affine(10, 0, 1e6, 0, -10, 2e5), (3.048, 3.048)),
        (None, Affine(2, 0, 0, 0, -3, 0), (3, 2)),
    ],
)
def test_ground_resolution_is_in_meters(epsg, transform, expected):
    assert Grid((4, 4), transform, epsg and CRS.from_epsg(epsg)).get_ground_resolution() == pytest.approx(
        expected, rel=2e-3
    )


@given(st.integers(0, 99), st.integers(1, 7))
def test_nodata_fill_has_bounded_radius(seed, rings):
    values = np.where(generate_dem((50, 50), seed + 100, 4) > 490, np.nan, generate_dem((50, 50), seed))
    window = Window(20, 20, 10, 10)
    padded_window = window.add_margin(nodata_fill.get_fill_radius(rings))
    expected = crop_array(nodata_fill.extrapolate_into_nodata(values, rings), window)
    np.testing.assert_array_equal(
        nodata_fill.extrapolate_into_nodata(crop_array(values, padded_window), rings)[window.to_slices(padded_window)],
        expected,
    )


@pytest.mark.parametrize("angle", [0, 30])
def test_regrid_skips_margin_outside_source(angle):
    source = Grid((400, 400), Affine.rotation(angle) @ Affine.scale(0.1, -0.1), UTM)
    target = Grid((200, 200), Affine(4, 0, -400, 0, -4, 400), UTM)
    values = compute_plane_heights(source, source)
    read_sizes = []
    regridder = Regridder(source, target)

    def read_window(window):
        read_sizes.append(window.height * window.width)
        return crop_array(values, window)

    result = regridder.resample_window(read_window, get_full_window(target.shape))
    assert sum(read_sizes) < 8 * values.size
    assert np.isfinite(result).sum() == pytest.approx(100, abs=5)
    errors = np.abs(result - compute_plane_heights(target, source))
    assert np.nanmedian(errors) < 1e-3
    assert np.nanmax(errors) < 0.25
    subwindow = Window(97, 103, 6, 5)
    np.testing.assert_allclose(
        regridder.resample_window(read_window, subwindow), crop_array(result, subwindow), atol=1e-5
    )
