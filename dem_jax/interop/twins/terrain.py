"""The twins of DSRFB, FCND and FCN."""

from typing import Any

import torch
from torch import Tensor, nn

from dem_jax.interop.twins.layers import ConvPReLU


class FeedbackBlock(nn.ModuleDict):
    """One time step of DSRFB's feedback block, with `m` channels and `units` 3×3 convolutions."""

    def __init__(self, m: int, units: int) -> None:
        super().__init__(
            {"compress_in": ConvPReLU(2 * m, m, 1), "compress_out": ConvPReLU(units // 2 * m, m, 1)}
            | {f"compress_{i}": ConvPReLU((i + 1) // 2 * m, m, 1) for i in range(3, units + 1)}
            | {f"unit_{i}": ConvPReLU(m, m, 3) for i in range(1, units + 1)}
        )
        self.units = units

    def forward(self, f_out: Tensor, f_in: Tensor) -> Tensor:
        levels = [self["compress_in"](f_in, f_out)]
        for i in range(1, self.units + 1):
            x = self[f"compress_{i}"](*levels[i - 1 :: -2]) if i > 2 else levels[-1]
            levels.append(self[f"unit_{i}"](x))
        return self["compress_out"](*levels[2::2])


class DSRFB(nn.Module):
    """Returns the output of every time step in training mode, and of only the last in evaluation mode."""

    def __init__(self, features: int = 64, units: int = 16, steps: int = 4, **_: Any) -> None:
        super().__init__()
        m = features
        self.steps = steps
        self.extract = ConvPReLU(1, 4 * m, 3)
        self.extract_compress = ConvPReLU(4 * m, m, 1)
        self.feedback = FeedbackBlock(m, units)
        self.reconstruct = ConvPReLU(m, m, 3)
        self.residual = nn.Conv2d(m, 1, 3, padding=1)

    def forward(self, heights: Tensor) -> Tensor:
        f_in = self.extract_compress(self.extract(heights))
        f_out = f_in
        outputs = []
        for step in range(self.steps):
            f_out = self.feedback(f_out, f_in)
            if self.training or step == self.steps - 1:
                outputs.append(heights + self.residual(self.reconstruct(f_out)).float())
        return torch.stack(outputs)


class FCN(nn.Module):
    """The twin of FCN, and with `guide_layers=0` of FCND."""

    def __init__(self, features: int, layers: int, guide_layers: int = 0, **_: Any) -> None:
        super().__init__()
        m = features
        self.layers = layers
        self.guide_layers = guide_layers
        self.extract = ConvPReLU(1, m, 3)
        self.residual = nn.Conv2d(m, 1, 3, padding=1)
        for i in range(guide_layers):
            self.add_module(f"guide_{i}", ConvPReLU(m if i else 3, m, 3))
        for i in range(layers):
            self.add_module(f"layer_{i}", ConvPReLU(2 * m if guide_layers and not i else m, m, 3))

    def forward(self, heights: Tensor, guide: Tensor | None = None) -> Tensor:
        inputs = [self.extract(heights)] + ([] if guide is None else [4 * (guide - 0.5)])
        for i in range(self.guide_layers):
            inputs[1] = getattr(self, f"guide_{i}")(inputs[1])
        for i in range(self.layers):
            inputs = [getattr(self, f"layer_{i}")(*inputs)]
        return heights + self.residual(inputs[0]).float()
