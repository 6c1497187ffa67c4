"""The config keys of a footprint model."""

import itertools
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from dem_jax.config.dataset_options import DATASET_KEYS, DatasetOptions
from dem_jax.config.network import NetworkConfig
from dem_jax.config.schema import Config, Stage, StageName
from dem_jax.config.values import Crop, Factor, Probability, create_name_validator, create_optional_field
from dem_jax.geo.detection.options import SourceOptions

Band = Literal["colour", "height", "edges"]
Zoom = Annotated[float, Field(ge=0.05, le=20)]

DEFAULT_UNLABELLED_CODES = (255,)


class BuildingData(DatasetOptions, frozen=True):
    """The keys under `data`."""

    crop: Crop = 128
    """A crop's side, in pixels."""
    pixel_size: Factor | None = None
    """The size in metres to which imagery is resampled, in training and in use."""
    building_codes: tuple[int, ...] | None = None
    """The mask values that are buildings. `null` means `[1]`, or `[255]` if no mask holds a 1."""
    other_codes: tuple[int, ...] | None = None
    """The mask values that are background. `null` means `[0]`, unless `building_codes` is set. If any are given, a
    value in none of the three lists is an error."""
    unlabelled_codes: tuple[int, ...] = DEFAULT_UNLABELLED_CODES
    """The mask values that are left out of the loss. The default also covers 65535 and negative values."""
    ground: Literal["estimate", "zero"] = "estimate"
    """`estimate`, or `zero` for heights that are known to be above the ground. An absolute DSM still has its ground
    estimated."""
    height_range: PositiveFloat = 30
    """The height in metres to which heights above the ground are clipped."""
    aim: Probability = 0
    """The fraction of crops that is drawn from built-up ground. Raise it where most of the ground has no buildings."""
    warp: Probability = 0.5
    """The fraction of crops that is freely rotated and zoomed."""
    zoom: tuple[Zoom, Zoom] = (0.8, 1.25)
    """The range of their zoom."""
    jitter: Probability = 0.2
    """The amount by which colour and height vary."""
    hue: Probability = 0
    """The fraction of crops that is shifted in hue."""
    grey: Probability = 0
    """The fraction of crops that is made grey."""
    blur: Probability = 0
    """The fraction of crops that is blurred or sharpened."""
    simulate_heights: Probability = 0
    """Of the crops that have no DSM, the fraction that gets a simulated one."""
    drop_heights: Probability = 0
    """The fraction that loses all or part of its DSM. At 0, the model needs `--dsm`."""
    drop_edges: Probability = 0
    """The fraction in which stage 2 loses patches of its predicted edges."""
    dsm_nodata: float | Literal["none"] | None = create_optional_field()
    """The untagged nodata value of the DSMs, in place of `data.src_nodata`."""
    label_filter: str | None = create_optional_field()
    """`FIELD=VALUE` of the polygons that are buildings, or `none` for all."""
    extra_bands: tuple[PositiveInt, ...] = create_optional_field(())
    """The numbers of further image bands, such as `[4]` for infrared."""

    @property
    def extra_layer_names(self) -> list[str]:
        """The name in the cache of each of `extra_bands`."""
        return [f"band_{band_number}" for band_number in self.extra_bands]

    @pydantic.field_validator("extra_bands")
    @classmethod
    def _check_extra_bands(cls, band_numbers: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(band_numbers)) < len(band_numbers):
            raise ValueError(f"must not repeat a band; got {list(band_numbers)}")
        return band_numbers

    @pydantic.field_validator("dsm_nodata", mode="before")
    @classmethod
    def _parse_dsm_nodata(cls, value: Any) -> Any:
        return SourceOptions(src_nodata=value).src_nodata

    @pydantic.field_validator("label_filter")
    @classmethod
    def _check_label_filter(cls, text: str | None) -> str | None:
        if text is None:
            return None
        if text.lower() == "none":
            return "none"
        field_name, _, values = text.partition("=")
        if not (field_name.strip() and values.strip()):
            raise ValueError(f"must be FIELD=VALUE, such as class=building, or none; got {text!r}")
        return text


