import numpy as np
import pytest
from scipy import ndimage
from skimage.metrics import structural_similarity

from dem_jax.tasks.terrain.flow_routing import compute_flow_accumulation
from dem_jax.tasks.terrain.metrics import Reference
from dem_jax.tasks.terrain.structure_metrics import StructureReference, compute_structure_metrics

ROWS, COLS = np.indices((96, 80), float)
NOISE = np.random.default_rng(0).normal(size=ROWS.shape)
TERRAIN = 3000 + 200 * ndimage.gaussian_filter(NOISE, 4) + NOISE / 10


def generate_valley(column):
    return 2 * np.abs(COLS - column) - ROWS / 10


def compute_metrics(estimate, target):
    reference = Reference(target.astype("float32"), target.astype("float32"), (1, 1))
    statistics = StructureReference(reference).compute_statistics(reference.fill_gaps(estimate.astype("float32")))
    return {name: values[0] for name, values in compute_structure_metrics(statistics[None]).items()}


def test_valley_accumulates_every_upstream_row():
    accumulation = compute_flow_accumulation(generate_valley(40), (1, 1))
    np.testing.assert_array_equal(accumulation[:, 40], 80 * np.arange(1, 97))


@pytest.mark.parametrize("obstacle_height", [-3, 3])
def test_flow_crosses_a_pit_or_a_dam(obstacle_height):
    heights = generate_valley(40) + ROWS.clip(max=5) * -2
    heights[50, 39:42] += obstacle_height
    assert compute_flow_accumulation(heights, (1, 1))[-1, 40] == heights.size


def test_flow_direction_uses_the_cell_size():
    accumulation = compute_flow_accumulation(-ROWS - COLS, (1, 100))
    np.testing.assert_array_equal(accumulation[:, 0], np.arange(1, 97))


def test_flow_ends_in_a_void():
    heights = generate_valley(40)
    heights[50] = np.nan
    assert compute_flow_accumulation(heights, (1, 1))[[49, 50, 51], 40].tolist() == [50 * 80, 0, 80]


def test_exact_estimate_with_voids_has_perfect_scores():
    target = np.where((ROWS < 20) & (COLS < 30), np.nan, TERRAIN)
    values = compute_metrics(TERRAIN, target)
    assert [values[name] for name in ("ssim", "stream_f1", "spectrum_error")] == pytest.approx([1, 100, 0])


@pytest.mark.parametrize(("column", "expected"), [(42, 100), (43, 0)])
def test_streams_match_within_two_cells(column, expected):
    assert compute_metrics(generate_valley(column), generate_valley(40))["stream_f1"] == expected


def test_ssim_equals_that_of_normalized_heights():
    estimate = ndimage.gaussian_filter(TERRAIN, 2)
    expected = structural_similarity(TERRAIN - TERRAIN.min(), estimate - TERRAIN.min(), data_range=np.ptp(TERRAIN))
    assert compute_metrics(estimate, TERRAIN)["ssim"] == pytest.approx(expected, abs=1e-4)


def test_halved_relief_has_a_spectrum_error_of_6_db():
    assert compute_metrics(TERRAIN / 2 + ROWS, TERRAIN)["spectrum_error"] == pytest.approx(20 * np.log10(2), abs=0.01)


@pytest.mark.parametrize(("degrees", "suffix"), [(4, "0_5"), (6, "5_15"), (20, "15_30"), (45, "30_90")])
def test_error_belongs_to_the_true_slope_class(degrees, suffix):
    target = COLS * np.tan(np.radians(degrees))
    values = compute_metrics(target + 3 * np.sign(NOISE), target)
    class_errors = {name: value for name, value in values.items() if name.startswith("rmse") and not np.isnan(value)}
    assert class_errors == pytest.approx({f"rmse_slope_{suffix}": 3})


def test_raster_smaller_than_the_ssim_window_has_no_ssim():
    assert np.isnan(compute_metrics(TERRAIN[:2, :5], TERRAIN[:2, :5])["ssim"])
