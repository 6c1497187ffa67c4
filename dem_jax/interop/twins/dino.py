"""The twins of `models/encoders/dinov2.py` and `models/segmentation/dinounet.py`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dem_jax.interop.twins.buildings import ResUNet
from dem_jax.interop.twins.layers import ConvNorm, depth_to_space, pad_to_multiple

_WIDTH = 384
_PATCH_SIZE = 14
_CELL_SIZE = 8  # pixels, which are enlarged to one patch
_VIEW_SIZE = 128  # pixels along each side of the squares that DINOv2 encodes separately
_LAYERS = (5, 9, 12)
_CELLS_PER_VIEW = _VIEW_SIZE // _CELL_SIZE


def _group_layers(**layers: nn.Module) -> nn.Module:
    return nn.ModuleDict(layers)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(_WIDTH, 1e-6)
        self.norm2 = nn.LayerNorm(_WIDTH, 1e-6)
        inputs = {name: nn.Linear(_WIDTH, _WIDTH) for name in ("query", "key", "value")}
        self.attention: Any = _group_layers(
            attention=_group_layers(**inputs), output=_group_layers(dense=nn.Linear(_WIDTH, _WIDTH))
        )
        self.mlp: Any = _group_layers(fc1=nn.Linear(_WIDTH, 4 * _WIDTH), fc2=nn.Linear(4 * _WIDTH, _WIDTH))
        self.layer_scale1 = nn.Parameter(torch.ones(_WIDTH))
        self.layer_scale2 = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        q, k, v = (layer(y).unflatten(2, (6, -1)).transpose(1, 2) for layer in self.attention.attention.values())
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.layer_scale1 * self.attention.output.dense(y)
        return x + self.layer_scale2 * self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(x))))


class DINOv2(nn.Module):
    """Maps squares of 128 pixels to the features of their 16×16 cells."""

    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, _WIDTH, _PATCH_SIZE, _PATCH_SIZE)
        self.layernorm = nn.LayerNorm(_WIDTH, 1e-6)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + 37**2, _WIDTH))
        self.encoder: Any = _group_layers(layer=nn.ModuleList(_Block() for _ in range(max(_LAYERS))))
        # With `antialias`, PyTorch's bicubic kernel equals that of `jax.image.resize`.
        weights = F.interpolate(
            torch.eye(_VIEW_SIZE)[None, None],
            (_CELLS_PER_VIEW * _PATCH_SIZE, _VIEW_SIZE),
            mode="bicubic",
            antialias=True,
        )
        self.resize_matrix = nn.Buffer(weights[0, 0], persistent=False)

    def forward(self, views: Tensor) -> Tensor:
        grid = self.position_embeddings[:, 1:].mT.unflatten(2, (37, 37))
        x = self.projection(self.resize_matrix @ views @ self.resize_matrix.T) + F.interpolate(
            grid, _CELLS_PER_VIEW, mode="bicubic"
        )
        token = (self.cls_token + self.position_embeddings[:, :1]).expand(x.shape[0], -1, -1)
        x = torch.cat([token, x.flatten(2).mT], 1)
        features = []
        for number, block in enumerate(self.encoder.layer, 1):
            x = block(x)
            if number in _LAYERS:
                features.append(self.layernorm(x[:, 1:]))
        return torch.cat(features, 2).mT.unflatten(2, (_CELLS_PER_VIEW, _CELLS_PER_VIEW))


class _Head(nn.Module):
    def __init__(self, bands: int, outputs: int) -> None:
        super().__init__()
        self.stem_1 = ConvNorm(bands, 24, 3, 2)
        self.stem_2 = ConvNorm(24, 48)
        self.project = ConvNorm(len(_LAYERS) * _WIDTH, 128, 1)
        self.merge_3 = ConvNorm(48 + 128, 128)
        self.up_2 = nn.ConvTranspose2d(128, 64, 2, 2)
        self.merge_2 = ConvNorm(48 + 64, 64)
        self.up_1 = nn.ConvTranspose2d(64, 24, 2, 2)
        self.merge_1 = ConvNorm(24 + 24, 24)
        self.head = nn.Conv2d(24, 4 * outputs, 1)

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        half = self.stem_1(image).relu_()
        quarter = self.stem_2(F.max_pool2d(half, 2)).relu_()
        x = self.project(F.dropout2d(features, 0.15, self.training)).relu_()
        x = self.merge_3(F.max_pool2d(quarter, 2), x).relu_()
        x = self.merge_1(half, self.up_1(self.merge_2(quarter, self.up_2(x)).relu_())).relu_()
        return depth_to_space(self.head(x).float(), 2)


def _pad_by_reflection(x: Tensor, axis: int) -> Tensor:
    """Pad `axis` by reflection to a multiple of the view size. Unlike `F.pad`, this can reflect more than once."""
    last_index = x.shape[axis] - 1
    period = 2 * last_index
    indices = torch.arange((x.shape[axis] + _VIEW_SIZE - 1) // _VIEW_SIZE * _VIEW_SIZE, device=x.device)
    return x.index_select(axis, last_index - (indices - indices // period * period - last_index).abs())


class DinoUNet(ResUNet):
    """Maps an image [B,bands,H,W] to logits [3,B,outputs,H,W]: of the DINOv2 head, of the `ResUNet`, and their mean."""

    def __init__(self, bands: int, outputs: int, **fields: Any) -> None:
        super().__init__(bands, outputs=outputs, **fields)
        self.backbone = DINOv2().requires_grad_(False)
        self.dino = _Head(bands, outputs)

    def forward(self, image: Tensor) -> Tensor:
        padded = pad_to_multiple(image, _CELL_SIZE)
        rgb = _pad_by_reflection(_pad_by_reflection(padded[:, :3], 2), 3)
        batch_size = rgb.shape[0]
        row_count = rgb.shape[2] // _VIEW_SIZE
        column_count = rgb.shape[3] // _VIEW_SIZE
        views = (
            rgb.reshape(batch_size, 3, row_count, _VIEW_SIZE, column_count, _VIEW_SIZE)
            .permute(0, 2, 4, 1, 3, 5)
            .flatten(0, 2)
        )
        features = self.backbone(views).unflatten(0, (batch_size, row_count, column_count)).permute(0, 3, 1, 4, 2, 5)
        features = features.flatten(4).flatten(2, 3)[
            ..., : padded.shape[2] // _CELL_SIZE, : padded.shape[3] // _CELL_SIZE
        ]
        branch_logits = torch.stack(
            [self.dino(padded, features)[..., : image.shape[2], : image.shape[3]], super().forward(image)]
        )
        return torch.cat([branch_logits, branch_logits.mean(0, keepdim=True)])
