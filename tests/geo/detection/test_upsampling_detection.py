"""DEMs that were upsampled by nearest neighbour, wholly or in part."""

import numpy as np
import pytest
from helpers import generate_dem, read_raster, write_raster
from rasterio.transform import Affine
from scipy import ndimage

import dem_jax
from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import HeightArray
from dem_jax.geo.readers.prepared_heights import prepare_heights
from dem_jax.windows import get_full_window, subdivide_window

ROWS, COLUMNS = np.indices((24, 32))


def upsample_nearest(values, shape):
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(shape, values.shape, strict=True)
    )
    return values[np.ix_(rows, columns)]


def prepare_array(values, **options):
    dem = HeightArray.from_array(values, SourceOptions(**options))
    return prepare_heights(dem, dem.grid)


def read_all(dem):
    return dem.read(get_full_window(dem.grid.shape))


@pytest.mark.parametrize("shape", [(48, 64), (72, 96), (60, 80), (36, 48), (31, 43), (24, 96), (240, 320)])
@pytest.mark.parametrize("values", [generate_dem(), np.maximum(generate_dem(), 480).round()], ids=["float", "integer"])
def test_prepare_heights_recovers_original_cells(values, shape):
    original = prepare_array(upsample_nearest(values, shape))
    np.testing.assert_array_equal(read_all(original), values)
    assert original.grid.bounds == pytest.approx(Grid(shape).bounds)


@pytest.mark.parametrize("factor", [3, 2.4])
def test_prepare_heights_recovers_cropped_original(factor):
    upsampled = upsample_nearest(generate_dem((50, 50)), (round(50 * factor),) * 2)
    original = prepare_array(upsampled[1:-1, 4:])
    np.testing.assert_array_equal(read_all(original), generate_dem((50, 50))[:, 1:])
    assert original.grid.transform[:6] == pytest.approx((factor, 0, factor - 4, 0, factor, -1), abs=0.15)


def test_upscale_file_matches_result_for_original(tmp_path):
    source = write_raster(tmp_path / "a.tif", upsample_nearest(generate_dem(), (48, 64)), 15)
    output = dem_jax.upscale_file(source, tmp_path / "b.tif", scale=4)
    np.testing.assert_allclose(read_raster(output), dem_jax.upscale(generate_dem()), atol=5e-3)


@pytest.mark.parametrize("fill_value", [np.nan, 0])
def test_prepare_heights_smooths_around_unaligned_void(fill_value):
    rows, columns = np.indices((72, 96))
    void_mask = np.hypot(rows - 30, columns - 40) < 10
    target = ndimage.zoom(generate_dem(grain=4), 3, mode="nearest", grid_mode=True)
    stepped = np.where(void_mask, fill_value, upsample_nearest(generate_dem(grain=4), (72, 96)))
    smoothed = read_all(prepare_array(stepped))
    np.testing.assert_array_equal(smoothed[void_mask], stepped[void_mask])
    assert (smoothed - target)[~void_mask].std() < 0.5 * (stepped - target)[~void_mask].std()


def test_prepare_heights_smooths_reprojected_steps():
    columns, rows = Affine.rotation(3) @ Affine.scale(1 / 3) @ tuple(np.indices((72, 72))[::-1] + 0.5)
    values = generate_dem((40, 40), grain=4)
    stepped, target = (ndimage.map_coordinates(values, [rows + 4, columns + 4], order=order) for order in (0, 3))
    assert (read_all(prepare_array(stepped)) - target).std() < 0.5 * (stepped - target).std()


@pytest.mark.parametrize(
    "detail", [np.s_[40:60], np.s_[:, 250:270], np.s_[3:15, 280:292]], ids=["row", "column", "patch"]
)
def test_prepare_heights_smooths_only_upsampled_part(detail):
    target = generate_dem((300, 300), grain=8)
    mosaic = upsample_nearest(target[2::5, 2::5], target.shape)
    mosaic[detail] = target[detail]
    dem = prepare_array(mosaic)
    smoothed = read_all(dem)
    np.testing.assert_array_equal(smoothed[detail], target[detail])
    assert (smoothed - target).std() < 0.5 * (mosaic - target).std()
    for window in subdivide_window(get_full_window(target.shape), (130, 170)):
        np.testing.assert_allclose(
            dem.read(window), smoothed[window.to_slices(get_full_window(target.shape))], atol=1e-3
        )


@pytest.mark.parametrize(
    "values",
    [
        np.kron(np.random.default_rng(0).random((12, 12)) < 0.4, np.ones((4, 4))) * 10 + 100,
        (generate_dem((99, 99), grain=20) / 20).round(),
        generate_dem((99, 99), grain=20).round(),
        (COLUMNS / 4 + ROWS / 7).round(),
        COLUMNS // 4,
        ndimage.zoom(generate_dem(), 3, order=1),
    ],
    ids=["boxes", "wide terraces", "narrow terraces", "integer plane", "stairs", "bilinear"],
)
def test_prepare_heights_keeps_native_dem(values):
    np.testing.assert_array_equal(read_all(prepare_array(values)), values)


def test_src_resolution_native_keeps_steps():
    stepped = upsample_nearest(generate_dem(), (72, 96))
    np.testing.assert_array_equal(read_all(prepare_array(stepped, src_resolution="native")), stepped)


def test_src_resolution_size_resamples_interpolated_dem():
    interpolated = ndimage.zoom(generate_dem(grain=4), 3, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(read_all(prepare_array(interpolated, src_resolution=3)), generate_dem(grain=4), atol=2)


def test_src_resolution_below_cell_size_is_rejected():
    with pytest.raises(InputError, match="src_resolution"):
        prepare_array(generate_dem(), src_resolution=0.5)
