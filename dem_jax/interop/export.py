"""Writes a built-in model as ONNX or as PyTorch weights, by way of its twins."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dem_jax.config.buildings import Band, BuildingsConfig
from dem_jax.config.terrain import GUIDE_FILL_VALUE, TerrainConfig
from dem_jax.interop.twins import create_twin
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.buildings.preprocessing import get_band_statistics
from dem_jax.tasks.terrain.preprocessing import LOCAL_MEAN_RADIUS, get_grid_adapter

# Voids are filled this many cells inward from their border, and with the mean height beyond that.
_FILL_RING_COUNT = 8


def _load_twin(model: Model, role: str) -> nn.Module:
    network = getattr(model.config, role)
    return create_twin(
        network.name, network.settings, model.config.get_channel_counts()[role], model.load_all_variables(role)
    ).eval()


def _get_last_step(outputs: Tensor) -> Tensor:
    return outputs[-1] if outputs.ndim == 5 else outputs


def _fill_voids(heights: Tensor) -> Tensor:
    """Replace NaN in `heights` [B, 1, H, W] with the mean of the valid neighbours, one ring at a time."""
    valid_mask = ~heights.isnan()
    filled = torch.where(valid_mask, heights, 0)
    valid_count = valid_mask.sum((2, 3), keepdim=True).clamp(min=1)
    mean = filled.sum((2, 3), keepdim=True) / valid_count
    for _ in range(_FILL_RING_COUNT):
        valid_fraction = F.avg_pool2d(valid_mask.float(), 3, 1, 1)
        neighbour_mean = F.avg_pool2d(filled, 3, 1, 1) / valid_fraction.clamp(min=0.1)
        filled = torch.where(valid_mask, filled, neighbour_mean)
        valid_mask = valid_fraction > 0
    return torch.where(valid_mask, filled, mean)


class _TerrainGraph(nn.Module):
    """Maps heights in metres to fine heights, with the centring of `tasks/terrain/preprocessing.py`."""

    output_name = "fine"

    def __init__(self, model: Model, config: TerrainConfig) -> None:
        super().__init__()
        adapter = get_grid_adapter(config)
        self.twin = _load_twin(model, "model")
        self.centre = adapter.centre
        self.accepts_voids = adapter.accepts_raw_heights
        self.input_channels = {"heights": 1} | ({"guide": 3} if config.is_guided else {})
        vars(self.twin)["outputs"] = 1  # omits the standard deviation from the graph

    def _compute_base(self, heights: Tensor) -> Tensor:
        if self.centre == "none":
            return torch.zeros_like(heights)
        mean = heights.mean((2, 3), keepdim=True)
        if self.centre == "mean":
            return mean
        x = heights - mean
        size = 2 * LOCAL_MEAN_RADIUS + 1
        for padding, window in (
            ((0, 0, LOCAL_MEAN_RADIUS, LOCAL_MEAN_RADIUS), (size, 1)),
            ((LOCAL_MEAN_RADIUS, LOCAL_MEAN_RADIUS, 0, 0), (1, size)),
        ):
            x = F.avg_pool2d(2 * F.pad(x, padding, "replicate") - F.pad(x, padding, "reflect"), window, 1)
        return mean + x

    def forward(self, heights: Tensor, guide: Tensor | None = None) -> Tensor:
        guides = () if guide is None else (torch.where(guide.isnan(), GUIDE_FILL_VALUE, guide / 255),)
        if self.accepts_voids:
            return _get_last_step(self.twin(heights, *guides))
        filled = _fill_voids(heights)
        base = self._compute_base(filled)
        fine = _get_last_step(self.twin(filled - base, *guides)) + base
        return torch.where(heights.isnan(), heights, fine)


class _BuildingsGraph(nn.Module):
    """Maps colour from 0 to 255 to probabilities, with the scaling of `tasks/buildings/preprocessing.py`."""

    output_name = "chances"

    def __init__(self, model: Model, config: BuildingsConfig) -> None:
        super().__init__()
        self.twins = nn.ModuleDict({role: _load_twin(model, role) for role in config.get_channel_counts()})
        self.config = config
        band_count = 3 + len(config.data.extra_bands)
        mean, std = get_band_statistics(band_count)
        self.input_channels = {"colour": band_count} | ({"height": 1} if config.needs_heights else {})
        self.mean = nn.Buffer(255 * torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(255 * torch.tensor(std)[:, None, None])

    def forward(self, colour: Tensor, height: Tensor | None = None) -> Tensor:
        bands: dict[Band, Tensor] = {
            "colour": torch.where(colour.isnan(), 0, (colour - self.mean) / self.std),
            "height": torch.full_like(colour[:, :1], -1),
        }
        if height is not None:
            scaled_height = 3 * (height / self.config.data.height_range).clamp(0, 1).sqrt()
            bands["height"] = torch.where(height.isnan(), -1, scaled_height)

        def predict_probabilities(role: str) -> Tensor:
            inputs = torch.cat([bands[name] for name in self.config.get_input_bands(role)], 1)
            return _get_last_step(self.twins[role](inputs)).sigmoid()

        if not self.config.edge_model:
            return predict_probabilities("model")[:, : 1 + self.config.edge_output]
        edges = predict_probabilities("edge_model")[:, :1]
        bands["edges"] = 2 * edges
        return torch.cat([predict_probabilities("model")[:, :1], edges], 1)


def create_graph(model: Model) -> Any:
    """Return the module that is exported to ONNX. Its `input_channels` maps each input name to its channel count."""
    if isinstance(model.config, TerrainConfig):
        return _TerrainGraph(model, model.config).eval()
    assert isinstance(model.config, BuildingsConfig)
    return _BuildingsGraph(model, model.config).eval()


@contextlib.contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    """Hide the exporter's internal warnings, such as the torchvision operators that it could not register."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def export_onnx(model: Model, path: Path) -> None:
    """Write `model` with its preprocessing as an NCHW graph, whose batch size, height and width are dynamic."""
    graph = create_graph(model)
    example_inputs = tuple(torch.rand(2, channel_count, 200, 300) for channel_count in graph.input_channels.values())
    with _suppress_exporter_logs():
        program: Any = torch.onnx.export(
            graph,
            example_inputs,
            input_names=list(graph.input_channels),
            output_names=[graph.output_name],
            dynamic_shapes=[{0: "batch", 2: "rows", 3: "columns"}] * len(example_inputs),
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.model.metadata_props["dem_jax"] = model.config.model_dump_json()
    path.write_bytes(program.model_proto.SerializeToString())


def export_torch(model: Model, path: Path) -> None:
    """Write the networks of `model` as plain data, which `twins.load` reads."""
    config = json.loads(model.config.model_dump_json())
    networks = {
        role: {
            "name": config[role]["name"],
            "fields": config[role] | {"bands": bands},
            "state_dict": _load_twin(model, role).state_dict(),
        }
        for role, bands in model.config.get_channel_counts().items()
    }
    with path.open("wb") as file:
        torch.save(networks | {"config": config}, file)
