"""Runs the shipped terrain model on common kinds of DEM."""

import functools

import numpy as np
import pytest
import rasterio
from helpers import NORTH, WEST, compute_plane, generate_dem, read_raster, write_raster
from rasterio import warp
from rasterio.crs import CRS
from rasterio.transform import Affine
from scipy import ndimage

import dem_jax
from dem_jax.errors import InputError
from dem_jax.tasks.terrain import coarsening


@functools.cache
def get_reference_output():
    return dem_jax.upscale(generate_dem())


def upsample_mask(mask):
    return mask.repeat(8, 0).repeat(8, 1)


@pytest.fixture
def run_upscale(run_command, tmp_path):
    """Run `dem-jax upscale` on a file, and return the output path."""

    def run_cli(source, **options):
        out = tmp_path / "out.tif"
        flags = [part for key, value in options.items() for part in (f"--{key}", *np.atleast_1d(value))]
        status, _, error = run_command("upscale", source, out, "--overwrite", *flags)
        assert status == 0, error
        return out

    return run_cli


def test_upscale_writes_tiled_compressed_geotiff(run_upscale, dem):
    with rasterio.open(run_upscale(dem)) as out, rasterio.open(dem) as source:
        assert (out.bounds, out.crs, out.shape) == (source.bounds, source.crs, (192, 256))
        assert out.block_shapes == [(256, 256)]
        assert out.compression.name == "deflate"
        np.testing.assert_array_equal(out.read(1), get_reference_output())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"compress": "lzw", "predictor": 3, "tiled": True}),
        ("a.tif", {"compress": "lerc"}),
        ("a.tif", {"endianness": "big", "blockysize": 1}),
        ("a.tif", {"driver": "COG"}),
        ("é a.asc", {"driver": "AAIGrid"}),
        ("a.bil", {"driver": "EHdr"}),
        ("a.img", {"driver": "HFA"}),
        ("a.tif", {"tags": {"AREA_OR_POINT": "Point"}}),
    ],
)
def test_upscale_reads_raster_formats(run_upscale, tmp_path, name, options):
    source = write_raster(tmp_path / name, generate_dem(), **options)
    rasterio.shutil.copy(source, tmp_path / "a.vrt", driver="VRT")
    for path in (source, tmp_path / "a.vrt"):
        with rasterio.open(run_upscale(path)) as out:
            np.testing.assert_allclose(out.read(1), get_reference_output(), atol=1e-3)
            assert out.bounds == (WEST, NORTH - 720, WEST + 960, NORTH)


def test_upscale_reads_srtm_hgt(run_upscale, tmp_path):
    heights = generate_dem((1201, 1201)).astype(">i2")
    heights.tofile(tmp_path / "N45E007.hgt")
    transform = Affine(1 / 1200, 0, 7 - 1 / 2400, 0, -1 / 1200, 46 + 1 / 2400)
    geotiff = write_raster(tmp_path / "twin.tif", heights.astype("int16"), crs="EPSG:4326", transform=transform)
    box = (7.5, 45.5, 7.52, 45.52)
    np.testing.assert_allclose(
        read_raster(run_upscale(tmp_path / "N45E007.hgt", bounds=box)), read_raster(run_upscale(geotiff, bounds=box))
    )


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_integer_input_produces_fractional_heights(run_upscale, tmp_path, dtype):
    out = read_raster(run_upscale(write_raster(tmp_path / "a.tif", generate_dem().round().astype(dtype))))
    np.testing.assert_array_equal(out, dem_jax.upscale(generate_dem().round()))
    assert (out % 1 != 0).mean() > 0.99


def test_quantized_slope_has_no_terraces():
    rows, cols = np.indices((24, 32))
    out = dem_jax.upscale((100 + 0.43 * cols + 0.17 * rows).round())
    slope = np.diff(out, axis=1)[24:-24, 24:-24] * 8
    assert slope.min() > 0.1
    assert slope.std() < 0.12


