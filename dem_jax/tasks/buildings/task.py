"""The samplers, losses and validation metrics that training uses for the footprint task."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from jax import Array

from dem_jax.config.buildings import BuildingsConfig, BuildingStage
from dem_jax.data.loader import Batch, Sampler
from dem_jax.data.scenes import Scenes
from dem_jax.models.adapter import Variables
from dem_jax.tasks.buildings import distillation
from dem_jax.tasks.buildings.dataset_spec import get_dataset_spec as get_dataset_spec
from dem_jax.tasks.buildings.encoder import load_encoder
from dem_jax.tasks.buildings.losses import LOSSES
from dem_jax.tasks.buildings.preprocessing import SegmentationModel, create_network_input
from dem_jax.tasks.buildings.transforms import BuildingSampler
from dem_jax.training.spec import TrainingSpec

_INPUT_LAYERS = {"colour", "height", "edges", "edges_kept"}


def _accumulate_statistics(logits: Array, batch: Batch) -> dict[str, Array]:
    predicted = (logits > 0) & batch["valid"]
    target = (batch["target"] > 0.5) & batch["valid"]
    return {"intersection": (predicted & target).sum(), "union": (predicted | target).sum()}


def _compute_metrics(statistics: Mapping[str, float], pixel_count: float) -> dict[str, float]:
    union = statistics["union"]
    return {"validation_iou": 100 * statistics["intersection"] / union if union else math.nan}


def _prepare_batch(
    config: BuildingsConfig,
    role: str,
    predicts_edges: bool,
    teacher: distillation.Teacher | None,
    constants: Mapping[str, Any],
    batch: Batch,
) -> Batch:
    """Add the teacher's predictions to the targets of `batch`, and replace its layers by the network's "input"."""
    if teacher:
        batch = teacher.label_batch(constants["teacher"], batch)
    # The channels after the student's own are extra bands that only the teacher reads.
    batch = batch | {"colour": batch["colour"][..., : 3 + len(config.data.extra_bands)]}
    if predicts_edges:
        edges = SegmentationModel.from_config(
            config, "edge_model", **config.train.dtype_override
        ).predict_probabilities(constants["edge_model"], batch)
        batch = batch | {"edges": edges * batch.get("edges_kept", 1)}
    others = {name: x for name, x in batch.items() if name not in _INPUT_LAYERS}
    return others | {"input": create_network_input(config.get_input_bands(role), config.data.height_range, batch)}


def resolve_config(config: BuildingsConfig) -> BuildingsConfig:
    """Check the teacher, and return `config` with its digest, which a resumed run must match."""
    config = config.model_copy(update={"teacher_sha256": None})
    if not config.teacher:
        return config
    digest = distillation.compute_teacher_digest(distillation.load_teacher(config))
    return config.model_copy(update={"teacher_sha256": digest})


def create_samplers(
    config: BuildingsConfig, stage: BuildingStage, scenes: Mapping[str, Scenes], variables: Mapping[str, Variables]
) -> dict[str, Sampler]:
    """Return the samplers of "train" and "val".

    `variables` holds the networks that are already trained. If it has no edge network, the labels supply the edges.
    """
    edge_variables = variables.get("edge_model") if stage.trains == "model" else None
    if config.edge_model and not edge_variables:
        config = config.model_copy(update={"train_edges": "labelled"})
    constants: dict[str, Any] = {"edge_model": edge_variables}
    sampler_config = config
    teacher = None
    if config.uses_teacher(stage):
        teacher_model = distillation.load_teacher(config)
        distillation.check_teacher_heights(teacher_model, stage, scenes)
        teacher = distillation.Teacher.from_model(teacher_model, config, stage)
        constants["teacher"] = {role: teacher_model.load_all_variables(role) for role in teacher_model.variables}
        sampler_config = distillation.add_teacher_bands(config, teacher_model)

    def create_sampler(split: str) -> Sampler:
        is_training = split == "train"
        split_teacher = teacher if is_training else None
        set_weights = stage.get_sets(split)
        sets = [(scenes[f"{name}/{split}"], weight) for name, weight in set_weights.items()]
        draw_sample = BuildingSampler(
            sampler_config, stage.trains, tuple(set_weights.values()), is_training, stage.paved, bool(split_teacher)
        )
        # Validation always uses predicted edges, as prediction does.
        predicts_edges = bool(edge_variables) and (split == "val" or config.train_edges == "predicted")
        prepare_batch = functools.partial(_prepare_batch, config, stage.trains, predicts_edges, split_teacher)
        return Sampler(sets, draw_sample, draw_sample.window_size, config.data.crop, 1, constants, prepare_batch)

    return {split: create_sampler(split) for split in ("train", "val")}


def get_training_spec(config: BuildingsConfig, stage: BuildingStage, scenes: Mapping[str, Scenes]) -> TrainingSpec:
    """Return the losses, the validation metrics and the encoder's initialization."""

    def load_pretrained_weights(variables: Variables) -> Variables:
        if stage.trains == "model" and config.encoder:
            return load_encoder(variables, config.encoder, config.data.extra_bands)
        return variables

    config_updates = {}
    if scenes and "height" in (*config.bands, *config.edge_bands):
        has_dsm = any(split.has_layer("height") for split in scenes.values())
        config_updates["saw_heights"] = has_dsm or config.data.simulate_heights > 0
    return TrainingSpec(
        LOSSES, _accumulate_statistics, _compute_metrics, {"validation_iou"}, load_pretrained_weights, config_updates
    )
