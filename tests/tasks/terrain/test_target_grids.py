import numpy as np
import pytest
import rasterio
from helpers import NORTH, WEST, generate_dem, read_raster, write_raster
from rasterio import warp
from rasterio.crs import CRS
from rasterio.transform import Affine

import dem_jax
from dem_jax.errors import InputError
from dem_jax.geo.readers.raster import Raster
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.tasks.terrain.plan import plan_raster
from dem_jax.windows import get_full_window


def interpolate_cubic(raster_plan):
    return Regridder(raster_plan.prepare_source().grid, raster_plan.target).resample_window(
        raster_plan.prepare_source().read, get_full_window(raster_plan.target.shape)
    )


def write_global_dem(tmp_path, west, columns=72):
    """Write heights of 1000 + 1000 sin(longitude), in cells of 5 degrees."""
    row = 1000 + 1000 * np.sin(np.radians(west + 2.5 + 5 * np.arange(columns)))
    transform = Affine(5, 0, west, 0, -5, 90)
    return write_raster(
        tmp_path / "globe.tif", np.tile(row, (36, 1)).astype("float32"), crs="EPSG:4326", transform=transform
    )


def compute_expected_heights(grid):
    x, y = grid.to_map(*np.indices(grid.shape) + 0.5)
    longitudes = warp.transform(grid.crs, "EPSG:4326", x.ravel(), y.ravel())[0]
    return 1000 + 1000 * np.sin(np.radians(longitudes)).reshape(grid.shape)


@pytest.mark.parametrize(("west", "columns"), [(-180, 72), (0, 72), (-182.5, 73)])
@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32760", Affine(1e4, 0, 650_000, 0, -1e4, 8_200_000)),
        ("EPSG:32630", Affine(1e4, 0, 550_000, 0, -1e4, 5_700_000)),
        ("EPSG:4326", Affine(1, 0, 165, 0, -1, 10)),
        ("EPSG:4326", Affine(1, 0, -15, 0, -1, 10)),
        ("EPSG:3413", Affine(5e4, 0, -8e5, 0, -5e4, 6e5)),
    ],
    ids=["Fiji", "London", "date line", "Greenwich", "pole"],
)
def test_plan_wraps_global_dem(tmp_path, west, columns, crs, transform):
    raster_plan = plan_raster(
        write_global_dem(tmp_path, west, columns),
        like=write_raster(tmp_path / "like.tif", generate_dem(), crs=crs, transform=transform),
    )
    np.testing.assert_allclose(interpolate_cubic(raster_plan), compute_expected_heights(raster_plan.target), atol=2)


@pytest.mark.parametrize(
    ("west", "columns", "bounds"),
    [
        (-180, 72, (170, 0, -170, 10)),
        (0, 72, (-10, 0, 10, 10)),
        (200, 20, (-120, 0, -100, 10)),
        (150, 20, (170, 0, -170, 10)),
    ],
)
def test_plan_bounds_accept_both_longitude_conventions(tmp_path, west, columns, bounds):
    raster_plan = plan_raster(write_global_dem(tmp_path, west, columns), bounds=bounds)
    assert raster_plan.target.bounds == pytest.approx((bounds[0], 0, bounds[0] + 20, 10))
    np.testing.assert_allclose(interpolate_cubic(raster_plan), compute_expected_heights(raster_plan.target), atol=2)


def test_upscale_crosses_antimeridian(tmp_path):
    out = dem_jax.upscale_file(write_global_dem(tmp_path, -180), tmp_path / "b.tif", bounds=(100, -60, -100, 60))
    np.testing.assert_allclose(read_raster(out), compute_expected_heights(Raster(out).grid), atol=2)


def test_plan_like_accepts_both_longitude_conventions(tmp_path):
    source = write_global_dem(tmp_path, 200, 20)
    for crs, transform in [
        ("EPSG:4326", Affine(1, 0, -120, 0, -1, 9)),
        ("EPSG:32611", Affine(1e3, 0, 5e5, 0, -1e3, 4e6)),
    ]:
        raster_plan = plan_raster(
            source, like=write_raster(tmp_path / "like.tif", generate_dem(), crs=crs, transform=transform)
        )
        np.testing.assert_allclose(interpolate_cubic(raster_plan), compute_expected_heights(raster_plan.target), atol=2)
    with pytest.raises(InputError, match="does not overlap"):
        plan_raster(
            source,
            like=write_raster(
                tmp_path / "like.tif", generate_dem(), crs="EPSG:32760", transform=Affine(1e4, 0, 7e5, 0, -1e4, 8e6)
            ),
        )


@pytest.mark.parametrize(("crs", "radius"), [("IAU_2015:49900", 3_396_190), ("IAU_2015:30100", 1_737_400)])
def test_plan_uses_radius_of_celestial_body(tmp_path, dem, crs, radius):
    source = write_raster(tmp_path / "a.tif", generate_dem(), crs=crs, transform=Affine(0.01, 0, 200, 0, -0.01, 60.12))
    cell = np.radians(0.01) * radius
    assert Raster(source).grid.get_ground_resolution() == pytest.approx((cell, cell / 2), rel=1e-3)
    assert plan_raster(source, resolution=cell / 4).target.shape == (96, 128)
    with pytest.raises(InputError, match="does not overlap"):
        plan_raster(source, like=dem)


@pytest.mark.parametrize(
    ("source", "like", "expected"),
    [
        ("EPSG:32632+3855", "EPSG:25832+7837", "EPSG:25832+3855"),
        ("EPSG:32632+3855", "EPSG:32632", "EPSG:32632+3855"),
        ("EPSG:32632", "EPSG:25832+7837", "EPSG:25832"),
    ],
)
def test_like_preserves_source_vertical_datum(tmp_path, source, like, expected):
    paths = (
        write_raster(tmp_path / "a.tif", generate_dem(), crs=source),
        write_raster(tmp_path / "like.tif", generate_dem((192, 256)), 3.75, crs=like),
    )
    with rasterio.open(dem_jax.upscale_file(paths[0], tmp_path / "b.tif", like=paths[1])) as out:
        assert out.crs == CRS.from_user_input(expected)
        assert out.bounds == (WEST, NORTH - 720, WEST + 960, NORTH)


def test_resolution_requires_crs_for_degree_grid(tmp_path):
    source = write_raster(
        tmp_path / "a.tif", generate_dem(), crs=None, transform=Affine(1 / 3600, 0, 10, 0, -1 / 3600, 60)
    )
    np.testing.assert_array_equal(
        read_raster(dem_jax.upscale_file(source, tmp_path / "b.tif")), dem_jax.upscale(generate_dem())
    )
    with pytest.raises(InputError, match="src_crs="):
        plan_raster(source, resolution=10)
    assert plan_raster(source, resolution=10, src_crs="EPSG:4326").target.shape == (72, 96)