def test_periodic_pattern_is_not_amplified():
    rows, cols = np.indices((24, 32))
    for heights in (0.5 * cols + 0.43 * rows).round(), (0.4 * cols + 0.2 * rows).round(), 3.0 * ((rows + cols) % 2):
        change = dem_jax.upscale(100 + heights) - (100 + heights).repeat(8, 0).repeat(8, 1)
        assert np.abs(change).max() < 2 * np.abs(np.diff(heights)).max()


@pytest.mark.parametrize("noise", [0, 0.05])
def test_step_edges_ring_less_than_cubic(noise):
    heights = np.zeros((24, 32))
    heights[:, 24:] = 40
    heights[4:7, 4:8] = 25
    heights[17, 10] = -30
    fine = dem_jax.upscale(100 + heights + np.random.default_rng(0).normal(0, noise, heights.shape)) - 100
    assert fine.max() < 42.6
    assert fine[:96].min() > -2.6
    assert fine[:96, :128].max() < 28  # cubic: 42.9, -2.9 and 28.8
    assert fine[136:144, 80:88].mean() < -15


def test_true_sampling_minimizes_error():
    fine = sum(generate_dem((96, 128), seed, sigma) * sigma**1.5 / 100 for seed, sigma in enumerate((1, 2, 4, 8, 16)))
    samplings = ["area", "tent", "point"]
    for true_sampling in samplings:
        coarse = coarsening.coarsen(fine, 4, true_sampling)
        errors = {name: (dem_jax.upscale(coarse, 4, sampling=name) - fine).std() for name in samplings}
        assert min(errors, key=errors.get) == true_sampling


def test_uncertainty_matches_output_grid_voids_and_unit(run_command, run_failing_command, dsrfb_run, tmp_path):
    heights = generate_dem(grain=1)
    heights[8:14, 10:17] = np.nan
    source = write_raster(tmp_path / "a.tif", 3 * heights, attributes={"units": ["ft"]})
    assert run_command("upscale", source, tmp_path / "b.tif", "--uncertainty", tmp_path / "c.vrt")[0] == 0
    (fine, sigma) = dem_jax.upscale(heights, uncertainty=True)
    written = read_raster(tmp_path / "c.vrt")
    np.testing.assert_allclose(written, 3 * sigma, rtol=0.01)
    assert (np.isnan(sigma) == np.isnan(fine)).all()
    assert np.nanmin(sigma) > 0
    for option, value in ("--uncertainty", tmp_path / "e.tif"), ("--sampling", "area"):
        assert "has not learnt" in run_failing_command(
            "upscale", source, tmp_path / "d.tif", "--model", dsrfb_run, option, value
        )


@pytest.mark.parametrize(
    "nodata_encoding", ["nodata", "mask", np.nan, np.inf, -9999, 32767, -32767, -32768, 65535, -99999, -3.4e38]
)
def test_upscale_preserves_voids(run_upscale, tmp_path, nodata_encoding):
    nodata_mask = np.zeros((24, 32), bool)
    nodata_mask[8:14, 10:17] = nodata_mask[0, :3] = nodata_mask[20, 25] = True
    values = np.where(nodata_mask, 7 if isinstance(nodata_encoding, str) else nodata_encoding, generate_dem()).astype(
        "float32"
    )
    options = {"nodata": {"nodata": 7}, "mask": {"mask": ~nodata_mask}}.get(nodata_encoding, {})
    out = read_raster(run_upscale(write_raster(tmp_path / "a.tif", values, **options)))
    np.testing.assert_array_equal(np.isnan(out), upsample_mask(nodata_mask))
    np.testing.assert_array_equal(out, dem_jax.upscale(np.where(nodata_mask, np.nan, generate_dem())))


def test_void_border_has_no_spikes():
    heights = generate_dem()
    heights[8:14, 10:17] = np.nan
    assert (
        np.nanmax(np.abs(dem_jax.upscale(heights) - get_reference_output()))
        < 0.25 * np.abs(np.diff(generate_dem())).max()
    )


