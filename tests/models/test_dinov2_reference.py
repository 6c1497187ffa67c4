"""Compares DINOv2 with a reference built from PyTorch's own transformer layer, on weights in the published layout."""

import jax
import numpy as np
import pytest

from dem_jax.models.encoders import dinov2

torch = pytest.importorskip("torch")
F = torch.nn.functional

WIDTH = 384
BLOCK_COUNT = 3


def generate_published_weights():
    """Return random arrays with the names and shapes of `facebook/dinov2-small`, for its first blocks."""
    rng = np.random.default_rng(0)
    weight_shapes = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    weights = {
        "embeddings.cls_token": rng.normal(size=(1, 1, WIDTH)),
        "embeddings.mask_token": rng.normal(size=(1, WIDTH)),
        "embeddings.position_embeddings": rng.normal(size=(1, 1 + 37**2, WIDTH)),
    }
    for index in range(BLOCK_COUNT):
        prefix = f"encoder.layer.{index}"
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weight_shapes[f"{prefix}.attention.{name}"] = (WIDTH, WIDTH)
        weight_shapes[f"{prefix}.mlp.fc1"] = (4 * WIDTH, WIDTH)
        weight_shapes[f"{prefix}.mlp.fc2"] = (WIDTH, 4 * WIDTH)
        for number in (1, 2):
            weight_shapes[f"{prefix}.norm{number}"] = (WIDTH,)
            weights[f"{prefix}.layer_scale{number}.lambda1"] = rng.normal(size=WIDTH)
    for name, shape in weight_shapes.items():
        weights[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    return {name: array.astype("float32") for name, array in weights.items()}


def create_reference_block(weights, prefix):
    """Return a pre-norm `TransformerEncoderLayer`, with each layer scale folded into the preceding projection."""
    state = {}
    for kind in ("weight", "bias"):
        projections = [weights[f"{prefix}.attention.attention.{name}.{kind}"] for name in ("query", "key", "value")]
        state[f"self_attn.in_proj_{kind}"] = torch.cat(projections)
        state[f"linear1.{kind}"] = weights[f"{prefix}.mlp.fc1.{kind}"]
        for number, target, source in [(1, "self_attn.out_proj", "attention.output.dense"), (2, "linear2", "mlp.fc2")]:
            layer_scale = torch.diag(weights[f"{prefix}.layer_scale{number}.lambda1"])
            state[f"{target}.{kind}"] = layer_scale @ weights[f"{prefix}.{source}.{kind}"]
            state[f"norm{number}.{kind}"] = weights[f"{prefix}.norm{number}.{kind}"]
    block = torch.nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, 0, "gelu", 1e-6, batch_first=True, norm_first=True)
    block.load_state_dict(state)
    return block


def compute_reference_features(arrays, images):
    """Return the normalized patch features [B, rows, columns, WIDTH] after each block, for `images` [B, H, W, 3]."""
    weights = {name: torch.tensor(array) for name, array in arrays.items()}
    kernel, bias = (weights[f"embeddings.patch_embeddings.projection.{kind}"] for kind in ("weight", "bias"))
    patches = F.conv2d(torch.tensor(images).movedim(-1, 1), kernel, bias, stride=14)
    grid_shape = patches.shape[2:]
    position_embeddings = weights["embeddings.position_embeddings"]
    patches += F.interpolate(position_embeddings[:, 1:].mT.unflatten(2, (37, 37)), grid_shape, mode="bicubic")
    class_token = weights["embeddings.cls_token"] + position_embeddings[:, :1]
    tokens = torch.cat([class_token.expand(len(images), -1, -1), patches.flatten(2).mT], 1)
    features = []
    for index in range(BLOCK_COUNT):
        tokens = create_reference_block(weights, f"encoder.layer.{index}")(tokens)
        normalized = F.layer_norm(tokens[:, 1:], (WIDTH,), weights["layernorm.weight"], weights["layernorm.bias"], 1e-6)
        features.append(normalized.unflatten(1, grid_shape).detach().numpy())
    return features


def test_dinov2_matches_torch_reference():
    weights = generate_published_weights()
    images = np.random.default_rng(1).standard_normal((2, 3 * 14, 5 * 14, 3), np.float32)
    first, _, third = compute_reference_features(weights, images)
    actual = jax.jit(dinov2.DINOv2(layers=(1, 3)).apply)(dinov2.convert_torch_weights(weights), images)
    np.testing.assert_allclose(actual, np.concatenate([first, third], -1), atol=2e-4)
