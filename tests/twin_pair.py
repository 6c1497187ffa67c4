"""A stock Flax network and its PyTorch twin, whose layers have different names and a different creation order."""

import flax.linen as nn
import jax.numpy as jnp
import torch


class Net(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        y = nn.PReLU()(nn.Conv(8, (3, 3), name="middle")(nn.max_pool(x, (2, 2), (2, 2))))
        y = nn.ConvTranspose(8, (2, 2), (2, 2))(nn.Conv(8, (3, 3))(y))
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(jnp.concatenate([x, y], -1)))


class Twin(torch.nn.Module):
    def __init__(self, rate=0.0, pool=torch.nn.MaxPool2d, padding="zeros", bias=False):
        super().__init__()
        self.head = torch.nn.Conv2d(16, 2, 1)
        self.up = torch.nn.ConvTranspose2d(8, 8, 2, 2)
        self.after, self.middle = (torch.nn.Conv2d(8, 8, 3, padding=1, padding_mode=padding) for _ in range(2))
        self.stem = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3, padding=1, bias=bias), torch.nn.BatchNorm2d(8), torch.nn.ReLU(True)
        )
        self.pool = pool(2)
        self.bend = torch.nn.PReLU()
        self.drop = torch.nn.Dropout(rate)

    def forward(self, x):
        x = self.stem(x)
        y = self.up(self.after(self.bend(self.middle(self.pool(x)))))
        return self.head(self.drop(torch.cat([x, y], 1)))
