"""The teacher's encoder: the first stages of ConvNeXt-T (Liu et al. 2022), with timm's weight names."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

DROP_PATH_RATE = 0.15
"""The fraction of training images that bypass each block (stochastic depth)."""


class LayerNorm2d(nn.LayerNorm):
    """Layer normalisation over the channels of a (batch, channels, rows, columns) tensor."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(channels, 4 * channels), act=nn.GELU(), fc2=nn.Linear(4 * channels, channels))
        )
        self.gamma = nn.Parameter(torch.full((channels,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gamma * functional.dropout(x.new_ones(len(x), 1, 1, 1), DROP_PATH_RATE, self.training)
        residual = self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))
        return x.permute(0, 2, 3, 1).addcmul(residual, gain).permute(0, 3, 1, 2)


def _create_stage(in_channels: int, channels: int, depth: int) -> nn.Sequential:
    """Create a stage of `depth` blocks. The first stage has `in_channels` 0, and does not downsample."""
    downsample = (
        nn.Sequential(LayerNorm2d(in_channels), nn.Conv2d(in_channels, channels, 2, 2))
        if in_channels
        else nn.Identity()
    )
    blocks = nn.Sequential(*(ConvNeXtBlock(channels) for _ in range(depth)))
    return nn.Sequential(OrderedDict(downsample=downsample, blocks=blocks))


class ConvNeXtEncoder(nn.Module):
    skip_channels = (32, 96, 192, 384)

    def __init__(self, depths: tuple[int, ...]) -> None:
        super().__init__()
        fine_channels, *stage_channels = self.skip_channels
        # The stem has stride 4, which is too coarse for a microaneurysm or a fine vessel.
        self.fine = nn.Sequential(
            nn.Conv2d(3, fine_channels, 7, 2, 3, bias=False), nn.BatchNorm2d(fine_channels), nn.ReLU(inplace=True)
        )
        self.stem = nn.Sequential(nn.Conv2d(3, stage_channels[0], 4, 4), LayerNorm2d(stage_channels[0]))
        self.stages = nn.ModuleList(map(_create_stage, (0, *stage_channels), stage_channels, depths, strict=False))

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the features at strides 2, 4, 8 and 16."""
        x = self.stem(image)
        skips = [self.fine(image)]
        for stage in self.stages:
            x = stage(x)
            skips.append(x)
        return skips
