"""Prepares heights for a terrain network, which either refines the fine grid or upsamples the coarse grid."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import ndimage

from dem_jax.config.network import UNSET
from dem_jax.config.terrain import TerrainConfig
from dem_jax.errors import ModelError
from dem_jax.geo.resampling import kernels, nodata_fill

if TYPE_CHECKING:  # training from a cache needs no GDAL
    from dem_jax.geo.georeferencing.grid import Grid

LOCAL_MEAN_RADIUS = 12  # pixels
CUBIC_RADIUS = 2  # cells that the cubic kernel reads on each side
FILL_RING_COUNT = 8  # cells by which heights are extrapolated into a void before a network sees them


def _pad_odd_reflection(heights: np.ndarray, width: int, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    """Pad `axes` by odd reflection, which continues the slope."""
    return np.pad(heights, [(width * (axis in axes),) * 2 for axis in (0, 1)], "reflect", reflect_type="odd")


@functools.cache
def _get_cubic_weights(cell_count: int, scale: int) -> kernels.WeightMatrix:
    return kernels.build_cubic_matrix(
        (np.arange(cell_count * scale) + 0.5) / scale + CUBIC_RADIUS, cell_count + 2 * CUBIC_RADIUS
    )


def upsample_cubic(heights: np.ndarray, scale: int) -> np.ndarray:
    """Upsample finite `heights` [H, W] by `scale` with the cubic kernel, continuing their slope past the edges."""
    weights = (_get_cubic_weights(cell_count, scale) for cell_count in heights.shape)
    return kernels.resample_separable(_pad_odd_reflection(heights, CUBIC_RADIUS), *weights)


def create_upsampling_matrix(cell_count: int, scale: int) -> np.ndarray:
    """Return `upsample_cubic` along one axis, as a matrix [cell_count * scale, cell_count]."""
    return _get_cubic_weights(cell_count, scale) @ _pad_odd_reflection(np.eye(cell_count), CUBIC_RADIUS, (0,))


def _compute_local_mean(heights: np.ndarray, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    radius = LOCAL_MEAN_RADIUS
    means = ndimage.uniform_filter(_pad_odd_reflection(heights, radius, axes), 2 * radius + 1, axes=axes)
    return means[tuple(slice(radius, -radius) if axis in axes else slice(None) for axis in (0, 1))]


def create_local_mean_matrix(size: int) -> np.ndarray:
    """Return the moving mean of `centre: local` along one axis, as a matrix [size, size]."""
    return _compute_local_mean(np.eye(size), (0,))


def _compute_base(heights: np.ndarray, centre: str) -> np.ndarray:
    """Return the tile's mean, as in the paper, or a moving mean, which does not depend on the tiling."""
    if centre == "local":
        return _compute_local_mean(heights)
    return np.full_like(heights, heights.mean(dtype=float) if centre == "mean" else 0)


@dataclass(frozen=True)
class FineGridAdapter:
    """The adapter of a network whose input is already upsampled, such as DSRFB.

    Attributes:
        centre: The base level that is subtracted from the input: "mean", "local" or "none".
        scale: The ratio of the network's output size to its input size.
        has_upsampled_input: Whether the network's input is upsampled beforehand.
        accepts_raw_heights: Whether the network accepts heights in any unit and with NaN for nodata.
    """

    centre: str

    scale: ClassVar[int] = 1
    has_upsampled_input: ClassVar[bool] = True
    accepts_raw_heights: ClassVar[bool] = False

    @property
    def radius(self) -> int:
        """The number of cells that centring adds to the radius of the receptive field."""
        return LOCAL_MEAN_RADIUS if self.centre == "local" else 0

    def get_network_grid(self, coarse: "Grid", fine: "Grid") -> "Grid":
        """Return `fine`, or an upsampled `coarse` if `fine` is rotated relative to it or has another CRS."""
        return (
            fine if fine.is_parallel_to(coarse) else coarse.scale_by(math.ceil(1 / min(fine.get_cell_size_in(coarse))))
        )

    def get_pair_grids(self, coarse: "Grid", fine: "Grid") -> tuple["Grid", "Grid"]:
        """Return the grids of the network's input and target, for a pair of real DEMs."""
        return fine, fine

    def prepare_input(self, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Subtract the base level from finite `heights` [H, W] in metres.

        Returns:
            The network's input [H, W], and the base [H, W] to add to its output.
        """
        base = _compute_base(heights, self.centre)
        return heights - base, base


@dataclass(frozen=True)
class CoarseGridAdapter:
    """The adapter of a network that predicts `scale` × `scale` sub-pixels for each coarse cell."""

    centre: str
    scale: int

    has_upsampled_input: ClassVar[bool] = False

    @property
    def accepts_raw_heights(self) -> bool:
        """Whether the network accepts heights in any unit and with NaN for nodata."""
        return self.centre == "none"

    @property
    def radius(self) -> int:
        """The number of cells that centring adds to the radius of the receptive field."""
        return LOCAL_MEAN_RADIUS + CUBIC_RADIUS if self.centre == "local" else 0

    def get_network_grid(self, coarse: "Grid", fine: "Grid") -> "Grid":
        """Return the grid of the network's input, which is `coarse`."""
        return coarse

    def get_pair_grids(self, coarse: "Grid", fine: "Grid") -> tuple["Grid", "Grid"]:
        """Return the grids of the network's input and target, for a pair of real DEMs."""
        return coarse, coarse.scale_by(self.scale)

    def prepare_input(self, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Fill the nodata of `heights` [H, W] and subtract the base level, unless `centre` is "none".

        Returns:
            The network's input [H, W], and the base [H * scale, W * scale] to add to its output, or None.
        """
        if self.accepts_raw_heights:
            return heights, None
        heights = nodata_fill.fill_with_mean(nodata_fill.extrapolate_into_nodata(heights, FILL_RING_COUNT))
        base = _compute_base(heights, self.centre)
        return heights - base, upsample_cubic(base, self.scale)


GridAdapter = FineGridAdapter | CoarseGridAdapter


def get_grid_adapter(config: TerrainConfig) -> GridAdapter:
    """Return the adapter for the scale that a built-in network declares, or that another's output shape implies."""
    if config.model.name == UNSET:
        return FineGridAdapter(config.centre)
    network = config.get_network()
    if config.model.is_builtin:
        scale = network.module.scale
        centre = "none"  # A built-in upsampling network centres its own input.
    else:
        input_size = config.data.crop
        output_size = network.infer_shapes(input_size)[0].shape[-2]
        scale, remainder = divmod(output_size, input_size)
        centre = config.centre
        if remainder or not scale:
            raise ModelError(
                f"{network.name} turns {input_size} pixels into {output_size}, which is not an integer multiple; "
                "pad its convolutions"
            )
    return CoarseGridAdapter(centre, scale) if scale > 1 else FineGridAdapter(config.centre)
