"""A pair as a researcher would write it, with stock layers on both sides. The fast path was not tuned on it.

Usage, in this directory: dem-jax bench --flax stock_pair:Residual --torch stock_pair:Twin --channels 3
"""

import flax.linen as nn
import jax
import torch

WIDTH = 96
BLOCK_COUNT = 5


class Residual(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(WIDTH, (3, 3))(image)
        for _ in range(BLOCK_COUNT):
            y = nn.leaky_relu(nn.BatchNorm(not train)(nn.Conv(WIDTH, (3, 3), use_bias=False)(x)))
            x += nn.Conv(WIDTH, (3, 3))(y)
        return nn.Conv(3, (3, 3))(x)


class Twin(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = torch.nn.Conv2d(3, WIDTH, 3, padding=1)
        self.head = torch.nn.Conv2d(WIDTH, 3, 3, padding=1)
        self.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False),
                torch.nn.BatchNorm2d(WIDTH),
                torch.nn.LeakyReLU(inplace=True),
                torch.nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
            )
            for _ in range(BLOCK_COUNT)
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)
