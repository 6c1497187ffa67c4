import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from dem_jax.config import TrainingConfig
from dem_jax.data import cache
from dem_jax.data.loader import PoolLoader, Sampler
from dem_jax.data.pool import PoolReader, Region
from dem_jax.data.sources import SceneSource
from dem_jax.errors import ConfigError
from dem_jax.windows import crop_array, get_full_window

SHAPES = [(1024, 768), (256, 192)]
CROP = 16


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Each pixel holds its scene, row and column. The bottom half of the first scene is not valid."""

    def create_source(index):
        rows, columns = np.indices(SHAPES[index])
        layers = {"code": (index * 2**20 + rows * 2**10 + columns).astype("int32"), "valid": rows < 512}
        return SceneSource(
            str(index),
            "",
            None,
            get_full_window(SHAPES[index]),
            lambda w: {k: crop_array(x, w) for k, x in layers.items()},
            (),
        )

    directory = tmp_path_factory.mktemp("loader") / "cache"
    cache.write_cache({"train": [create_source(0), create_source(1)]}, directory, {}, {})
    return cache.open_cache(directory, {})["train"]


def draw_window(pool, constants, draws):
    (index,), (center,) = pool.draw_location(draws)
    region = Region(pool, index)
    return {"code": region.read_window("code", region.get_crop_origin(center, CROP), CROP, -1), "valid": jnp.bool_(1)}


def create_loader(scenes, size_bytes=2**30, device_count=1, steps_per_call=1, **settings):
    sampler = Sampler([(scenes, 1)], draw_window, CROP, CROP)
    mesh = Mesh(jax.devices("cpu")[:device_count], ("batch",))
    settings = TrainingConfig(**{"batch": 512, "steps": 100} | settings)
    return PoolLoader({"train": sampler, "val": sampler}, settings, size_bytes, mesh, steps_per_call)


def load_codes(loader, steps):
    return np.concatenate([np.asarray(loader.load_batches(step)["code"])[0] for step in steps])


@pytest.mark.parametrize("size_bytes", [2**30, 2**19], ids=["resident", "streamed"])
def test_crops_are_contiguous_windows_drawn_by_cube_root_of_area(scenes, size_bytes):
    codes = load_codes(create_loader(scenes, size_bytes), range(1, 100, 4))
    rows, columns = np.indices((CROP, CROP))
    np.testing.assert_array_equal(codes, codes[:, :1, :1] + rows * 2**10 + columns)
    scene_indices, corners = np.divmod(codes[:, 0, 0], 2**20)
    assert scene_indices.mean() == pytest.approx(1 / 3, abs=0.03)  # it has an eighth of the other's valid pixels
    corner_rows = corners[scene_indices == 0] // 2**10
    assert corner_rows.max() < 512
    assert corner_rows.mean() == pytest.approx(248, abs=25)


@pytest.mark.parametrize("size_bytes", [2**30, 2**19], ids=["resident", "streamed"])
def test_samples_depend_only_on_seed_and_step(scenes, size_bytes):
    expected = load_codes(create_loader(scenes, size_bytes), range(1, 12))[-1024:]
    resumed = create_loader(scenes, size_bytes, device_count=2, steps_per_call=3, workers=2)
    np.testing.assert_array_equal(load_codes(resumed, [10, 11]), expected)


def test_seed_changes_the_samples(scenes):
    first, second = (load_codes(create_loader(scenes, seed=seed), [1]) for seed in (0, 1))
    assert (first != second).mean() > 0.99


def test_streamed_pool_is_within_the_limit(scenes):
    reader = PoolReader([(scenes, 1)], CROP, 1, 2**19)
    assert 2**18 < reader.read(0, 0, reader.capacity).layers["code"].nbytes <= 2**19


def test_pool_smaller_than_one_window_is_rejected(scenes):
    with pytest.raises(ConfigError, match="pool_size_bytes must be at least"):
        PoolReader([(scenes, 1)], CROP, 1, 1000)
