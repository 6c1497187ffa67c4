import numpy as np
from helpers import generate_dem

import dem_jax


def test_flip_ensemble_is_mean_of_eight_predictions():
    heights = generate_dem((24, 24))
    predictions = []
    for turn_count in range(4):
        rotated = np.rot90(heights, turn_count)
        predictions.append(np.rot90(dem_jax.upscale(rotated, 4), -turn_count))
        predictions.append(np.rot90(dem_jax.upscale(rotated.T, 4).T, -turn_count))
    expected = np.mean(predictions, axis=0, dtype="float64")
    assert np.abs(predictions[0] - expected).max() > 0.01  # the network alone is not equivariant
    np.testing.assert_allclose(dem_jax.upscale(heights, 4, ensemble="flips"), expected, atol=1e-3)
