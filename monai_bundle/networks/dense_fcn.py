"""The Dense-FCN: a backbone, and a head that predicts a logit and a noise scale (sigma) for each label."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.manifest import ArchitectureConfig
from monai_bundle.networks.backbones.base import Backbone
from monai_bundle.networks.backbones.densenet import DenseNetBackbone
from monai_bundle.networks.backbones.fc_densenet import FCDenseNetBackbone


def create_backbone(architecture: ArchitectureConfig) -> Backbone:
    return FCDenseNetBackbone(architecture) if architecture.use_fc_densenet else DenseNetBackbone(architecture)


def compute_probit_scale(sigma: Tensor) -> Tensor:
    """Return k such that E[sigmoid(logit + sigma * noise)] is approximately sigmoid(k * logit) (MacKay 1992)."""
    return torch.rsqrt(1 + (torch.pi / 8) * sigma * sigma)


class PredictionHead(nn.Module):
    """Each label has one output channel for each pixel of a backbone block.

    The head has no batch normalisation, whose statistics would be invalid for a weight sample.
    """

    def __init__(self, architecture: ArchitectureConfig, backbone: Backbone) -> None:
        super().__init__()
        self.has_union_label = architecture.has_union_label
        hidden_channels = backbone.head_hidden_channels
        self.hidden = nn.Conv2d(backbone.feature_channels, hidden_channels, 3, padding=1) if hidden_channels else None
        out_channels = backbone.block_size**2 * (len(architecture.labels) - self.has_union_label)
        self.logit = nn.Conv2d(backbone.feature_channels + hidden_channels, out_channels, 1)
        self.sigma = nn.Conv2d(backbone.feature_channels + hidden_channels, out_channels, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logit and sigma, each of shape (batch, channels, feature rows, feature columns)."""
        x = torch.cat([features, self.hidden(features).relu_()], 1) if self.hidden else features
        return self._finalize_outputs(self.logit(x), self.sigma(x))

    def forward_neighbourhoods(self, neighbourhoods: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate the head at selected positions, and return outputs of shape (positions, channels).

        Args:
            neighbourhoods: Shape (positions, 9, feature channels): the 3x3 features around each position.
        """
        x = neighbourhoods[:, 4]
        if self.hidden:
            x = torch.cat([x, _apply_as_linear(self.hidden, neighbourhoods.flatten(1)).relu_()], 1)
        return self._finalize_outputs(_apply_as_linear(self.logit, x), _apply_as_linear(self.sigma, x))

    def _finalize_outputs(self, logit: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Make sigma non-negative, and append the channels of the union label if there is one."""
        if not self.has_union_label:
            return logit, sigma.abs()
        # The logit of p + q - pq. The two labels have independent noise, so it can be marginalised first.
        first_logit, second_logit = (logit * compute_probit_scale(sigma)).chunk(2, 1)
        marginal_union_logit = torch.stack([first_logit, second_logit, first_logit + second_logit]).logsumexp(0)
        # The union takes the sigma of the more probable label, and the logit that gives the same mean with it.
        first_sigma, second_sigma = sigma.chunk(2, 1)
        union_sigma = torch.where(first_logit > second_logit, first_sigma, second_sigma)
        union_logit = marginal_union_logit / compute_probit_scale(union_sigma)
        return torch.cat([logit, union_logit], 1), torch.cat([sigma, union_sigma], 1).abs()


def _apply_as_linear(convolution: nn.Conv2d, patches: Tensor) -> Tensor:
    """Apply `convolution` to flattened channels-last `patches`, one for each row."""
    return functional.linear(patches, convolution.weight.permute(0, 2, 3, 1).flatten(1), convolution.bias)


class DenseFCN(nn.Module):
    """The network that is trained. `ensemble.PosteriorEnsemble` holds its weight samples for inference."""

    def __init__(self, architecture: ArchitectureConfig) -> None:
        super().__init__()
        self.trunk = create_backbone(architecture)
        self.head = PredictionHead(architecture, self.trunk)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logit and sigma, each of shape (batch, labels, rows, columns)."""
        logit, sigma = self.head(self.trunk(image)[0])
        return self.trunk.unfold_blocks(logit), self.trunk.unfold_blocks(sigma)
