"""The large footprint model and its backbone. Nothing here downloads anything."""

import hashlib
import sys
import types

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import write_raster

import dem_jax
from dem_jax.errors import ModelError
from dem_jax.models import pretrained
from dem_jax.models.encoders import dinov2
from dem_jax.models.segmentation import dinounet
from dem_jax.serialization.model_file import have_equal_shapes


@pytest.fixture
def hub(monkeypatch):
    """A mock of `huggingface_hub`. Each test sets its `hf_hub_download`."""
    client = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    monkeypatch.setattr(pretrained, "load_dinov2_variables", pretrained.load_dinov2_variables.__wrapped__)
    return client


def test_pretrained_weights_require_published_checksum(hub, monkeypatch, tmp_path):
    weight = np.arange(6.0).reshape(2, 3)
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"encoder.layer.3.mlp.fc1.weight": weight}, path)
    hub.hf_hub_download = lambda repository, name, revision: {pretrained.REVISION: path}[revision]
    with pytest.raises(ModelError, match="is not the published"):
        pretrained.load_dinov2_variables()
    monkeypatch.setattr(pretrained, "SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    np.testing.assert_array_equal(
        pretrained.load_dinov2_variables()["params"]["encoder.layer.3"]["mlp.fc1"]["kernel"], weight.T
    )


def test_offline_download_error_names_remedy(hub, run_failing_command, tmp_path):
    def raise_offline(*args, **kwargs):
        raise OSError("no\nnetwork")

    hub.hf_hub_download = raise_offline
    image = write_raster(tmp_path / "a.tif", np.full((16, 16, 3), 99, "uint8"), 0.5)
    assert "once online" in run_failing_command("footprints", image, tmp_path / "a.gpkg", "--model", "buildings_large")
    assert list(tmp_path.iterdir()) == [image]


@pytest.mark.parametrize("count", [16, 37])
def test_position_resampling_matches_torch(count):
    torch = pytest.importorskip("torch")
    position_embeddings = np.random.default_rng(0).normal(size=(37, 1))
    expected = torch.nn.functional.interpolate(
        torch.tensor(position_embeddings)[None, None], (count, 1), mode="bicubic"
    )
    np.testing.assert_allclose(
        dinov2._compute_resampling_weights(count) @ position_embeddings, expected[0, 0], atol=1e-6
    )


def test_backbone_features_align_with_pixels(monkeypatch):
    means = types.SimpleNamespace(apply=lambda _, x: x.reshape(1, 16, 14, 16, 14, 3).mean((2, 4)))
    monkeypatch.setattr(dinounet, "DINOv2", lambda dtype: means)
    ramps = np.dstack([*np.indices((136, 264)), np.ones((136, 264))]).astype("float32")[None]
    features = jax.jit(dinounet._extract_features)({}, ramps)
    np.testing.assert_allclose(features, ramps.reshape(1, 17, 8, 33, 8, 3).mean((2, 4)), atol=0.1)


def test_large_model_file_has_all_layers_except_backbone():
    model = dem_jax.load_model("buildings_large")
    assert have_equal_shapes(model.variables["model"], model.config.get_network().infer_shapes(32)[1])
    assert model.config == dem_jax.load_config("buildings_large")
    assert all(dict(model.card).values())
