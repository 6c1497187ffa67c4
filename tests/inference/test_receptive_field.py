import networks
import pytest

import dem_jax
from dem_jax.inference.receptive_field import _Probe, get_receptive_field
from dem_jax.models.adapter import NetworkAdapter


@pytest.mark.parametrize("name", ["fcnd", "fcn"])
def test_declared_radius_matches_measured_radius(name):
    network = dem_jax.load_config(name, ["model.layers=2", "model.features=4"]).get_network()
    assert _Probe(network, 32, 16).measure_radius() == network.module.radius


@pytest.mark.parametrize(
    ("module", "expected"), [(networks.Stock(), (2, 1)), (networks.Global(), None), (networks.Attending(), None)]
)
def test_receptive_field_is_measured(module, expected):
    assert get_receptive_field(NetworkAdapter(module, 1), 16) == expected
