import jax
import numpy as np
import pytest
from helpers import compute_plane, generate_dem, write_raster

import dem_jax
from dem_jax import ops
from dem_jax.config.terrain import TerrainData
from dem_jax.data.random import RandomDraws
from dem_jax.geo.resampling import nodata_fill
from dem_jax.tasks.terrain import coarsening, landscapes, resampling, synthesis, task
from dem_jax.tasks.terrain.preprocessing import CoarseGridAdapter, FineGridAdapter
from dem_jax.tasks.terrain.transforms import TerrainSampler


def draw_batch(directory, config, data):
    return next(iter(dem_jax.dataset(config, directory, settings=[f"data={data}", "train={batch: 48, steps: 1}"])))


def write_plane(path, shape, pixel_size):
    return write_raster(
        path, compute_plane(write_raster(path, np.zeros(shape, "float32"), pixel_size)).astype("float32"), pixel_size
    )


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize("config", ["dsrfb_paper", "terrain"])
def test_input_and_target_are_aligned(tmp_path, config, is_paired):
    """Cubic interpolation is exact on a plane, so any error means a shift."""
    write_plane(tmp_path / "train/fine/a.tif", (300, 300), 2)
    if is_paired:
        write_plane(tmp_path / "train/coarse/a.tif", (40, 40), 15)
    batch = draw_batch(
        tmp_path, config, "{crop: 16, ratio: [3, 9], oblong: 0.5, sampling: {area: 1, tent: 1, point: 1}}"
    )
    scale = batch["target"].shape[1] // 16
    assert batch["valid"].mean((1, 2, 3)).min() > 0.9
    assert batch["cubic_error"].max() < 0.03**2
    np.testing.assert_allclose(
        batch["target"].reshape(48, 16, scale, 16, scale, 1).mean((2, 4)), batch["input"], atol=0.1
    )
    slopes = np.abs(np.diff(batch["target"][:, 8:10, 8, 0])) / batch["cell_size"][:, :1]
    assert set(np.round(slopes.ravel().astype(float), 2)) == {0.1, 0.2}


@pytest.fixture(scope="module")
def degraded_batches(tmp_path_factory):
    """One batch with every degradation, from the CPU's kernels and from the accelerator's."""
    directory = tmp_path_factory.mktemp("degraded")
    heights = generate_dem((200, 200))
    heights[50:70] = np.nan
    write_raster(directory / "a.tif", heights)
    fractions = "noisy: 0.4, rounded: 0.3, oblong: 0.3, voids: 0.3, coasts: 0.3, softened: 0.2, works: 0.2, told: 0.5"
    data = f"{{crop: 12, ratio: [2, 12], synthetic: 0.15, smooth: 0.15, sampling: {{point: 1, blur: 1}}, {fractions}}}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task, "load_landscapes", lambda: generate_dem((2, 32, 32)) - 500)
        batches = []
        for kernels in ("cpu", "accelerator"):
            patch.setattr(ops, "get_device_kernels", lambda device, kernels=kernels: kernels)
            batches.append(draw_batch(directory, "terrain", data))
    return batches


def test_degraded_targets_are_finite(degraded_batches):
    assert np.isfinite(degraded_batches[0]["target"]).all()
    assert np.isfinite(degraded_batches[0]["cubic_error"]).all()


def test_targets_under_voids_are_not_valid(degraded_batches):
    is_void = np.isnan(degraded_batches[0]["input"]).repeat(4, 1).repeat(4, 2)
    assert is_void.any()
    assert not degraded_batches[0]["valid"][is_void].any()


def test_each_degradation_occurs_in_some_samples(degraded_batches):
    batch = degraded_batches[0]
    heights = np.nan_to_num(batch["input"], nan=1)
    assert 0.2 < (heights == heights.round()).all((1, 2, 3)).mean() < 0.7
    assert 0.1 < (heights == 0).any((1, 2, 3)).mean() < 0.6
    assert 0.05 < batch["abrupt"].mean() < 0.4
    assert set(batch["sampling"]) == {0, 3}


def test_accelerator_draws_the_same_samples_as_the_cpu(degraded_batches):
    expected, actual = degraded_batches
    for name in expected.keys() - {"cubic_error"}:
        assert np.isclose(actual[name], expected[name], atol=0.02, equal_nan=True).mean() > 0.995, name


def test_void_filling_matches_prediction():
    heights = np.where(generate_dem(seed=1) > 510, np.nan, generate_dem())
    expected = nodata_fill.fill_with_mean(nodata_fill.extrapolate_into_nodata(heights, 5))
    np.testing.assert_allclose(jax.jit(resampling.fill_voids, static_argnums=1)(heights, 5), expected, atol=1e-2)


@pytest.mark.parametrize("adapter", [FineGridAdapter("mean"), FineGridAdapter("local"), CoarseGridAdapter("local", 2)])
def test_centering_matches_prediction(adapter):
    heights = generate_dem((20, 20))
    actual = jax.jit(TerrainSampler(TerrainData(crop=20), adapter)._center_heights)(heights)
    for actual_array, expected_array in zip(actual, adapter.prepare_input(heights), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-3)


def test_area_sampling_is_the_mean_of_each_cell():
    fine = generate_dem((32, 48))
    np.testing.assert_allclose(coarsening.coarsen(fine, 8, "area"), fine.reshape(4, 8, 6, 8).mean((1, 3)), atol=1e-3)


def test_landscapes_are_simulated_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(landscapes, "LANDSCAPE_COUNT", 1)
    simulated = landscapes.load_landscapes.__wrapped__()
    assert np.hypot(*np.gradient(simulated[0])).mean() == pytest.approx(1)
    monkeypatch.setattr(landscapes, "simulate_landscape", None)
    np.testing.assert_array_equal(landscapes.load_landscapes.__wrapped__(), simulated)


def test_smooth_terrain_ranges_from_flat_to_steep():
    generate = jax.jit(jax.vmap(lambda key: synthesis.generate_smooth_terrain(RandomDraws(key), 96)))
    heights = generate(jax.random.split(jax.random.key(0), 40))
    slopes, curvatures = (np.abs(np.diff(heights, order)).mean((1, 2)) for order in (1, 2))
    assert slopes.min() < 0.05
    assert slopes.max() > 1
    assert np.median(curvatures / slopes) < 0.3
