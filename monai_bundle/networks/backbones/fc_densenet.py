"""FC-DenseNet (Jégou et al. 2017) as Garifullin and Lindén use it: a dense encoder and decoder at full resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.manifest import ArchitectureConfig
from monai_bundle.networks.backbones.base import Backbone, DropoutConv2d


def _create_layer(in_channels: int, out_channels: int, kernel_size: int, dropout_rate: float) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(in_channels),
        nn.ReLU(inplace=True),
        DropoutConv2d(in_channels, out_channels, kernel_size, dropout_rate),
    )


class DenseBlock(nn.ModuleList):
    def __init__(self, in_channels: int, depth: int, architecture: ArchitectureConfig) -> None:
        growth = architecture.growth
        super().__init__(
            _create_layer(in_channels + index * growth, growth, 3, architecture.dropout) for index in range(depth)
        )
        self.added_channels = depth * growth
        self.out_channels = in_channels + self.added_channels

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = torch.cat([x, layer(x)], 1)
        return x


class FCDenseNetBackbone(Backbone):
    """The weight keys `falls` and `rises` are the paper's transition-down and transition-up layers."""

    block_size = 1
    head_hidden_channels = 0

    def __init__(self, architecture: ArchitectureConfig) -> None:
        super().__init__(architecture)
        *depths, bottleneck_depth = architecture.depths
        channels = 3 * architecture.growth
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        encoder_blocks = []
        for depth in depths:
            encoder_blocks.append(DenseBlock(channels, depth, architecture))
            channels = encoder_blocks[-1].out_channels
        # The first entry is the bottleneck.
        decoder_blocks = [DenseBlock(channels, bottleneck_depth, architecture)]
        for depth, skip_block in zip(depths[::-1], encoder_blocks[::-1], strict=True):
            in_channels = decoder_blocks[-1].added_channels + skip_block.out_channels
            decoder_blocks.append(DenseBlock(in_channels, depth, architecture))
        self.down = nn.ModuleList(encoder_blocks)
        self.bottom = decoder_blocks[0]
        self.up = nn.ModuleList(decoder_blocks[1:])
        self.falls = nn.ModuleList(
            _create_layer(block.out_channels, block.out_channels, 1, architecture.dropout) for block in encoder_blocks
        )
        self.rises = nn.ModuleList(
            nn.ConvTranspose2d(block.added_channels, block.added_channels, 3, stride=2) for block in decoder_blocks[:-1]
        )
        self.feature_channels = decoder_blocks[-1].out_channels

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        x = self.stem(image)
        skips = []
        for block, transition_down in zip(self.down, self.falls, strict=True):
            skips.append(block(x))
            x = functional.max_pool2d(transition_down(skips[-1]), 2)
        x = bottleneck = self.bottom(x)
        for transition_up, block, skip in zip(self.rises, self.up, skips[::-1], strict=True):
            # Only the channels that the previous block added are upsampled, which bounds the channel count.
            upsampled = transition_up(x[:, -transition_up.weight.shape[0] :])  # type: ignore[index]
            x = block(torch.cat([upsampled[..., : skip.shape[2], : skip.shape[3]], skip], 1))
        return x, bottleneck
