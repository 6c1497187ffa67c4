import sys
import types

import numpy as np
import pytest
import safetensors.numpy

from dem_jax.errors import ModelError
from dem_jax.tasks.buildings.encoder import load_encoder

VARIABLES = {"params": {"features.0": {"bias": np.zeros(2)}}}


def test_damaged_encoder_file_raises_model_error(tmp_path):
    (tmp_path / "encoder.safetensors").write_text("damaged")
    with pytest.raises(ModelError, match=r"^encoder: .*damaged.*\)$"):
        load_encoder(VARIABLES, str(tmp_path / "encoder.safetensors"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("owner/name", ("owner/name", None)),
        ("timm/resnet18.a1_in1k", ("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf")),
        ("timm/resnet18.a1_in1k@v2", ("timm/resnet18.a1_in1k", "v2")),
    ],
)
def test_encoder_download_revision(tmp_path, monkeypatch, source, expected):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"features.0.bias": np.ones(2)}, path)
    requests = []

    def download_file(repository, file_name, revision):
        requests.append((repository, revision))
        return path

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download_file))
    load_encoder(VARIABLES, source)
    assert requests == [expected]
