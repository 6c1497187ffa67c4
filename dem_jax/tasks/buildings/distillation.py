"""Distillation: a trained footprint model supplies soft targets for each augmented training batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from dem_jax.config.buildings import BuildingsConfig, BuildingStage
from dem_jax.data.loader import Batch
from dem_jax.data.scenes import Scenes
from dem_jax.errors import InputError, ModelError
from dem_jax.models.adapter import Variables
from dem_jax.serialization.model_file import Model, compute_checksum, load_model
from dem_jax.tasks.buildings.inference import predict_buildings_and_edges
from dem_jax.tasks.buildings.preprocessing import SegmentationModel


def _get_config(model: Model) -> BuildingsConfig:
    assert isinstance(model.config, BuildingsConfig)
    return model.config


def compute_teacher_digest(teacher: Model) -> str:
    """Return the SHA-256 of the weights and the config of `teacher`, without its card and its training settings."""
    header = teacher.config.model_dump(mode="json", exclude=BuildingsConfig.OWN_KEYS)
    header["saw_heights"] = _get_config(teacher).saw_heights
    return compute_checksum(traverse_util.flatten_dict(teacher.variables, sep="/"), header)


def load_teacher(config: BuildingsConfig) -> Model:
    """Load the model that `config.teacher` names. This imports no code, and ignores that model's own `teacher`.

    Raises:
        ModelError: The model cannot label the crops of `config`, or does not match `config.teacher_sha256`.
    """
    name = config.teacher
    assert name
    try:
        teacher = load_model(name, "buildings")
    except ModelError as error:
        raise ModelError(f"teacher: {error}") from error
    teacher_config = _get_config(teacher)
    if teacher_config.data.pixel_size != config.data.pixel_size:
        raise ModelError(
            f"teacher: {name} has data.pixel_size={teacher_config.data.pixel_size}, but this config has "
            f"data.pixel_size={config.data.pixel_size}; both networks see the same crops, so the two must be equal"
        )
    if teacher_config.finds == "edges":
        raise ModelError(f"teacher: {name} has finds='edges'; a teacher must predict buildings")
    if config.predicts_edges and not teacher_config.predicts_edges:
        raise ModelError(
            f"teacher: {name} predicts no edges, but this config trains them; use a teacher that has edge_output or "
            "an edge_model"
        )
    if config.teacher_sha256 and config.teacher_sha256 != compute_teacher_digest(teacher):
        raise ModelError(
            f"teacher: {name} has changed, and no longer matches teacher_sha256={config.teacher_sha256[:12]}; name the "
            "earlier model's file in the config key teacher"
        )
    return teacher


def add_teacher_bands(config: BuildingsConfig, teacher: Model) -> BuildingsConfig:
    """Return `config` with the extra bands that only `teacher` reads appended to its `data.extra_bands`."""
    extra_bands = tuple(dict.fromkeys(config.data.extra_bands + _get_config(teacher).data.extra_bands))
    return config.model_copy(update={"data": config.data.model_copy(update={"extra_bands": extra_bands})})


def check_teacher_heights(teacher: Model, stage: BuildingStage, scenes: Mapping[str, Scenes]) -> None:
    """Raise InputError if `teacher` requires heights, and an unlabelled image of `stage` has no DSM."""
    if not _get_config(teacher).needs_heights:
        return
    for set_name in stage.unlabelled_sets:
        for entry in scenes[f"{set_name}/train"].entries:
            if "height" not in entry["layers"]:
                raise InputError(
                    f"teacher was trained only with heights, but {entry['name']} in the set {set_name} has no DSM"
                )


@dataclass(frozen=True)
class Teacher:
    """The networks of a teacher, and how their predictions enter the batches of one stage.

    Attributes:
        config: The teacher's own config.
        colour_channels: The channels of a batch's "colour" that the teacher reads.
        weight: The teacher's fraction of the target at a labelled pixel.
        is_edge_target: Whether the student's "target" is the edges.
    """

    config: BuildingsConfig
    networks: Mapping[str, SegmentationModel]
    colour_channels: tuple[int, ...]
    weight: float
    is_edge_target: bool

    @classmethod
    def from_model(cls, model: Model, student_config: BuildingsConfig, stage: BuildingStage) -> Self:
        """Build the networks of `model` in the student's `train.dtype`."""
        config = _get_config(model)
        networks = {
            role: SegmentationModel.from_config(config, role, **student_config.train.dtype_override)
            for role in config.get_channel_counts()
        }
        sampled_bands = add_teacher_bands(student_config, model).data.extra_bands
        colour_channels = (0, 1, 2, *(3 + sampled_bands.index(band) for band in config.data.extra_bands))
        is_edge_target = stage.trains == "edge_model" or student_config.finds == "edges"
        return cls(config, networks, colour_channels, student_config.get_teacher_weight(stage), is_edge_target)

    def label_batch(self, variables: Mapping[str, Variables], batch: Batch) -> Batch:
        """Run the teacher in inference mode, and mix its probabilities into the targets.

        Cross-entropy is linear in its target, so the mixture weights the label's and the teacher's terms.

        Args:
            variables: Those of each of the teacher's networks.
            batch: Stacked samples of `BuildingSampler`, in which "valid" marks the labelled pixels.

        Returns:
            `batch` with "target" and any "outlines" as float32 probabilities [B, H, W, 1], and with "valid" extended
            to the pixels that only the teacher labels.
        """
        colour = batch["colour"][..., self.colour_channels]
        heights = batch["height"] if self.config.saw_heights else jnp.full_like(batch["height"], jnp.nan)
        probabilities = predict_buildings_and_edges(
            self.networks["model"], self.networks.get("edge_model"), variables, {"colour": colour, "height": heights}
        )
        buildings, edges = jnp.split(probabilities, 2, axis=-1)
        is_labelled = batch["valid"]
        has_inputs = ~jnp.isnan(colour[..., :1])
        if self.config.needs_heights:
            has_inputs &= ~jnp.isnan(heights)
        weight = has_inputs * jnp.where(is_labelled, self.weight, 1.0)

        def mix_targets(label: Array, probability: Array) -> Array:
            return (1 - weight) * label + weight * probability

        updates = {"valid": is_labelled | has_inputs}
        updates["target"] = mix_targets(batch["target"], edges if self.is_edge_target else buildings)
        if "outlines" in batch:
            updates["outlines"] = mix_targets(batch["outlines"], edges)
        if "edges" in batch:  # the input of stage 2 under `train_edges: labelled`
            updates["edges"] = jnp.where(is_labelled, batch["edges"], has_inputs & (edges > 0.5))
        return batch | updates
