import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import generate_dem

import dem_jax
from dem_jax.errors import ConfigError, ModelError

CONFIG = {"task": "terrain", "data": {"crop": 16}, "train": {"steps": 4, "validation_batches": 1, "monitor": "last"}}
IMAGE = generate_dem((2, 8, 8, 1)) - 500


class Normalized(nnx.Module):
    radius = 2

    def __init__(self, features=8, dtype=None, *, rngs):
        self.layers = nnx.List([nnx.Conv(1, features, (3, 3), dtype=dtype, rngs=rngs)])
        self.norm = nnx.BatchNorm(features, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Conv(features, 1, (3, 3), rngs=rngs)

    def __call__(self, heights):
        return heights + self.head(self.dropout(self.norm(self.layers[0](heights))))


def build_network(model, **overrides):
    return dem_jax.load_config(CONFIG, model=model).get_network(**overrides)


def test_inference_matches_the_module_in_eval_mode():
    module = Normalized(rngs=nnx.Rngs(3))
    network = build_network(module)
    actual = jax.jit(network.apply)(network.init(0, 8), IMAGE)
    module.eval()
    np.testing.assert_allclose(actual, module(IMAGE), atol=1e-3)


def test_training_mode_applies_dropout_and_updates_batch_statistics():
    network = build_network(Normalized)
    variables = network.init(0, 8)
    apply = jax.jit(lambda seed: network.apply_training(variables, jnp.asarray(IMAGE), jax.random.key(seed)))
    (first, collections), (repeated, _), (second, _) = map(apply, (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, second)
    assert (collections["batch_stats"]["norm"]["var"] > 2).all()


def test_class_is_initialized_from_the_seed():
    first, second = (build_network(Normalized).init(seed, 8)["params"]["head"]["kernel"] for seed in (0, 1))
    assert not np.allclose(first, second)


def test_convolutions_use_the_cpu_kernels():
    network = build_network(Normalized)
    traced = jax.jit(network.apply).trace(network.infer_shapes(8)[1], IMAGE)
    assert "dot_general" in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_dtype_reaches_the_constructor():
    network = build_network(Normalized, dtype="bfloat16")
    assert "bf16" in str(jax.make_jaxpr(network.apply)(network.infer_shapes(8)[1], jnp.asarray(IMAGE)))


def test_yaml_network_trains_and_loads_by_name(terrain_set, tmp_path):
    settings = [f"model={{name: '{__name__}:Normalized', features: 4}}"]
    trained = dem_jax.train(CONFIG, terrain_set, tmp_path, settings=settings)
    loaded = dem_jax.load_model(tmp_path)
    assert loaded.network().merge(loaded.variables["model"]).head.kernel.shape == (3, 3, 4, 1)
    np.testing.assert_array_equal(*(dem_jax.upscale(generate_dem(), 2, model=model) for model in (loaded, trained)))


@pytest.mark.parametrize(("features", "expected"), [(8, f"{__name__}:Normalized"), (4, "<Normalized>")])
def test_instance_is_named_only_if_its_defaults_rebuild_it(features, expected):
    assert dem_jax.load_config(CONFIG, model=Normalized(features, rngs=nnx.Rngs(0))).model.name == expected


def test_unknown_constructor_argument_is_named():
    with pytest.raises(ConfigError, match="featurs"):
        dem_jax.load_config(CONFIG, [f"model={{name: '{__name__}:Normalized', featurs: 4}}"])


def test_dict_output_without_prediction_is_rejected():
    class Unnamed(nn.Module):
        def __call__(self, heights):
            return {"heights": heights}

    with pytest.raises(ModelError, match="'prediction'"):
        build_network(Unnamed()).infer_shapes(8)
