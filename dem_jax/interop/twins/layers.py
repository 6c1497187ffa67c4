"""The twins of `models/layers.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def concatenate_channels(inputs: Sequence[Tensor]) -> Tensor:
    """Concatenate NCHW `inputs` along the channel axis. A single input is not copied."""
    return torch.cat(list(inputs), 1) if len(inputs) > 1 else inputs[0]


class ConvPReLU(nn.Module):
    """A convolution of the concatenated inputs, followed by a PReLU."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, padding=size // 2)
        self.prelu = nn.PReLU()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.prelu(self.conv(concatenate_channels(inputs)))


class ConvNorm(nn.Module):
    """A convolution of the concatenated inputs, followed by batch normalization."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.norm(self.conv(concatenate_channels(inputs)))


def depth_to_space(x: Tensor, scale: int) -> Tensor:
    """Rearrange [B, scale² * C, H, W] to [B, C, H * scale, W * scale]. Unlike in `pixel_shuffle`, C is minor."""
    return F.pixel_shuffle(x.unflatten(1, (scale**2, -1)).transpose(1, 2).flatten(1, 2), scale)


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Zero-pad the bottom and the right of `x` (NCHW), so that its height and width are multiples of `multiple`."""
    # In this form, the exporter's shape inference can prove that the sides are divisible.
    height, width = ((side + multiple - 1) // multiple * multiple for side in x.shape[2:])
    return F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))