def test_untagged_nodata_logs_one_warning(run_command, tmp_path):
    source = write_raster(tmp_path / "a.tif", np.where(generate_dem() > 540, -9999, generate_dem()))
    status, _, warning = run_command("upscale", source, tmp_path / "b.tif")
    assert status == 0
    assert warning.count("\n") == 1
    assert "-9999" in warning


def test_upscale_keeps_lake_level():
    heights = np.maximum(5 * generate_dem(grain=4), 2550.3)
    is_lake_interior = ndimage.minimum_filter(heights == heights.min(), 7)
    assert is_lake_interior.sum() > 20
    assert np.abs(dem_jax.upscale(heights)[upsample_mask(is_lake_interior)] - heights.min()).max() < 1e-3


def test_scale_and_offset_are_applied_once(run_upscale, tmp_path):
    stored = ((generate_dem() - 300) * 100).round().astype("uint16")
    stored[3, 3] = 32767  # a height here, not a code
    with rasterio.open(
        run_upscale(write_raster(tmp_path / "a.tif", stored, attributes={"scales": [0.01], "offsets": [300]}))
    ) as out:
        assert (out.scales, out.offsets) == ((1,), (0,))
        np.testing.assert_allclose(out.read(1), dem_jax.upscale(stored * 0.01 + 300), atol=1e-3)


def test_resolution_is_in_meters_for_geographic_crs(run_upscale, tmp_path):
    source = write_raster(
        tmp_path / "a.tif", generate_dem(), crs="EPSG:4326", transform=Affine(1 / 1800, 0, 10, 0, -1 / 3600, 61)
    )
    with rasterio.open(run_upscale(source, resolution=10)) as out:
        assert (out.crs, out.shape) == (CRS.from_epsg(4326), (72, 96))


def test_upscale_preserves_feet(run_upscale, tmp_path):
    source = write_raster(
        tmp_path / "a.tif", generate_dem() / np.float32(0.3048), 100, crs="EPSG:2263", attributes={"units": ["ft"]}
    )
    np.testing.assert_allclose(read_raster(run_upscale(source)) * 0.3048, get_reference_output(), atol=5e-3)
    with rasterio.open(run_upscale(source, resolution=3.048006096)) as out:
        assert out.res == pytest.approx((10, 10))
        assert out.units == ("ft",)


@pytest.mark.parametrize(
    "crs", ["EPSG:25832+7837", "+proj=laea +lat_0=47.3 +lon_0=11 +ellps=GRS80", "ESRI:54035", None]
)
def test_upscale_preserves_crs(run_upscale, tmp_path, crs):
    with (
        rasterio.open(write_raster(tmp_path / "a.tif", generate_dem(), crs=crs)) as source,
        rasterio.open(run_upscale(source.name)) as out,
    ):
        assert out.crs == source.crs
        assert bool(out.crs) == bool(crs)


@pytest.mark.parametrize("options", [{}, {"scale": 2.7}, {"resolution": 7}, {"scale": 21}])
@pytest.mark.parametrize(
    "linear_transform", [Affine.scale(30, -20), Affine.scale(30, 30), Affine.rotation(25) @ Affine.scale(30, -30)]
)
def test_upscale_preserves_plane(tmp_path, linear_transform, options):
    transform = Affine.translation(WEST, NORTH) @ linear_transform
    path = tmp_path / "a.tif"
    write_raster(
        path,
        compute_plane(write_raster(path, generate_dem(), transform=transform)).astype("float32"),
        transform=transform,
    )
    out = dem_jax.upscale_file(path, tmp_path / "b.tif", **options)
    assert np.isfinite(read_raster(out)).mean() > 0.5
    assert np.nanmax(np.abs(read_raster(out) - compute_plane(out))) < 5e-3