class BuildingStage(Stage, frozen=True):
    """One item of `stages`."""

    name: StageName
    trains: Literal["edge_model", "model"]
    """`edge_model` or `model`."""
    sets: dict[str, PositiveFloat] = {".": 1}
    """The labelled subdirectories of the data, with their weights."""
    paved: Probability = 0
    """The fraction of crops that is drawn from grey ground with no building on it."""
    unlabelled_sets: dict[str, PositiveFloat] = create_optional_field({})
    """The subdirectories that `teacher` labels, with weights on the same scale."""
    validation_sets: dict[str, PositiveFloat] = create_optional_field({})
    """The labelled sets whose `val` splits, or held-out parts, are validated on, with their weights. The default is
    `sets`."""
    teacher_weight: Probability | None = create_optional_field()
    """A replacement for the config's `teacher_weight`."""

    @pydantic.model_validator(mode="after")
    def _check_sets(self) -> Self:
        if not (self.sets or self.unlabelled_sets):
            raise ValueError("sets must name at least one set, unless unlabelled_sets does; got {}")
        if not (self.sets or self.validation_sets):
            raise ValueError("validation requires labels, so with `sets: {}`, validation_sets must name a labelled set")
        return self

    def get_sets(self, split: str) -> dict[str, float]:
        """Return the weight of each set from which `split`, which is "train" or "val", is drawn."""
        return self.sets | self.unlabelled_sets if split == "train" else self.validation_sets or self.sets


def _create_default_stages(keys: dict[str, Any]) -> tuple[BuildingStage, ...]:
    footprint_stage = BuildingStage(name="footprints", trains="model")
    if keys["edge_model"]:
        return BuildingStage(name="edges", trains="edge_model"), footprint_stage
    return (footprint_stage,)


