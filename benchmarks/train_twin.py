"""Runs a footprint config through its PyTorch twin in bfloat16: the same batches, start, loss and optimiser.

It trained the shipped footprint models. On a CPU with AVX-512 BF16 it is about 1.3 times as fast as `dem-jax
train`, whose convolutions stay in float32 there. It suits one network and Adam. Run it again to resume.

Of a `dinounet` it trains only the head, on a fixed pool of crops, so that DINOv2 sees each of them once.

Usage: python benchmarks/train_twin.py CONFIG DATA WORKDIR [--pool CROPS]
"""

import copy
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import typer
from flax import traverse_util

import dem_jax
from dem_jax._internal.allocator import keep_freed_memory
from dem_jax.config import TrainingConfig
from dem_jax.data import cache
from dem_jax.data.loader import PoolLoader
from dem_jax.interop import twins
from dem_jax.interop.twins.losses import compute_entropy_dice_loss
from dem_jax.tasks.buildings import task as task
from dem_jax.tasks.buildings.dataset_spec import get_dataset_spec
from dem_jax.training.optimizers import create_schedule

Batch = dict[str, torch.Tensor]


def extract_variables(twin: torch.nn.Module, like: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights of `twin` in the names and layouts of the Flax variables `like`."""

    def extract_leaf(path: Any, leaf: Any) -> np.ndarray:
        flax_indices = np.arange(leaf.size).reshape(leaf.shape)
        [(name, torch_indices)] = twins.convert_to_state_dict(
            twin, traverse_util.unflatten_dict({path: flax_indices})
        ).items()
        return twin.state_dict()[name].flatten()[torch_indices.flatten().argsort()].reshape(leaf.shape).numpy()

    return dict(traverse_util.path_aware_map(extract_leaf, like))


def iterate_batches(loader: PoolLoader, steps: range) -> Iterator[Batch]:
    for step in steps:
        yield convert_batch({name: x[0] for name, x in loader.load_batches(step + 1).items()})


def convert_batch(batch: Mapping[str, Any]) -> Batch:
    return {name: torch.from_numpy(np.array(x)).permute(0, 3, 1, 2) for name, x in batch.items() if x.ndim == 4}


def iterate_pooled_batches(
    twin: Any, loader: PoolLoader, settings: TrainingConfig, steps: range, crops: int
) -> Iterator[Batch]:
    """Yield batches sampled from the loader's first `crops` crops, with their precomputed DINOv2 features."""
    pool = []
    backbone = copy.deepcopy(twin.backbone).bfloat16()
    for batch in iterate_batches(loader, range(crops // settings.batch)):
        with torch.no_grad():
            batch["features"] = backbone(batch["input"][:, :3].bfloat16())
        pool += [{key: batch[key][i].movedim(0, -1) for key in batch} for i in range(settings.batch)]
    for step in steps:
        indices = np.random.default_rng([settings.seed, step]).integers(len(pool), size=settings.batch)
        yield {key: torch.stack([pool[i][key] for i in indices]).movedim(-1, 1) for key in pool[0]}


def predict_logits(twin: Any, batch: Batch) -> torch.Tensor:
    with torch.autocast("cpu"):
        logits = twin.dino(batch["input"], batch["features"]) if "features" in batch else twin(batch["input"])
    return logits[-1] if logits.ndim == 5 else logits


@torch.no_grad()
def compute_validation_iou(twin: torch.nn.Module, loader: PoolLoader) -> float:
    twin.eval()
    intersection = 0
    union = 0
    for batch in map(convert_batch, loader.load_validation_batches()):
        predicted = (predict_logits(twin, batch)[:, :1] > 0) & batch["valid"]
        target = batch["target"] & batch["valid"]
        intersection += int((predicted & target).sum())
        union += int((predicted | target).sum())
    twin.train()
    return 100 * intersection / union


def train_stage(
    twin: torch.nn.Module, loader: PoolLoader, settings: TrainingConfig, checkpoint: Path, pool: int
) -> None:
    groups = [
        {"params": [p for p in twin.parameters() if (p.ndim > 1) == kernels], "weight_decay": decay}
        for kernels, decay in [(True, settings.weight_decay), (False, 0)]
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    completed_steps = 0
    learning_rates = np.broadcast_to(create_schedule(settings)(np.arange(settings.steps)), settings.steps)
    if checkpoint.exists():
        weights, optimizer_state, completed_steps = torch.load(checkpoint)
        twin.load_state_dict(weights)
        optimizer.load_state_dict(optimizer_state)
    losses = []
    start_time = time.monotonic()
    steps = range(completed_steps, settings.steps)
    if hasattr(twin, "dino") and steps:
        batch_iterator = iterate_pooled_batches(twin, loader, settings, steps, pool)
    else:
        batch_iterator = iterate_batches(loader, steps)
    for step, batch in enumerate(batch_iterator, completed_steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = float(learning_rates[step - 1])
        optimizer.zero_grad()
        loss = compute_entropy_dice_loss(predict_logits(twin, batch), batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), settings.clip or np.inf, foreach=True)
        optimizer.step()
        losses.append(loss.item())
        if step % settings.log_every == 0:
            print(f"step {step}, loss {np.mean(losses):.4f}, {time.monotonic() - start_time:.0f} s", flush=True)
            losses = []
        if step % settings.validate_every == 0:
            print(f"step {step}, validation_iou {compute_validation_iou(twin, loader):.1f}", flush=True)
        if step % settings.checkpoint_every == 0 or step == settings.steps:
            temporary_path = checkpoint.with_suffix(".part")
            torch.save((twin.state_dict(), optimizer.state_dict(), step), temporary_path)
            temporary_path.replace(checkpoint)


def main(config: str, data: Path, workdir: Path, pool: int = 10_000) -> None:
    keep_freed_memory()
    run_config: Any = dem_jax.load_config(config)
    dataset_spec = get_dataset_spec(run_config)
    cache_directory = workdir / "cache"
    if not cache_directory.exists():
        workdir.mkdir(parents=True, exist_ok=True)
        cache.CacheBuilder(data, dataset_spec).write(cache_directory)
    scenes = cache.open_cache(cache_directory, dataset_spec.cache_parameters)
    spec = task.get_training_spec(run_config, run_config.get_stages()[0], scenes)
    initial_variables = run_config.get_network("model").init(run_config.train.seed, run_config.data.crop)
    initial_variables = spec.load_pretrained_weights(initial_variables)
    variables = dem_jax.Model(run_config, {"model": initial_variables}).load_all_variables()
    twin: Any = twins.create_twin(
        run_config.model.name, run_config.model.settings, run_config.get_channel_counts()["model"], variables
    )
    twin.to(memory_format=torch.channels_last)
    for stage in run_config.get_stages():
        samplers = task.create_samplers(run_config, stage, scenes, {})
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
        loader = PoolLoader(samplers, run_config.get_stage_settings(stage), run_config.data.pool_size_bytes, mesh)
        train_stage(twin, loader, run_config.get_stage_settings(stage), workdir / f"{stage.name}.pt", pool)
    model = dem_jax.Model(run_config, {"model": extract_variables(twin, initial_variables)})
    dem_jax.save_model(model, workdir / "model.safetensors")


if __name__ == "__main__":
    typer.run(main)
