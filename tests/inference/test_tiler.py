import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dem_jax.inference.tiler import Tiler
from dem_jax.windows import Window, crop_array, get_full_window, subdivide_window

shapes = st.tuples(st.integers(1, 40), st.integers(1, 40))
stitches = st.sampled_from(["halo", "average", "plain"])


@given(shapes, shapes)
def test_window_subdivision_covers_each_cell_once(shape, tile):
    count = np.zeros(shape, int)
    for window in subdivide_window(get_full_window(shape), tile):
        count[window.to_slices(get_full_window(shape))] += 1
    assert (count == 1).all()


def stitch_blocks(tiler, predict, block):
    result = np.full(np.multiply(tiler.shape, tiler.scale), np.nan)
    for window in subdivide_window(get_full_window(tiler.shape), block):
        result[window.scale_by(tiler.scale).to_slices(get_full_window(result.shape))] = tiler.predict_window(
            predict, window
        )
    return result


@given(shapes, shapes, shapes, stitches, st.integers(1, 3))
def test_tiler_preserves_identity_with_uniform_tiles(shape, tile, block, stitch, scale):
    image = np.random.default_rng(0).random(np.multiply(shape, scale))
    tile_shapes = set()

    def predict_identity(window):
        tile_shapes.add(window.shape)
        return crop_array(image, window.scale_by(scale))

    np.testing.assert_array_equal(stitch_blocks(Tiler(shape, tile, stitch, 3, scale), predict_identity, block), image)
    assert len(tile_shapes) == 1


@given(shapes, shapes, shapes, st.sampled_from(["average", "plain"]))
def test_tiler_result_is_independent_of_window(shape, tile, block, stitch):
    def predict_position(window):
        return np.full(window.shape, 100.0 * window.row + window.col)

    tiler = Tiler(shape, tile, stitch)
    np.testing.assert_allclose(
        stitch_blocks(tiler, predict_position, block), tiler.predict_window(predict_position, get_full_window(shape))
    )


def test_average_stitch_matches_dsrfo_protocol():
    tiler = Tiler((200, 500), (200, 200), "average")
    assert tiler.list_tiles(get_full_window(tiler.shape)) == [Window(0, col, 200, 200) for col in (0, 150, 300)]
    row = tiler.predict_window(lambda window: np.full(window.shape, float(window.col)), get_full_window(tiler.shape))[0]
    assert list(row[[149, 150, 199, 200, 300, 350]]) == [0, 75, 75, 150, 225, 300]
