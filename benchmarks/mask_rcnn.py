"""Trains torchvision's Mask R-CNN on a set's colour, and writes its masks of the test split for `eval --predictions`.

It draws the crops that the config `ma_fcn` would. Each connected region of a label is one building. The backbone is a
ResNet-50 from ImageNet, or if that cannot be downloaded, it starts from scratch, and name.json says so.
It needs torchvision, which no extra installs.

Usage: python benchmarks/mask_rcnn.py SET WORKDIR [--steps N] [--batch N] [--crop N] [--seed N]
"""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
import torchvision
import typer
from scipy import ndimage
from torchvision.models import detection

import dem_jax
from dem_jax.config.buildings import BuildingData
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.writers.geotiff import save_array
from dem_jax.inference.tiler import Tiler
from dem_jax.tasks.buildings.layout import find_examples
from dem_jax.tasks.buildings.preprocessing import create_network_input
from dem_jax.windows import Window, get_full_window

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
USE_MIXED_PRECISION = DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
BACKBONE = "timm/resnet50.a1_in1k"


def build_network(crop: int) -> tuple[Any, str]:
    """Return the network, with anchors for buildings and proposals in proportion to the crop, and its row's name."""
    anchors = detection.anchor_utils.AnchorGenerator(tuple((8 * 2**i,) for i in range(5)), ((0.5, 1, 2),) * 5)
    regions = int(np.clip(crop**2 // 200, 32, 512))
    network = detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=2, min_size=crop, max_size=crop, image_mean=[0] * 3, image_std=[1] * 3,
        rpn_anchor_generator=anchors, box_batch_size_per_image=regions, rpn_post_nms_top_n_train=4 * regions,
        rpn_post_nms_top_n_test=2 * regions, box_score_thresh=0.5,
    )  # fmt: skip
    try:
        weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download(BACKBONE, "model.safetensors"))
    except OSError as error:
        print(f"cannot download {BACKBONE}: {error}")
        return network.to(DEVICE), "Mask R-CNN, RGB, from scratch"
    network.backbone.body.load_state_dict({key: x for key, x in weights.items() if not key.startswith("fc.")})
    return network.to(DEVICE), "Mask R-CNN, RGB"


def extract_instances(mask: np.ndarray) -> dict[str, torch.Tensor]:
    regions, count = ndimage.label(mask)
    masks = torch.from_numpy(regions == np.arange(1, count + 1)[:, None, None]).to(DEVICE, torch.uint8)
    boxes = torchvision.ops.masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1], device=DEVICE)
    return {"masks": masks, "boxes": boxes, "labels": torch.ones(count, dtype=torch.int64, device=DEVICE)}


def convert_images(batch: Any) -> list[torch.Tensor]:
    return list(torch.tensor(np.asarray(batch), device=DEVICE).movedim(-1, 1))


def train_network(network: Any, data: Path, steps: int, settings: list[str]) -> None:
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
    for step, batch in enumerate(dem_jax.dataset("ma_fcn", data, settings=settings), 1):
        images = convert_images(batch["input"])
        targets = [extract_instances(target[..., 0]) for target in batch["target"]]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=USE_MIXED_PRECISION):
            loss: Any = sum(network(images, targets).values())

        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            print(f"step {step}/{steps}, loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def predict_probabilities(network: Any, image: Imagery, crop: int) -> np.ndarray:
    """Return the probability of a building, blended from overlapping tiles of the size that it was trained on."""

    def predict_tile(window: Window) -> np.ndarray:
        (prediction,) = network(
            convert_images(create_network_input(["colour"], 1, {"colour": image.read(window)[None]}))
        )
        return prediction["masks"][:, 0].cpu().numpy().max(0, initial=0)

    return (
        Tiler(image.grid.shape, (crop, crop), "blend")
        .predict_window(predict_tile, get_full_window(image.grid.shape))
        .clip(0, 1)
    )


def main(data: Path, workdir: Path, steps: int = 2000, batch: int = 6, crop: int = 128, seed: int = 0) -> None:
    torch.manual_seed(seed)
    network, name = build_network(crop)
    train_network(
        network, data, steps, [f"train={{steps: {steps}, batch: {batch}, seed: {seed}}}", f"data.crop={crop}"]
    )
    for example in find_examples(data / "test", BuildingData()):
        path = workdir / "predictions" / f"{example.name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = example.open_rasters()[0]
        save_array(path, predict_probabilities(network.eval(), image, crop), image.grid)
    (workdir / "name.json").write_text(json.dumps(name))


if __name__ == "__main__":
    typer.run(main)
