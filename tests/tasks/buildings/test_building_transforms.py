import jax
import numpy as np
import pytest
from helpers import write_raster
from scipy import ndimage

from dem_jax import load_config, ops
from dem_jax.data import cache
from dem_jax.data.pool import PoolReader
from dem_jax.data.random import RandomDraws
from dem_jax.tasks.buildings import color_augmentation, synthesis
from dem_jax.tasks.buildings.dataset_spec import get_dataset_spec
from dem_jax.tasks.buildings.edge_targets import compute_canny_edges, compute_edge_bands
from dem_jax.tasks.buildings.labels.edges import compute_edge_labels
from dem_jax.tasks.buildings.town import generate_town
from dem_jax.tasks.buildings.transforms import BuildingSampler

TOWN = generate_town(2)


def draw_samples(directory, data, is_training=True, paved_fraction=0):
    config = load_config("potsdam", ["stages.0.sets={.: 1}", "stages.1.sets={.: 1}", f"data={data}"])
    spec = get_dataset_spec(config)
    cache_directory = directory.with_name("cache")
    if not cache_directory.exists():
        cache.CacheBuilder(directory, spec).write(cache_directory)
    sampler = BuildingSampler(config, "model", (1,), is_training, paved_fraction)
    reader = PoolReader(
        [(cache.open_cache(cache_directory, spec.cache_parameters)["./train"], 1)], sampler.window_size, 1, 2**30
    )

    def draw_batch(pool, keys):
        with ops.use_kernels(ops.get_device_kernels()):
            return ops.map_batch(lambda key: sampler(pool, None, RandomDraws(key)), keys)

    keys = jax.random.split(jax.random.key(0), 40)
    return jax.device_get(jax.jit(draw_batch)(reader.read(0, 0, reader.capacity), keys))


def write_town(directory, has_dsm=True):
    write_raster(directory / "image/a.tif", TOWN.colour, 0.5)
    write_raster(directory / "label/a.tif", TOWN.buildings.astype("uint8"), 0.5)
    if has_dsm:
        write_raster(directory / "dsm/a.tif", TOWN.surface, 0.5)
    return directory


@pytest.mark.parametrize("has_dsm", [True, False])
def test_augmented_heights_and_labels_are_aligned(tmp_path, has_dsm):
    data = "{crop: 48, pixel_size: 1, warp: 1, simulate_heights: 1}"
    samples = draw_samples(write_town(tmp_path / "set", has_dsm), data)
    heights, is_building, is_valid = (samples[name] for name in ("height", "target", "valid"))
    assert (heights[is_valid & is_building] > 2).mean() > 0.8
    assert np.nanmedian(heights[is_valid & ~is_building]) < 2


@pytest.fixture
def sparse_set(tmp_path):
    """Green ground with one building and one gray square."""
    labels = np.zeros((320, 256), "uint8")
    labels[30:90, 40:100] = 1
    rgb = np.tile(np.uint8([60, 140, 50]), (320, 256, 1))
    rgb[150:230, 150:230] = 128
    write_raster(tmp_path / "set/image/a.tif", rgb, 1)
    write_raster(tmp_path / "set/label/a.tif", labels, 1)
    return tmp_path / "set"


@pytest.mark.parametrize(("aim", "low", "high"), [(0, 0, 0.3), (1, 0.7, 1)])
def test_aim_sets_the_fraction_of_crops_with_buildings(sparse_set, aim, low, high):
    samples = draw_samples(sparse_set, f"{{crop: 32, aim: {aim}}}", is_training=False)
    assert low <= samples["target"].any((1, 2, 3)).mean() <= high


def test_paved_crops_show_gray_ground(sparse_set):
    rgb = draw_samples(sparse_set, "{crop: 32, jitter: 0, warp: 0}", paved_fraction=1)["colour"]
    assert (np.ptp(rgb, axis=-1) < 0.01).any((1, 2)).mean() > 0.7


def test_drop_edges_masks_training_crops(tmp_path):
    assert 0.1 < draw_samples(write_town(tmp_path / "set"), "{crop: 32, drop_edges: 1}")["edges_kept"].mean() < 0.5


def test_canny_edges_are_within_one_pixel_of_scikit_image():
    labels = TOWN.buildings.astype("uint8")
    labels[:, 100:110] = 255
    actual = np.asarray(jax.jit(compute_canny_edges)(labels))
    expected = compute_edge_labels(labels)
    assert (actual & expected).sum() > 0.6 * expected.sum()  # rounding breaks scikit-image's ties
    assert ndimage.binary_dilation(expected)[actual].mean() > 0.99
    assert ndimage.binary_dilation(actual)[expected].mean() > 0.99


def test_edge_bands_straddle_outlines_and_party_walls():
    outlines, walls = jax.jit(compute_edge_bands)(np.array([[0, 0, 1, 1, 1, 2, 1, 1, 1, 255, 0]]))
    assert np.flatnonzero(outlines).tolist() == [1, 2, 9]
    assert np.flatnonzero(walls).tolist() == [4, 5, 6]


def test_components_match_scipy():
    mask = TOWN.buildings[:128, :128]
    expected, count = ndimage.label(mask)
    actual = np.asarray(jax.jit(synthesis.label_components)(mask))
    assert len(np.unique(actual)) == count + 1
    assert len(set(zip(actual.flat, expected.flat, strict=True))) == count + 1


def test_inward_distance_matches_scipy():
    mask = TOWN.buildings[:128, :128]
    expected = np.minimum(ndimage.distance_transform_cdt(mask, "taxicab"), 6)
    np.testing.assert_array_equal(jax.jit(synthesis.compute_inward_distance, static_argnums=1)(mask, 6), expected)


@pytest.mark.parametrize("name", ["rotate_hue", "convert_to_grayscale", "blur_or_sharpen"])
def test_color_augmentation_keeps_nodata_and_gray(name):
    rgb = np.full((16, 16, 3), 0.5, "float32")
    rgb[:4] = np.nan
    augment = jax.jit(lambda rgb: getattr(color_augmentation, name)(rgb, RandomDraws(jax.random.key(0))))
    np.testing.assert_allclose(augment(rgb), rgb, atol=0.08)
