"""Compares exported models with JAX on level ground, voids and coasts."""

import jax
import numpy as np
import pytest
from helpers import generate_dem

import dem_jax
from dem_jax.tasks.buildings.preprocessing import SegmentationModel
from dem_jax.tasks.terrain.preprocessing import get_grid_adapter

torch = pytest.importorskip("torch")

SHAPE = (37, 42)
ROWS, COLUMNS = np.indices(SHAPE)
VOID_MASK = (abs(ROWS - 10) < 3) & (abs(COLUMNS - 12) < 3)
RELIEF = generate_dem(SHAPE, grain=6)
# Level ground, a coast and a void, of shape [3, H, W, 1].
SURFACES = np.stack([np.full(SHAPE, 3), np.maximum(RELIEF - 500, 0), np.where(VOID_MASK, np.nan, RELIEF)])
SURFACES = SURFACES[..., None].astype("float32")
COLOURS = (SURFACES / 600 * [[[[1, 0.8, 0.6]]]]).astype("float32")

NETWORK_CONFIGS = {
    "dsrfb": ["dsrfb_small", "model={name: dsrfb, features: 2, units: 4, steps: 2}"],
    "fcnd": ["fcnd", "model={name: fcnd, features: 2, layers: 2}"],
    "fcn": ["fcn", "model={name: fcn, features: 2, layers: 1, guide_layers: 1}"],
    "compact": ["terrain", "model={name: compact, features: 2, units: 2, body: feedback, context: 2, outputs: 2}"],
    "hed": ["hed", "model.width=1"],
    "ma_fcn": ["ma_fcn", "model.width=2"],
    "unet": ["potsdam", "model.widths=[2, 2]", "edge_model.widths=[2, 2]"],
}


def create_model(name):
    """Return a shipped model, or a network of `NETWORK_CONFIGS` with random weights."""
    if name not in NETWORK_CONFIGS:
        return dem_jax.load_model(name)
    config_name, *settings = NETWORK_CONFIGS[name]
    config = dem_jax.load_config(config_name, settings)
    rng = np.random.default_rng(0)
    return dem_jax.Model(
        config,
        {role: config.get_network(role).create_random_variables(16, rng) for role in config.get_channel_counts()},
    )


def predict_heights(model):
    apply = jax.jit(model.config.get_network().apply)
    adapter = get_grid_adapter(model.config)
    if adapter.accepts_raw_heights:
        return apply(model.variables["model"], SURFACES)[-1, ..., :1]
    filled = np.where(np.isnan(SURFACES), RELIEF[None, ..., None], SURFACES)
    inputs, bases = np.stack([adapter.prepare_input(surface[..., 0]) for surface in filled], 1)[..., None]
    extras = {"guide": np.nan_to_num(COLOURS, nan=0.5)} if model.config.is_guided else {}
    outputs = apply(model.variables["model"], inputs, **extras)
    return np.where(np.isnan(SURFACES), np.nan, (outputs[-1] if outputs.ndim == 5 else outputs) + bases)


def predict_probabilities(model):
    config = model.config
    layers = {"colour": COLOURS, "height": SURFACES if config.needs_heights else SURFACES * np.nan}
    if config.edge_model:
        layers["edges"] = jax.jit(SegmentationModel.from_config(config, "edge_model").predict_probabilities)(
            model.load_all_variables("edge_model"), layers
        )
    probabilities = jax.jit(SegmentationModel.from_config(config, "model").predict_probabilities)(
        model.load_all_variables("model"), layers
    )
    return np.concatenate([probabilities, layers["edges"]], -1) if config.edge_model else probabilities


def get_graph_inputs(names):
    inputs = {"heights": SURFACES, "height": SURFACES, "guide": 255 * COLOURS, "colour": 255 * COLOURS}
    return {name: np.moveaxis(inputs[name], -1, 1) for name in names}


def assert_matches_jax(model, outputs):
    actual = np.moveaxis(outputs, 1, -1)
    if model.config.task == "buildings":
        np.testing.assert_allclose(actual, predict_probabilities(model), atol=2e-3)
        return
    expected = predict_heights(model)
    if get_grid_adapter(model.config).accepts_raw_heights:
        np.testing.assert_allclose(actual, expected, atol=0.01)
        return
    np.testing.assert_allclose(actual[:2], expected[:2], atol=0.01)
    # The reference has the true heights in the void, where the graph interpolates.
    np.testing.assert_allclose(actual[2], expected[2], atol=0.05 * np.ptp(RELIEF))


@pytest.mark.parametrize("name", ["terrain", "buildings", "fcn"])
@pytest.mark.slow
def test_onnx_export_matches_jax(tmp_path, name):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = create_model(name)
    session = onnxruntime.InferenceSession(dem_jax.convert(model, tmp_path / "model.onnx"))
    (outputs,) = session.run(None, get_graph_inputs(node.name for node in session.get_inputs()))
    assert_matches_jax(model, outputs)


@pytest.mark.parametrize("name", NETWORK_CONFIGS)
def test_graph_with_torch_export_matches_jax(tmp_path, name):
    from dem_jax.interop import export, twins

    model = create_model(name)
    graph = export.create_graph(model)
    path = dem_jax.convert(model, tmp_path / "model.pt")
    if model.config.task == "terrain":
        graph.twin = twins.load(path)
    else:
        graph.twins.update({role: twins.load(path, role) for role in graph.twins})
    outputs = graph(*map(torch.tensor, get_graph_inputs(graph.input_channels).values())).detach().numpy()
    assert_matches_jax(model, outputs[:, :1] if model.config.task == "terrain" else outputs)
