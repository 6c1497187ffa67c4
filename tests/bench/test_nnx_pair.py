"""`benchmark` with an NNX network, up to the point at which it would start worker processes."""

import pickle

import cloudpickle
import numpy as np
import pytest
from bench_helpers import run_first_step
from flax import nnx

from dem_jax.bench.pairs import create_user_pair
from dem_jax.errors import InputError


class Upsampler(nnx.Module):
    """Its layers' alphabetical order differs from their call order, and no name matches the twin's."""

    def __init__(self, rngs, dropout_rate=0.0):
        self.stem = nnx.Conv(3, 3, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.middle = nnx.Conv(3, 3, (3, 3), rngs=rngs)
        self.dropout = nnx.Dropout(dropout_rate, rngs=rngs)
        self.head = nnx.ConvTranspose(3, 1, (2, 2), (2, 2), rngs=rngs)

    def __call__(self, image):
        return self.head(self.dropout(self.middle(nnx.relu(self.norm(self.stem(image))))))


def create_upsampler():
    return Upsampler(nnx.Rngs(0))


def create_torch_upsampler(dropout_rate=0.0, padding_mode="zeros"):
    nn = pytest.importorskip("torch").nn
    return nn.Sequential(
        nn.Conv2d(3, 3, 3, padding=1),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.Conv2d(3, 3, 3, padding=1, padding_mode=padding_mode),
        nn.Dropout(dropout_rate),
        nn.ConvTranspose2d(3, 1, 2, 2),
    )


def build_workloads(flax_network, twin, train):
    return create_user_pair(flax_network, twin, 3).create_workloads(train, "float32", 2, (6, 8), True)


@pytest.mark.parametrize(
    ("flax_network", "train"),
    [(Upsampler, True), (create_upsampler(), False), (create_upsampler, False)],
    ids=["class", "instance", "function"],
)
def test_nnx_runner_matches_torch_runner(flax_network, train):
    workloads, _ = build_workloads(flax_network, create_torch_upsampler(), train)
    jax_workload = pickle.loads(cloudpickle.dumps(workloads["jax"]))  # as it is sent to a worker
    actual = run_first_step(jax_workload, "jax")
    expected = run_first_step(workloads["torch"], "torch-eager")
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-4)


def test_nnx_dropout_disables_result_comparison():
    _, is_comparable = build_workloads(Upsampler(nnx.Rngs(0), 0.5), create_torch_upsampler(0.5), train=True)
    assert not is_comparable


def test_nnx_mismatch_reports_first_divergent_layer():
    with pytest.raises(InputError, match=r"at Flax's middle \(PyTorch's 3\)"):
        build_workloads(Upsampler, create_torch_upsampler(padding_mode="reflect"), train=False)


def test_nnx_instance_is_not_modified():
    network = create_upsampler()
    build_workloads(network, create_torch_upsampler(), train=True)
    assert type(network.stem) is nnx.Conv
