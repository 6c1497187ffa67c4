"""Figures of terrain, footprints and training runs."""

import math
from collections.abc import Iterator, Mapping, Sequence

import matplotlib
import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LightSource
from matplotlib.figure import Figure

from dem_jax._internal.text import escape_unprintable
from dem_jax.geo.georeferencing.grid import Grid

_MAX_COLUMN_COUNT = 5
_CONFUSION_COLOURS = np.array([(0, 0, 0), (0.95, 0.5, 0), (0.1, 0.45, 1), (1, 1, 1)])  # by 2 * predicted + target
_SPLIT_STYLES = {"train": ("C0", "o"), "val": ("C1", "^"), "test": ("C3", "x")}

type CaptionedFigures = Iterator[tuple[str, Figure]]


def _create_panels(titles: Sequence[str], shape: tuple[int, ...]) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(len(titles) / _MAX_COLUMN_COUNT)
    column_count = math.ceil(len(titles) / row_count)
    width = min(4.2, 13 / column_count)
    height = width * float(np.clip(shape[0] / shape[1], 0.4, 1.6)) + 0.35
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(escape_unprintable(title)[-40:], fontsize=10, parse_math=False)
        axes.set_axis_off()
    return figure, panels


def compute_hillshade(heights: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    """Return the illumination from the north-west, [H, W], for cells of `size` (y, x) in the unit of `heights`.

    Unlike matplotlib's hillshade, it is not contrast-stretched, so that images are comparable.
    """
    if min(heights.shape) < 2:
        return np.full(heights.shape, np.nan)
    south, east = np.gradient(heights, *size)
    light = LightSource(315, 45).direction
    return (light[2] - east * light[0] + south * light[1]) / np.sqrt(1 + east**2 + south**2)


def draw_hillshades(shades: Mapping[str, np.ndarray]) -> Figure:
    """Draw hillshades of the same ground side by side, on the last one's grey scale."""
    last = list(shades.values())[-1]
    low, high = np.nanpercentile(last, [0.5, 99.5]) if np.isfinite(last).any() else (0, 1)
    figure, panels = _create_panels(list(shades), last.shape)
    for axes, shade in zip(panels, shades.values(), strict=True):
        axes.imshow(shade, cmap="gray", vmin=low, vmax=high, extent=(0, last.shape[1], last.shape[0], 0))
    return figure


def draw_error_maps(errors: Mapping[str, np.ndarray]) -> Figure:
    """Draw signed errors in metres on one scale. As in the DSRFB paper, red is below the ground and blue above."""
    first = next(iter(errors.values()))
    limit = max(float(np.percentile(np.nan_to_num(np.abs(first)), 99)), 1e-3)
    figure, panels = _create_panels(list(errors), first.shape)
    for axes, error in zip(panels, errors.values(), strict=True):
        image = axes.imshow(error, cmap="RdBu", vmin=-limit, vmax=limit)
    figure.colorbar(image, ax=panels, label="error, m", shrink=0.8)
    return figure


def draw_profiles(lines: Mapping[str, np.ndarray], spacing: float) -> Figure:
    """Draw heights along one row, and their differences from the last line, which is the truth."""
    figure = Figure((12, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    truth = list(lines.values())[-1]
    for line, colour in zip(lines.values(), [*(f"C{i}" for i in range(len(lines) - 1)), "black"], strict=True):
        above.plot(np.arange(len(line)) * spacing, line, colour, linewidth=1)
        below.plot(np.arange(len(line)) * spacing, line - truth, colour, linewidth=1)
    for text in above.legend(above.lines, map(escape_unprintable, lines)).get_texts():
        text.set_parse_math(False)
    above.set(ylabel="height, m")
    below.set(xlabel="distance along the middle row, m", ylabel="error, m")
    return figure


def draw_overlays(colour: np.ndarray, grid: Grid, layers: Mapping[str, np.ndarray | None]) -> Figure:
    """Draw the image under each layer, which is an array of polygons, an image of probabilities, or None."""
    figure, panels = _create_panels(list(layers), grid.shape)
    extent = (0, grid.shape[1], grid.shape[0], 0)
    for axes, layer in zip(panels, layers.values(), strict=True):
        axes.imshow(np.nan_to_num(colour, nan=1), extent=extent)
        if layer is not None and layer.dtype == object:
            rings = [grid.to_cells(*shapely.get_coordinates(ring).T)[::-1].T for ring in shapely.get_rings(layer)]
            axes.add_collection(LineCollection(rings, colors="yellow", linewidths=1), autolim=False)
        elif layer is not None:
            alpha = np.nan_to_num(layer.astype(float)).clip(0, 1)
            axes.imshow(np.dstack([np.broadcast_to((1, 1, 0), (*grid.shape, 3)), alpha]), extent=extent)
    return figure


def draw_mask_errors(colour: np.ndarray, masks: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Draw each pair of a target mask and a predicted one over the dimmed image."""
    figure, panels = _create_panels(list(masks), colour.shape)
    dimmed = 0.55 * np.nan_to_num(colour.mean(2, keepdims=True), nan=1)
    for axes, (target, predicted) in zip(panels, masks.values(), strict=True):
        axes.imshow(np.where((target | predicted)[..., None], _CONFUSION_COLOURS[2 * predicted + target], dimmed))
    return figure


def draw_loss_curves(runs: Mapping[str, list[dict[str, float]]]) -> Figure:
    """Draw the training and validation loss of each stage."""
    figure = Figure((min(12, 6 * len(runs)), 3.2), layout="constrained")
    for axes, (name, records) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True):
        for key, label, style in [("loss", "training", "-"), ("validation_loss", "validation", "o-")]:
            points = [(record["step"], record[key]) for record in records if key in record]
            axes.plot(*np.reshape(points, (-1, 2)).T, style, label=label, linewidth=1, markersize=3)
        axes.set(title=name, xlabel="step", ylabel="loss")
        axes.legend()
    return figure


def draw_sample_sheet(rows: Mapping[str, Sequence[np.ndarray]]) -> Figure:
    """Draw rows of grey or RGB images from 0 to 1, with a column for each sample. NaN is drawn in magenta."""
    column_count = len(next(iter(rows.values())))
    figure = Figure((1.6 * column_count + 0.3, 1.6 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), column_count, squeeze=False)
    colormap = matplotlib.colormaps["gray"].with_extremes(bad="magenta")
    for row_panels, (title, images) in zip(panels, rows.items(), strict=True):
        for axes, image in zip(row_panels, images, strict=True):
            axes.imshow(image.clip(0, 1), cmap=colormap, vmin=0, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        row_panels[0].set_ylabel(title)
    return figure


def draw_split_map(outlines: Mapping[str, Sequence[shapely.Polygon]], is_geographic: bool) -> Figure:
    """Draw the outlines of each split's rasters, with a marker on each for those that are too small to see."""
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots()
    for split, polygons in outlines.items():
        colour, marker = _SPLIT_STYLES[split]
        rings = [shapely.get_coordinates(polygon) for polygon in polygons]
        axes.add_collection(PolyCollection(rings, facecolors=colour, edgecolors=colour, alpha=0.4))
        centers = shapely.get_coordinates(shapely.centroid(list(polygons)))
        axes.scatter(
            centers[:, 0], centers[:, 1], s=22, color=colour, marker=marker, label=f"{split} ({len(polygons)})"
        )
    axes.autoscale_view()
    latitude = np.mean(axes.get_ylim()) if is_geographic else 0
    axes.set_aspect(1 / max(math.cos(math.radians(latitude)), 0.1), "datalim")
    axes.set(xlabel="longitude" if is_geographic else "x", ylabel="latitude" if is_geographic else "y")
    axes.ticklabel_format(useOffset=False, style="plain")
    figure.legend(loc="outside upper center", ncols=len(outlines))
    return figure
