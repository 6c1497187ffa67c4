"""The config keys of a terrain model."""

from typing import Annotated, Any, ClassVar, Literal, get_args

import pydantic
from pydantic import Field, PositiveFloat

from dem_jax.config.dataset_options import DATASET_KEYS, DatasetOptions
from dem_jax.config.network import UNSET, NetworkConfig
from dem_jax.config.schema import Config, Stage, StageName
from dem_jax.config.values import Crop, Probability, Range, create_name_validator, create_optional_field

Sampling = Literal["area", "tent", "point", "blur"]
KnownSampling = Literal["area", "tent", "point"]  # the samplings that a user can name
GUIDE_FILL_VALUE = 0.5  # the value of a guide where there is no image


def get_sampling_code(name: str | None) -> int:
    """Return the value of a network's `sampling` argument: 1 for area, 2 for tent, 3 for point, 0 for unknown."""
    return get_args(KnownSampling).index(name) + 1 if name in get_args(KnownSampling) else 0


class TerrainData(DatasetOptions, frozen=True):
    """The keys under `data`."""

    crop: Crop = 200
    """A crop's side, in pixels of the network's input."""
    ratio: Range = (8, 8)
    """The range of a coarse cell's width, in fine pixels."""
    sampling: Annotated[dict[Sampling, PositiveFloat], Field(min_length=1)] = {"area": 1}
    """The weights of the samplings `area`, `tent`, `point` and `blur` (Gaussian)."""
    relief: Range = (1, 1)
    """The range of the factor on the heights."""
    noisy: Probability = 0
    """The fraction of crops with white or correlated noise."""
    noise: Range = (0.3, 10)
    """The range of that noise's size, in metres."""
    rounded: Probability = 0
    """The fraction that is rounded to whole metres, doubled among noisy crops."""
    oblong: Probability = 0
    """The fraction with cells that are not square."""
    voids: Probability = 0
    """The fraction with holes."""
    coasts: Probability = 0
    """The fraction with a flat sea."""
    synthetic: Probability = 0
    """The fraction of generated, eroded hills."""
    smooth: Probability = 0
    """The fraction of generated undulations and planes."""
    softened: Probability = 0
    """The fraction that is blurred first, as an interpolated survey is, and coarsened 2 to 4.5 times."""
    works: Probability = 0
    """The fraction with generated walls, blocks, pits and peaks."""
    told: Probability = 0
    """The fraction in which the network is given the sampling. At 0, the model refuses `--sampling`."""
    pairs: str | None = None
    """A directory of real coarse DEMs beside `train/`. A fine DEM with a partner of its name there also serves as a
    real pair. Differences broader than about three coarse cells, such as forests, are first taken out of the truth."""
    src_resolution: float | Literal["native"] | None = create_optional_field()
    """The cell size in metres from which real coarse DEMs were upsampled, or `native`."""
    allow_height_mismatch: bool = create_optional_field(False)
    """Whether to accept real pairs that differ by a datum or a unit."""


# The keys under `data` that only the sampler reads. The others determine the cache, or the shapes of the network.
_DEGRADATION_KEYS = TerrainData.model_fields.keys() - DatasetOptions.model_fields.keys()
_DEGRADATION_KEYS -= {"pairs", "src_resolution", "allow_height_mismatch"}


class TerrainStage(Stage, frozen=True):
    """One item of `stages`. Its `data` holds the keys that replace those of the config's `data`."""

    name: StageName
    trains: Literal["model"] = "model"
    data: dict[str, Any] = {}
    """Replacements for the keys from `data.ratio` to `data.told`. The defaults of `eval` follow the config's own
    `data`."""

    @pydantic.field_validator("data")
    @classmethod
    def _check_data(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        for key in overrides:
            if key not in _DEGRADATION_KEYS:
                raise ValueError(f"a stage may set only {', '.join(sorted(_DEGRADATION_KEYS))}; got {key!r}")
        return TerrainData.model_validate(overrides).model_dump(include=set(overrides))


class TerrainConfig(Config, frozen=True):
    """A validated config with `task: terrain`."""

    task: Literal["terrain"]
    centre: Literal["mean", "local", "none"] = Field(
        default_factory=lambda keys: "mean" if keys["model"].is_builtin else "local"
    )
    """The level subtracted from the input: the tile's `mean`, a `local` mean of 25² pixels, or `none`. The default is
    `mean` for a built-in network, and `local` for your own. With `mean`, the result depends on the tiling. `compact`
    ignores this key."""
    loss: Annotated[str, create_name_validator("l1", "relative")] = "l1"
    """`l1`, the sum of the mean errors of the time steps; `relative`, each crop's RMSE over cubic's; or `module:name`.
    `relative` adds terms for slope, for an error above cubic's and for overshoot beside generated walls, and trains a
    second channel as the uncertainty."""
    data: TerrainData = TerrainData()
    stages: tuple[TerrainStage, ...] = create_optional_field(())
    """The stages of training, in order. Without any, there is one, whose files are in the run directory itself."""

    OWN_KEYS: ClassVar[dict[str, Any]] = Config.OWN_KEYS | {
        "stages": True,
        "data": {*DATASET_KEYS, "src_resolution", "allow_height_mismatch"},
    }

    @pydantic.field_validator("model")
    @classmethod
    def _check_network(cls, network: NetworkConfig) -> NetworkConfig:
        if network.is_builtin and "scale" not in dir(network.build_module()):
            raise ValueError(f"{network.name} is not a terrain network")
        return network

    def get_stages(self) -> tuple[Stage, ...]:
        """Return `stages`, or else one unnamed stage, whose files are in the run directory itself."""
        return self.stages or super().get_stages()

    def get_stage_data(self, stage: Stage) -> TerrainData:
        """Return `data` with the keys that `stage` overrides."""
        return self.data.model_copy(update=stage.data) if isinstance(stage, TerrainStage) else self.data

    @property
    def is_guided(self) -> bool:
        """Whether the network takes an orthophoto."""
        return self.model.name != UNSET and self.get_network().accepts_keyword("guide")

    @property
    def accepts_sampling(self) -> bool:
        """Whether the network accepts a `sampling` argument and any stage trained it with that."""
        network = self.get_network()
        was_trained = any(self.get_stage_data(stage).told for stage in self.get_stages())
        return bool(was_trained and network.accepts_keyword("sampling") and getattr(network.module, "told", True))

    @property
    def predicts_uncertainty(self) -> bool:
        """Whether output channel 1 is a standard deviation. Of the built-in losses, only `relative` trains it."""
        if self.model.is_builtin:
            return self.loss == "relative" and self.model.settings.get("outputs", 1) > 1
        return self.loss != "l1" and bool(self.get_network().infer_shapes(self.data.crop)[0].shape[-1] > 1)
