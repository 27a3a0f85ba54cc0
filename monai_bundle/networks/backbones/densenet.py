"""The shipped backbone: a truncated DenseNet encoder, and a narrow decoder that ends at stride 2."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.manifest import ArchitectureConfig
from monai_bundle.networks.backbones.base import Backbone, DropoutConv2d
from monai_bundle.networks.backbones.convnext import ConvNeXtEncoder

PROJECTED_CHANNELS = (16, 32, 48, 64)
"""The channels to which the encoder's features at strides 2, 4, 8 and 16 are projected."""
FEATURE_CHANNELS = 24


class DenseLayer(nn.Module):
    def __init__(self, in_channels: int, growth: int, dropout_rate: float) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, 4 * growth, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = DropoutConv2d(4 * growth, growth, 3, dropout_rate)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.conv2(self.norm2(self.conv1(self.norm1(x).relu_())).relu_())], 1)


def _create_transition(in_channels: int) -> nn.Sequential:
    # Pooling before the 1x1 convolution gives DenseNet's result at a quarter of its cost.
    return nn.Sequential(
        OrderedDict(
            norm=nn.BatchNorm2d(in_channels),
            relu=nn.ReLU(inplace=True),
            pool=nn.AvgPool2d(2),
            conv=nn.Conv2d(in_channels, in_channels // 2, 1, bias=False),
        )
    )


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class DenseNetEncoder(nn.Module):
    """The submodules have DenseNet's names, so that ImageNet weights load without renaming."""

    def __init__(self, architecture: ArchitectureConfig) -> None:
        super().__init__()
        growth = architecture.growth
        channels = 64
        self.conv0 = nn.Conv2d(3, channels, 7, stride=2, padding=3, bias=False)
        self.norm0 = nn.BatchNorm2d(channels)
        self.skip_channels = [channels]
        for block_number, depth in enumerate(architecture.depths, 1):
            if block_number > 1:
                self.add_module(f"transition{block_number - 1}", _create_transition(channels))
                channels //= 2
            layers = [
                (f"denselayer{index + 1}", DenseLayer(channels + index * growth, growth, architecture.dropout))
                for index in range(depth)
            ]
            self.add_module(f"denseblock{block_number}", nn.Sequential(OrderedDict(layers)))
            channels += depth * growth
            self.skip_channels.append(channels)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the features at strides 2, 4, 8 and 16."""
        skips = [self.norm0(self.conv0(image)).relu_()]
        x = functional.max_pool2d(skips[0], 3, 2, 1)
        for block_number in range(1, len(self.skip_channels)):
            if block_number > 1:
                x = self.get_submodule(f"transition{block_number - 1}")(x)
            x = self.get_submodule(f"denseblock{block_number}")(x)
            skips.append(x)
        return skips


class DenseNetBackbone(Backbone):
    """A teacher replaces the encoder with ConvNeXt, and doubles the decoder's channels."""

    block_size = 2
    head_hidden_channels = 16

    def __init__(self, architecture: ArchitectureConfig) -> None:
        super().__init__(architecture)
        is_teacher = architecture.is_teacher
        self.encoder = ConvNeXtEncoder(architecture.depths) if is_teacher else DenseNetEncoder(architecture)
        width_multiplier = 2 if is_teacher else 1
        projected_channels = [channels * width_multiplier for channels in PROJECTED_CHANNELS]
        stride2_channels, stride4_channels, stride8_channels, bottleneck_channels = projected_channels
        self.feature_channels = FEATURE_CHANNELS * width_multiplier
        self.project = nn.ModuleList(
            _create_conv_block(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(self.encoder.skip_channels, projected_channels, strict=True)
        )
        self.context = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(bottleneck_channels, bottleneck_channels, 3, padding=dilation, dilation=dilation, bias=False),
                nn.BatchNorm2d(bottleneck_channels),
                nn.ReLU(),
            )
            for dilation in (2, 4)
        )
        self.detail = nn.Conv2d(3, stride2_channels, 4, stride=2, padding=1)
        self.up = nn.ModuleList(
            _create_conv_block(in_channels, out_channels, 3)
            for in_channels, out_channels in (
                (bottleneck_channels + stride8_channels, stride8_channels),
                (stride8_channels + stride4_channels, self.feature_channels),
                (self.feature_channels + 2 * stride2_channels, self.feature_channels),
            )
        )

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        stride2, stride4, stride8, bottleneck = (
            projection(skip) for projection, skip in zip(self.project, self.encoder(image), strict=True)
        )
        for context_layer in self.context:
            bottleneck = bottleneck + context_layer(bottleneck)
        x = bottleneck
        for decoder_layer, skips in zip(self.up, ([stride8], [stride4], [stride2, self.detail(image)]), strict=True):
            x = decoder_layer(torch.cat([functional.interpolate(x, scale_factor=2.0, mode="bilinear"), *skips], 1))
        return x, bottleneck
