"""The footprint figures of the reports."""

from collections.abc import Mapping, Sequence

import numpy as np

from dem_jax.config.buildings import BuildingsConfig
from dem_jax.evaluation import plots
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.buildings.evaluation import ReportExample
from dem_jax.tasks.buildings.labels.edges import UNLABELLED, is_building
from dem_jax.tasks.buildings.metrics import find_boundary
from dem_jax.tasks.buildings.preprocessing import create_network_input


def draw_example(example: ReportExample, models: Mapping[str, Model]) -> plots.CaptionedFigures:
    """Yield the figures of one scored image."""
    target = is_building(example.label)
    valid = example.label != UNLABELLED
    outlines = {"the labels": find_boundary(target, valid)}
    edges = dict(outlines)
    masks = {}
    for name, prediction in example.predictions.items():
        if prediction.instances:
            predicted = prediction.instances["polygons"] > 0
            masks[name] = target & valid, predicted & valid
            outlines[name] = find_boundary(predicted, valid) if prediction.polygons is None else prediction.polygons
        if prediction.edge_probability is not None:
            edges[name] = prediction.edge_probability
    if masks:
        yield "Outlines over the image", plots.draw_overlays(example.colour, example.grid, outlines)
        yield "Orange was missed, blue was invented, and white is right", plots.draw_mask_errors(example.colour, masks)
    if len(edges) > 1:
        yield "Predicted edges", plots.draw_overlays(example.colour, example.grid, edges)


def render_samples(samples: Sequence[Mapping[str, np.ndarray]], config: BuildingsConfig) -> dict[str, list[np.ndarray]]:
    """Return images from 0 to 1 of the HWC training samples, under the title of each row of the sheet."""
    height_range = config.data.height_range
    # The network's input for the lowest and the highest value of each band, which undoes its normalization.
    extremes = np.reshape([0.0, 1.0], (2, 1, 1, 1))
    layers = {
        "colour": extremes.repeat(3 + len(config.data.extra_bands), 3),
        "height": extremes * height_range,
        "edges": extremes,
    }
    rows: dict[str, list[np.ndarray]] = {}
    first_channel = 0
    for band in config.get_input_bands(config.get_stages()[-1].trains):
        low, high = np.asarray(create_network_input([band], height_range, layers))
        channels = slice(first_channel, first_channel + low.shape[-1])
        images = [(sample["input"][..., channels] - low) / (high - low) for sample in samples]
        rows[band] = (
            [x[..., :3] for x in images]
            if band == "colour"
            else [np.where(x < -0.01, np.nan, x)[..., 0] for x in images]
        )
        first_channel = channels.stop
    rows["target"] = [np.where(sample["valid"][..., 0], sample["target"][..., 0], np.nan) for sample in samples]
    return rows
