"""The base class of the backbones, and the dropout convolution that they share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.manifest import ArchitectureConfig


class Backbone(nn.Module):
    """The encoder and decoder of a Dense-FCN. Its weights are stored under the key prefix `trunk.`."""

    feature_channels: int
    block_size: int
    """Each position of the feature map covers a square of input pixels with this side length."""
    head_hidden_channels: int
    """The channels of the head's hidden layer, or 0 for no hidden layer."""

    def __init__(self, architecture: ArchitectureConfig) -> None:
        super().__init__()
        self.reduce = nn.Identity() if architecture.bands == 3 else nn.Conv2d(architecture.bands, 3, 1, bias=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return self.extract_features(self.reduce(image))

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder features and the bottleneck features of `image`, of shape (batch, 3, rows, columns)."""
        raise NotImplementedError

    def unfold_blocks(self, blocks: Tensor) -> Tensor:
        """Rearrange a head's output to shape (batch, labels, rows, columns) on the input grid."""
        return functional.pixel_shuffle(blocks, self.block_size) if self.block_size > 1 else blocks


class DropoutConv2d(nn.Conv2d):
    """A convolution with channel dropout, so that an MC dropout sample is a set of weights like any other sample."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, dropout_rate: float) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.dropout_rate = dropout_rate

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return functional.dropout2d(output, self.dropout_rate) if self.training and self.dropout_rate else output

    def apply_dropout_to_weights(self, generator: torch.Generator) -> None:
        """Draw one dropout mask over the output channels, and multiply the weights by it in place."""
        channel_mask = torch.rand(self.out_channels, 1, 1, 1, generator=generator) >= self.dropout_rate
        self.weight.data *= channel_mask.to(self.weight) / (1 - self.dropout_rate)
