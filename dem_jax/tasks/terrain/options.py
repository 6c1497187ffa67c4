"""The options of a terrain prediction, and the check that a model supports them."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from dem_jax.config.terrain import KnownSampling, TerrainConfig
from dem_jax.errors import InputError
from dem_jax.inference.tiler import Stitch
from dem_jax.serialization.model_file import Model

Ensemble = Literal["steps", "flips"]


@dataclass(frozen=True)
class UpscaleOptions:
    """How a terrain model is run. A mosaic's `job.json` stores these fields by name.

    Attributes:
        tile: The tile size in cells of the network's grid, or None to choose it.
        stitch: How tiles are joined.
        ensemble: Whether to average over the feedback steps or over the eight flips.
        sampling: How the cells of the source were sampled, if that is known.
        step: The index of the feedback step whose output is used.
        deviation: Whether to predict the standard deviation of the error as well as the heights.
        fill_voids: Whether the holes of the source are filled before the network reads it.
    """

    tile: int | None = None
    stitch: Stitch = "halo"
    ensemble: Ensemble | None = None
    sampling: KnownSampling | None = None
    step: int = -1
    deviation: bool = False
    fill_voids: bool = False

    def __post_init__(self) -> None:
        if self.tile is not None and not 8 <= self.tile <= 2048:
            raise InputError(f"the tile size must be from 8 to 2048, not {self.tile}")
        for name, literal_type in ("stitch", Stitch), ("ensemble", Ensemble), ("sampling", KnownSampling):
            value = getattr(self, name)
            choices = get_args(literal_type)
            if value not in (getattr(UpscaleOptions, name), *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

    def list_layer_options(self) -> list["UpscaleOptions"]:
        """Return the options that describe each output: the heights, and with `deviation` the uncertainty."""
        return [replace(self, deviation=False), self] if self.deviation else [self]

    def check_model(self, model: Model, has_guide: bool) -> None:
        """Raise InputError if `model` does not support these options, or `has_guide` does not match its inputs."""
        config = model.config
        assert isinstance(config, TerrainConfig)
        if self.sampling and not config.accepts_sampling:
            raise InputError(
                f"this model has not learnt to use sampling={self.sampling!r}, which requires data.told > 0 and a "
                f"network that accepts `sampling` (it has data.told={config.data.told:g}); omit that option"
            )
        if self.deviation and not config.predicts_uncertainty:
            raise InputError("this model has not learnt to predict `uncertainty=`; omit that option")
        if has_guide and not config.is_guided:
            raise InputError("this model takes no `guide=`")
        if config.is_guided and not has_guide:
            raise InputError("this model needs an orthophoto; give `guide=`")
