"""The twins of the U-Nets, HED and MA-FCN."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dem_jax.interop.twins.layers import ConvNorm, concatenate_channels, depth_to_space, pad_to_multiple


class UNet(nn.Module):
    """Maps an image [B,bands,H,W] to logits [B,outputs,H,W]."""

    def __init__(self, bands: int, widths: Sequence[int], outputs: int = 1, **_: Any) -> None:
        super().__init__()
        self.level_count = len(widths)
        self.head = nn.Conv2d(widths[0], outputs, 1)
        for level, (input_width, width) in enumerate(zip([bands, *widths], widths, strict=False)):
            self.add_module(f"down_{level}_a", ConvNorm(input_width, width))
            self.add_module(f"down_{level}_b", ConvNorm(width, width))
            if level:
                self.add_module(f"up_{level - 1}", nn.ConvTranspose2d(width, input_width, 2, 2))
                self.add_module(f"up_{level - 1}_a", ConvNorm(2 * input_width, input_width))
                self.add_module(f"up_{level - 1}_b", ConvNorm(input_width, input_width))

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        x = pad_to_multiple(image, 2 ** (self.level_count - 1))
        skips = []
        for level in range(self.level_count):
            x = getattr(self, f"down_{level}_a")(F.max_pool2d(x, 2) if level else x).relu_()
            x = getattr(self, f"down_{level}_b")(x).relu_()
            skips.append(x)
        for level in reversed(range(self.level_count - 1)):
            x = getattr(self, f"up_{level}_a")(skips[level], getattr(self, f"up_{level}")(x)).relu_()
            x = getattr(self, f"up_{level}_b")(x).relu_()
        return self.head(x)[..., :height, :width].float()


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = 1 if inputs == width else 2
        self.conv1 = ConvNorm(inputs, width, 3, stride)
        self.conv2 = ConvNorm(width, width)
        self.downsample = nn.Sequential(ConvNorm(inputs, width, 1, 2)) if stride == 2 else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu_()) + self.downsample(x)).relu_()


class ResUNet(nn.Module):
    """Maps an image [B,bands,H,W] to logits [B,outputs,H,W], with ResNet-18's first three stages as the encoder."""

    def __init__(self, bands: int, widths: Sequence[int], outputs: int = 1, **_: Any) -> None:
        super().__init__()
        self.finest_level = 4 - len(widths)
        self.conv1 = ConvNorm(bands, 64, 7, 2)
        for stage, (input_width, width) in enumerate([(64, 64), (64, 128), (128, 256)], 1):
            self.add_module(
                f"layer{stage}", nn.Sequential(_ResidualBlock(input_width, width), _ResidualBlock(width, width))
            )
        for level, (width, coarser_width) in enumerate(zip(widths, [*widths[1:], 256], strict=True), self.finest_level):
            self.add_module(f"up_{level}", nn.ConvTranspose2d(coarser_width, width, 2, 2))
            self.add_module(f"merge_{level}", ConvNorm((bands, 64, 64, 128)[level] + width, width))
        self.head = nn.Conv2d(widths[0], outputs * 4**self.finest_level, 1)

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        skips = [pad_to_multiple(image, 16)]
        skips.append(self.conv1(skips[0]).relu_())
        x = F.max_pool2d(skips[1], 3, 2, 1)
        for stage in (1, 2, 3):
            x = getattr(self, f"layer{stage}")(x)
            skips.append(x)
        for level in reversed(range(self.finest_level, 4)):
            x = getattr(self, f"merge_{level}")(skips[level], getattr(self, f"up_{level}")(x)).relu_()
        return depth_to_space(self.head(x).float(), 2**self.finest_level)[..., :height, :width]


class VGG(nn.Module):
    """The twin of HED, and with `decoder=True` of MA-FCN."""

    def __init__(self, bands: int, width: int, decoder: bool, **_: Any) -> None:
        super().__init__()
        self.decoder = decoder
        widths = [width * multiplier for multiplier in (1, 2, 4, 8, 8)]
        layers: list[nn.Module] = []
        for (input_width, output_width), depth in zip(
            itertools.pairwise([bands, *widths]), (2, 2, 3, 3, 3), strict=True
        ):
            for i in range(depth):
                layers += [
                    nn.Conv2d(output_width if i else input_width, output_width, 3, padding=1),
                    nn.ReLU(inplace=True),
                ]
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[:-1])
        side_widths = [max(n // 2, 1) for n in widths[:4]] if decoder else widths
        self.fuse = nn.Conv2d(len(side_widths), 1, 1)
        for level, side in enumerate(side_widths):
            self.add_module(f"side_{level}", nn.Conv2d(side, 1, 1))
            if decoder:
                self.add_module(f"up_{level}", nn.ConvTranspose2d([*side_widths, widths[4]][level + 1], side, 2, 2))
                self.add_module(f"merge_{level}", ConvNorm(widths[level] + side, side))

    def forward(self, image: Tensor) -> Tensor:
        x = pad_to_multiple(image, 16)
        scales = []
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                scales.append(x)
            x = layer(x)
        if self.decoder:
            for level in reversed(range(4)):
                x = getattr(self, f"merge_{level}")(scales[level], getattr(self, f"up_{level}")(x)).relu_()
                scales[level] = x
        else:
            scales.append(x)
        side_logits = [
            F.interpolate(getattr(self, f"side_{level}")(y).float(), scale_factor=2**level, mode="bilinear")
            for level, y in enumerate(scales)
        ]
        fused = self.fuse(concatenate_channels(side_logits)).float()
        return torch.stack([*side_logits, fused])[..., : image.shape[2], : image.shape[3]]
