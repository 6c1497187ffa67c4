import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dem_jax.tasks.buildings.losses import compute_balanced_loss, compute_entropy_dice_loss, compute_segmentation_loss


def test_segmentation_loss_of_empty_crop_is_cross_entropy():
    logits = np.full((1, 32, 32, 1), -3, "float32")
    empty_mask = np.zeros((1, 32, 32, 1), bool)
    assert compute_segmentation_loss(logits, empty_mask, ~empty_mask) == pytest.approx(
        1024 * np.log1p(np.exp(-3)), rel=1e-4
    )


def test_balanced_loss_weights_classes_equally():
    batch = {"target": (np.arange(100) < 5).reshape(1, 10, 10, 1), "valid": np.ones((1, 10, 10, 1), bool)}
    assert jax.grad(lambda logit: compute_balanced_loss(logit + np.zeros((2, 1, 10, 10, 1)), batch))(
        0.0
    ) == pytest.approx(0, abs=1e-5)


def test_entropy_dice_weights_party_walls_above_outlines():
    empty_mask = np.zeros((1, 8, 8, 1), bool)
    line = np.eye(8, dtype=bool)[None, ..., None]

    def compute_loss(edges, outlines, walls):
        logits = jnp.where(np.concatenate([empty_mask, edges], -1), 9.0, -9.0)
        return compute_entropy_dice_loss(
            logits, {"target": empty_mask, "valid": ~empty_mask, "outlines": outlines, "walls": walls}
        )

    assert compute_loss(line, empty_mask, line) < 0.1
    assert 50 < compute_loss(empty_mask, line, empty_mask) < compute_loss(empty_mask, empty_mask, line) / 2