class BuildingsConfig(Config, frozen=True):
    """A validated config with `task: buildings`."""

    task: Literal["buildings"]
    loss: Annotated[str, create_name_validator("entropy_dice", "balanced")] = "entropy_dice"
    """`entropy_dice`, cross-entropy plus Dice; `balanced`, HED's class-balanced cross-entropy; or `module:name`."""
    data: BuildingData = BuildingData()
    finds: Literal["buildings", "edges"] = "buildings"
    """The target: `buildings`, or `edges` for a model that only `eval` can use."""
    edge_model: NetworkConfig | None = None
    """The first network of a two-stage model, which predicts edges."""
    bands: tuple[Band, ...] = Field(
        default_factory=lambda keys: ("colour", "height", "edges") if keys["edge_model"] else ("colour",), min_length=1
    )
    """The inputs of `model`, among `colour`, `height` and `edges`. The default is all three with an `edge_model`, which
    `edges` needs, and else `[colour]`."""
    edge_bands: tuple[Literal["colour", "height"], ...] = Field(("colour",), min_length=1)
    """The inputs of `edge_model`."""
    train_edges: Literal["predicted", "labelled"] = "predicted"
    """The edges that stage 2 trains on: `predicted` by stage 1, or `labelled`, as in the paper."""
    edge_output: bool = False
    """Edges from channel 1 of `model`, in place of an `edge_model`. A built-in network then needs `outputs: 2`."""
    split_at: Probability = 0.5
    """The edge probability above which touching buildings are separated."""
    looks: Literal[1, 2] = 2
    """The number of orientations in which each tile is predicted. 2 adds a 180° rotation, which stabilizes the outlines
    and doubles the time."""
    saw_heights: bool = True
    """Whether the training data had heights, set by training in the saved model. If false, the model needs no
    `--dsm`."""
    encoder: str | None = None
    """A pretrained ResNet-18 for `resunet`, or a VGG-16 for `ma_fcn` and `hed`, as a safetensors file or a Hugging Face
    `repository` or `repository@revision`; or a footprint model, whose matching layers are copied."""
    teacher: str | None = create_optional_field()
    """The model to distil: a shipped name, a model file or a run directory. `train.init` does not pass it on."""
    teacher_weight: Probability = create_optional_field(0.5)
    """The teacher's fraction of the target at a labelled pixel, from 0 to 1."""
    teacher_sha256: str | None = create_optional_field()
    """The digest of the teacher, set by training in the saved model."""
    stages: tuple[BuildingStage, ...] = Field(default_factory=_create_default_stages, min_length=1)
    """The stages of training, in order. The default is one for each network."""

    OWN_KEYS: ClassVar[dict[str, Any]] = Config.OWN_KEYS | {
        "stages": True,
        "encoder": True,
        "teacher": True,
        "teacher_weight": True,
        "teacher_sha256": True,
        "saw_heights": True,
        "data": {*DATASET_KEYS, "building_codes", "other_codes", "unlabelled_codes", "dsm_nodata", "label_filter"},
    }

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for network in filter(None, [self.model, self.edge_model]):
            if network.is_builtin and "stride" not in dir(network.build_module()):
                raise ValueError(f"{network.name} is not a segmentation network")
        if ("edges" in self.bands) != (self.edge_model is not None):
            raise ValueError("the band 'edges' and edge_model go together")
        if sum([self.edge_output, self.edge_model is not None, self.finds == "edges"]) > 1:
            raise ValueError("edges come from edge_model or from edge_output or from `finds: edges`, not from two")
        if self.edge_output and self.model.is_builtin and self.model.settings.get("outputs", 1) < 2:
            raise ValueError("edge_output needs a network with `outputs: 2`")
        input_bands = {band for role in self.get_channel_counts() for band in self.get_input_bands(role)}
        if self.data.extra_bands and "colour" not in input_bands:
            raise ValueError(f"data.extra_bands requires a network with the band 'colour'; got {sorted(input_bands)}")
        if self.encoder and self.bands[:1] != ("colour",):
            raise ValueError("an encoder needs 'colour' as the first band")
        if ("model", "edge_model") in itertools.pairwise(stage.trains for stage in self.stages):
            raise ValueError("the stages that train edge_model must come first")
        trained_roles = {stage.trains for stage in self.stages}
        required_roles = {"model", "edge_model"} if self.edge_model else {"model"}
        if trained_roles - required_roles:
            raise ValueError("a stage trains edge_model, but there is no such network; remove that stage")
        if required_roles - trained_roles and not self.train.init:
            raise ValueError(f"the stages must train {' and '.join(sorted(required_roles))}")
        return self

    @pydantic.model_validator(mode="after")
    def _check_distillation(self) -> Self:
        unlabelled_names = self.unlabelled_set_names
        if unlabelled_names and not self.teacher:
            raise ValueError(f"unlabelled_sets requires a teacher to label them; got {unlabelled_names} and no teacher")
        shared_names = sorted({*unlabelled_names} & {*self.labelled_set_names})
        if shared_names:
            raise ValueError(f"a set in unlabelled_sets must not be in sets or validation_sets; got {shared_names}")
        return self

    @property
    def labelled_set_names(self) -> list[str]:
        """The sorted names of the labelled sets of all stages."""
        return sorted({name for stage in self.stages for name in stage.sets | stage.validation_sets})

    @property
    def unlabelled_set_names(self) -> list[str]:
        """The sorted names of the unlabelled sets of all stages."""
        return sorted({name for stage in self.stages for name in stage.unlabelled_sets})

    def get_teacher_weight(self, stage: BuildingStage) -> float:
        """Return the teacher's fraction of the target at a labelled pixel in `stage`."""
        return self.teacher_weight if stage.teacher_weight is None else stage.teacher_weight

    def uses_teacher(self, stage: BuildingStage) -> bool:
        """Return whether the teacher runs in `stage`."""
        return bool(self.teacher and (stage.unlabelled_sets or self.get_teacher_weight(stage)))

    @property
    def predicts_edges(self) -> bool:
        """Whether any network predicts edges."""
        return self.edge_output or self.edge_model is not None or self.finds == "edges"

    @property
    def needs_heights(self) -> bool:
        """Whether prediction requires a DSM, because training never withheld the heights."""
        return "height" in (*self.bands, *self.edge_bands) and self.saw_heights and not self.data.drop_heights

    def get_input_bands(self, role: str) -> tuple[Band, ...]:
        """Return the inputs of the network `role`, in channel order. "colour" includes `data.extra_bands`."""
        return self.bands if role == "model" else self.edge_bands

    def get_channel_counts(self) -> dict[str, int]:
        """Return the input channel count of each network, by role, in the order in which the networks run."""
        roles = ("edge_model", "model") if self.edge_model else ("model",)
        colour_count = 3 + len(self.data.extra_bands)
        return {
            role: sum(colour_count if band == "colour" else 1 for band in self.get_input_bands(role)) for role in roles
        }

    def get_stages(self) -> tuple[Stage, ...]:
        """Return the training stages in order."""
        return self.stages
