"""A small U-Net of the kind that diffusion models use. Its skips leave no narrow cut."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

_GROUPS = 8


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.GroupNorm(_GROUPS, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)),
            *(nn.GroupNorm(_GROUPS, after), nn.SiLU(), nn.Conv2d(after, after, 3, padding=1)),
        )
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.skip(x), self.body(x))


class UNet(nn.Module):
    """Returns the loss of predicting the noise in a batch of four-channel images."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, 4, 3, padding=1)
        self.down = nn.ModuleList([Residual(width, width), Residual(width, 2 * width)])
        self.middle = Residual(2 * width, 2 * width)
        self.up = nn.ModuleList([Residual(4 * width, 2 * width), Residual(3 * width, width)])

    def forward(self, noisy: Tensor, noise: Tensor) -> Tensor:
        x, skips = self.first(noisy), []
        for block in self.down:
            skips.append(block(x))
            x = functional.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return functional.mse_loss(self.last(x).float(), noise.float())
