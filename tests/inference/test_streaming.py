import threading

import numpy as np

import dem_jax
from dem_jax.inference import streaming
from dem_jax.tasks.terrain import inference, prediction
from dem_jax.windows import get_full_window, subdivide_window


def test_streaming_uses_thread_count_of_function():
    barrier = threading.Barrier(5, timeout=60)

    def wait_at_barrier(window):
        return barrier.wait()

    wait_at_barrier.threads = 5
    assert sorted(
        arrival_index
        for _, arrival_index in streaming.map_windows(
            wait_at_barrier, subdivide_window(get_full_window((5, 1)), (1, 1)), ""
        )
    ) == [0, 1, 2, 3, 4]


def test_upscale_skips_nodata_blocks(monkeypatch):
    monkeypatch.setattr(prediction, "_MAX_BLOCK_SIZE", 256)
    calls = []
    forward = inference._predict_tiles
    monkeypatch.setattr(inference, "_predict_tiles", lambda *arguments: calls.append(1) or forward(*arguments))
    heights = np.full((200, 200), np.nan)
    heights[5:20, 5:20] = 1
    assert np.isfinite(dem_jax.upscale(heights)).sum() == (15 * 8) ** 2
    assert len(calls) == 1