@pytest.mark.parametrize("model", ["terrain", "dsrfb"])
def test_like_accepts_other_crs(run_upscale, dem, tmp_path, model, dsrfb_run):
    write_raster(dem, compute_plane(dem).astype("float32"))
    (west,), (north,) = warp.transform("EPSG:32632", "EPSG:4326", [WEST - 90], [NORTH - 90])
    transform = Affine(1e-4, 0, west, 0, -5e-5, north)
    like = write_raster(tmp_path / "like.tif", np.zeros((90, 100, 3), "uint8"), crs="EPSG:4326", transform=transform)
    with rasterio.open(run_upscale(dem, like=like, model=dsrfb_run if model == "dsrfb" else model)) as out:
        assert (out.transform, out.shape, out.crs) == (transform, (90, 100), CRS.from_epsg(4326))
        rows, cols = np.indices(out.shape).reshape(2, -1) + 0.5
        x, y = np.array(warp.transform(out.crs, "EPSG:32632", *transform @ (cols, rows)))
        heights = out.read(1).ravel()
    np.testing.assert_array_equal(np.isnan(heights), x < WEST)
    errors = heights - (0.2 * (x - WEST) - 0.1 * (y - NORTH) + 300)
    assert np.nanmax(np.abs(errors)) < (5e-3 if model == "terrain" else 1)


def test_bounds_match_crop_of_full_output(run_upscale, dem):
    part = read_raster(run_upscale(dem, bounds=(WEST + 300, NORTH - 600, WEST + 600, NORTH - 150)))
    np.testing.assert_allclose(part, get_reference_output()[40:160, 80:160], atol=5e-3)


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (33, 1)])
def test_upscale_accepts_any_shape(shape):
    heights = generate_dem(shape)
    out = dem_jax.upscale(heights)
    assert np.abs(out.reshape(shape[0], 8, shape[1], 8).mean((1, 3)) - heights).max() < 5


def test_upscale_accepts_all_nodata(run_upscale, tmp_path):
    assert np.isnan(
        read_raster(run_upscale(write_raster(tmp_path / "a.tif", np.full((24, 32), np.nan, "float32"))))
    ).all()


def test_upscale_rejects_rgb_image(run_failing_command, tmp_path):
    source = write_raster(tmp_path / "a.tif", np.zeros((8, 8, 3), "uint8"))
    assert "red, green, blue" in run_failing_command("upscale", source, tmp_path / "b.tif")


@pytest.mark.parametrize("scale", [8, 2.5])
def test_upscale_is_invariant_to_tile_size_and_offset(scale):
    heights = np.where(generate_dem((70, 90), 1, 5) > 535, np.nan, generate_dem((70, 90)))
    expected = dem_jax.upscale(heights, scale)
    np.testing.assert_allclose(dem_jax.upscale(heights, scale, tile=32), expected, atol=5e-3)
    np.testing.assert_allclose(dem_jax.upscale(heights + 3000.37, scale) - 3000.37, expected, atol=5e-3)


def test_dsrfb_halo_stitching_is_seamless(dsrfb_run):
    heights = np.where(generate_dem(seed=1) > 535, np.nan, generate_dem())
    a, b = (dem_jax.upscale(heights, model=dsrfb_run, tile=tile) for tile in (64, 256))
    np.testing.assert_allclose(a, b, atol=5e-3)
    np.testing.assert_array_equal(np.isnan(a), upsample_mask(np.isnan(heights)))
    assert np.nanmax(np.abs(dem_jax.upscale(heights, model=dsrfb_run, tile=64, stitch="plain") - a)) > 0.02


def test_upscale_treats_masked_cells_as_voids():
    heights = np.ma.masked_greater(generate_dem(), 540)
    np.testing.assert_array_equal(np.isnan(dem_jax.upscale(heights)), upsample_mask(heights.mask))
    np.testing.assert_array_equal(heights.data, generate_dem())


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (np.zeros(5), {}),
        (generate_dem(), {"scale": 0.5}),
        (generate_dem(), {"scale": 1e5}),
        (generate_dem(), {"stitch": "x"}),
    ],
)
def test_upscale_rejects_invalid_arguments(array, options):
    with pytest.raises(InputError):
        dem_jax.upscale(array, **options)


def test_upscale_accepts_ungeoreferenced_raster(run_upscale, tmp_path):
    with rasterio.open(run_upscale(write_raster(tmp_path / "a.tif", generate_dem(), crs=None, transform=None))) as out:
        np.testing.assert_array_equal(out.read(1), get_reference_output())
