"""The sections that every config has."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat

from dem_jax.config.network import UNSET, NetworkConfig
from dem_jax.config.values import (
    MAX_VALIDATION_PIXELS,
    Count,
    Crop,
    Probability,
    Section,
    Seed,
    Steps,
    create_name_validator,
    create_optional_field,
)
from dem_jax.models.adapter import NetworkAdapter

Schedule = Literal["linear", "cosine", "halve", "constant"]
# The name of a stage's subdirectory in the run directory.
StageName = Annotated[str, Field(pattern=re.compile(r"^(?!cache$)[\w-]+$"), max_length=100)]


class TrainingConfig(Section, frozen=True):
    steps: Steps = 1000
    """The number of optimiser steps."""
    batch: Count = 4
    """The number of crops in a step, over all devices and processes. Training uses the largest number of devices that
    divides it, and logs a notice if some stay idle."""
    microbatches: Count | None = None
    """The number of parts of each device's batch over which the gradient is accumulated. BatchNorm sees one part at a
    time. `null` means 1, except on a CPU for a network with no batch statistics and no dropout, which runs faster in
    small parts."""
    steps_per_call: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The maximum number of steps in one call to the device. `null` means 1 on a CPU, and 10 elsewhere. A call stops at
    a validation or a checkpoint, but not at a log record."""
    optimizer: Annotated[str, create_name_validator("adam", "muon")] = "adam"
    """`adam`, `muon` or `module:name`."""
    learning_rate: PositiveFloat = 1e-3
    """The peak of the schedule."""
    schedule: Schedule = "linear"
    """`linear` or `cosine`, which fall to zero, or `constant` or `halve`."""
    halve_at: tuple[Probability, ...] = (0.7,)
    """The fractions of the run at which `halve` halves the rate."""
    warmup: Annotated[int, Field(ge=0, le=10**9)] = 0
    """The number of steps over which the rate rises."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled decay, of kernels only."""
    clip: PositiveFloat | None = None
    """The norm to which the gradient is clipped."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The compute type: `float32` or `bfloat16`. The weights, heights and losses stay float32. Prefer `centre: local`
    with `bfloat16`, since under `mean` the features are as large as a crop's relief."""
    parallel: Literal["jit", "pmap"] = "jit"
    """`jit`, or `pmap` for the same step function in one process only."""
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """The number of threads that read the data from the cache."""
    seed: Seed = 0
    """The seed of the initial weights, the crops and the dropout."""
    init: str | None = None
    """The model that training starts from. Without a `model` key, it also supplies the layers."""
    log_every: Steps = 20
    """The steps between log records."""
    checkpoint_every: Steps = 200
    """The steps between checkpoints."""
    validate_every: Steps = 200
    """The steps between validations."""
    validation_batches: Count = 8
    """The number of batches in a validation, which has the same crops each time."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = create_optional_field(None)
    """The decay per step, between 0 and 1, of an exponential moving average of the weights. The averaged weights are
    validated and saved."""
    monitor: str = create_optional_field("validation_loss")
    """The validation key that chooses the saved weights, or `last` for the final ones. `validation_iou` is maximized,
    and every other key is minimized."""

    @property
    def dtype_override(self) -> dict[str, str]:
        """The override for a network's field `dtype`. At float32, a network keeps its own."""
        return {} if self.dtype == "float32" else {"dtype": self.dtype}


class Card(Section, frozen=True):
    description: str = ""
    """The purpose of the model."""
    data: str = ""
    """The training data and its credits."""
    licence: str = ""
    """The terms of the weights."""
    scores: str = ""
    """Measured results."""
    limits: str = ""
    """Known weaknesses."""


class DataConfig(Section, frozen=True):
    crop: Crop
    """The side of a training crop, with a default for each task."""
    pool_size_bytes: Annotated[int, Field(gt=0)] = create_optional_field(2**31)
    """The maximum size of the data in device memory, from which crops are drawn. A larger split is streamed through it.
    The size changes the samples, so it cannot change when a run resumes."""


class Stage(Section, frozen=True):
    """One stage of training, of one network. Its checkpoints and metrics go in a subdirectory of its name."""

    name: str = ""
    """The subdirectory of the stage's checkpoints and metrics."""
    trains: str = "model"
    """The network that the stage trains."""
    steps: Steps | None = None
    """A replacement for `train.steps`."""
    learning_rate: PositiveFloat | None = None
    """A replacement for `train.learning_rate`."""
    schedule: Schedule | None = None
    """A replacement for `train.schedule`."""
    seed: Seed | None = None
    """A replacement for `train.seed`."""


class Config(Section, frozen=True):
    """A checked config. Each task adds keys of its own."""

    task: str
    """`terrain` or `buildings`."""
    model: NetworkConfig = NetworkConfig(name=UNSET)
    """The network's `name` and fields. It is required, unless `train.init` or Python supplies the network."""
    loss: str
    """The loss, with a default for each task."""
    data: DataConfig
    """The data and its augmentation."""
    train: TrainingConfig = TrainingConfig()
    """The optimiser and the training loop."""
    card: Card = Card()
    """The model card, which is saved in the model file."""

    # The keys that belong to one run or one data set, which `train.init` does not pass on.
    OWN_KEYS: ClassVar[dict[str, Any]] = {"train": True, "card": True}

    @pydantic.model_validator(mode="after")
    def _check_validation_size(self) -> Self:
        if self.train.batch * self.train.validation_batches * self.data.crop**2 > MAX_VALIDATION_PIXELS:
            raise ValueError(
                f"train.batch × train.validation_batches × data.crop² may be at most {MAX_VALIDATION_PIXELS:,}"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_stage_names(self) -> Self:
        names = [stage.name for stage in self.get_stages()]
        if len(set(names)) < len(names):
            raise ValueError(f"two stages have the same name; got {names}")
        return self

    def get_channel_counts(self) -> dict[str, int]:
        """Return the number of input channels of each network, under its role, in the order in which they run."""
        return {"model": 1}

    def get_stage_settings(self, stage: Stage) -> TrainingConfig:
        """Return `train` with the keys that `stage` overrides."""
        overrides = stage.model_dump(include={"steps", "learning_rate", "schedule", "seed"}, exclude_none=True)
        return self.train.model_copy(update=overrides)

    def get_stages(self) -> tuple[Stage, ...]:
        """Return the stages of training, in order."""
        return (Stage(),)

    def get_network(self, role: str = "model", **overrides: Any) -> NetworkAdapter:
        """Return the adapter of the network `role`, with those of `overrides` for which it has a field."""
        return NetworkAdapter(getattr(self, role).build_module(**overrides), self.get_channel_counts()[role])
