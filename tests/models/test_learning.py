"""Every built-in network learns in bfloat16, and the gradients of the custom kernels are the true ones."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import generate_dem
from scipy import ndimage

from dem_jax import ops
from dem_jax.models import DSRFB, Compact, UNet
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.models.encoders.dinov2 import DINOv2
from dem_jax.models.segmentation import dinounet
from dem_jax.models.segmentation.hed import HED
from dem_jax.models.segmentation.ma_fcn import MAFCN
from dem_jax.models.segmentation.resunet import ResUNet
from dem_jax.models.super_resolution.fcn import FCN
from dem_jax.models.super_resolution.fcnd import FCND
from dem_jax.tasks.buildings.losses import compute_entropy_dice_loss
from dem_jax.tasks.terrain.losses import compute_relative_loss, compute_summed_l1_loss
from dem_jax.training.objective import Objective

FINE = np.stack([generate_dem((16, 16), seed, 2) - 500 for seed in range(2)])[..., None] / 10
COARSE = FINE.reshape(2, 4, 4, 4, 4, 1).mean((2, 4))
REFINEMENT = {"input": ndimage.uniform_filter(FINE, (1, 7, 7, 1)), "target": FINE}
UPSAMPLING = {"input": COARSE, "target": FINE, "cubic_error": np.ones(2, "float32"), "abrupt": np.array([True, False])}
SEGMENTATION = {"input": FINE.repeat(3, 3), "target": FINE > 1}


class ShallowDINOv2(DINOv2):
    layers: tuple[int, ...] = (1,)


def create_loss_function(module, loss, batch):
    """Return the initial parameters as one vector, and the jitted value and gradient of the loss."""
    network = NetworkAdapter(module, batch["input"].shape[-1])
    rng = np.random.default_rng(0)
    variables = network.create_random_variables(16, rng)
    is_dino = isinstance(module, dinounet.DinoUNet)
    frozen = {"backbone": NetworkAdapter(ShallowDINOv2(), 3).create_random_variables(14, rng)} if is_dino else {}
    batch = jax.device_put(batch | {"valid": np.ones(FINE.shape, bool)})
    vector, unflatten = jax.flatten_util.ravel_pytree(variables["params"])

    @jax.jit
    @jax.value_and_grad
    def compute_loss(vector, frozen):
        current = variables | {"params": unflatten(vector)}
        return Objective(network, loss).compute_training_loss(current, batch, jax.random.key(0), frozen)[0] / FINE.size

    return vector, lambda vector: compute_loss(vector, frozen)


@pytest.mark.parametrize(
    ("module", "loss", "batch"),
    [
        (DSRFB(8, 2, 2), compute_summed_l1_loss, REFINEMENT),
        (Compact(8, 2, "feedback", context=2), compute_relative_loss, UPSAMPLING),
        (UNet((8, 8)), compute_entropy_dice_loss, SEGMENTATION),
    ],
    ids=["dsrfb", "compact", "unet"],
)
@pytest.mark.slow
def test_gradient_matches_finite_differences(module, loss, batch):
    vector, compute_loss = create_loss_function(module, loss, batch)
    gradient = np.asarray(compute_loss(vector)[1])
    for mask in (np.arange(vector.size) < vector.size // 2, np.arange(vector.size) >= vector.size // 2):
        norm = np.linalg.norm(gradient * mask)
        higher, lower = (compute_loss(vector + h * gradient * mask / norm)[0] for h in (1e-3, -1e-3))
        assert (higher - lower) / 2e-3 == pytest.approx(norm, rel=0.1)


@pytest.mark.parametrize(
    ("module", "loss", "batch"),
    [
        (DSRFB(8, 4, 2), compute_summed_l1_loss, REFINEMENT),
        (Compact(8, 2, context=2), compute_relative_loss, UPSAMPLING),
        (FCND(8, 1), compute_summed_l1_loss, REFINEMENT),
        (FCN(8, 1, guide_layers=1), compute_summed_l1_loss, REFINEMENT | {"guide": FINE.repeat(3, 3) / 10 + 0.5}),
        (UNet((8, 8)), compute_entropy_dice_loss, SEGMENTATION),
        (ResUNet((8, 8, 8)), compute_entropy_dice_loss, SEGMENTATION),
        (dinounet.DinoUNet((8, 8, 8)), compute_entropy_dice_loss, SEGMENTATION),
        (HED(4), compute_entropy_dice_loss, SEGMENTATION),
        (MAFCN(4), compute_entropy_dice_loss, SEGMENTATION),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.slow
def test_network_learns_in_bfloat16(module, loss, batch, monkeypatch):
    monkeypatch.setattr(dinounet, "DINOv2", ShallowDINOv2)
    monkeypatch.setattr(dinounet, "_VIEW", 16)
    vector, compute_loss = create_loss_function(module.clone(dtype=jnp.bfloat16), loss, batch)
    optimizer = optax.adam(1e-2)
    opt_state = optimizer.init(vector)
    update = jax.jit(optimizer.update)
    with ops.use_kernels("accelerator"):
        initial_loss, _ = compute_loss(vector)
        for _ in range(40):
            final_loss, gradient = compute_loss(vector)
            change, opt_state = update(gradient, opt_state)
            vector += change
            if final_loss < 0.6 * initial_loss:
                break
    assert final_loss < 0.6 * initial_loss
