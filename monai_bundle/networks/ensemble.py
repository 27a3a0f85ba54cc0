"""A fixed set of posterior weight samples, reduced to probability and uncertainty maps in one graph."""

from __future__ import annotations  # Training also runs on Python 3.12.

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.manifest import ACTIVATION_RANGE_SUFFIX, ArchitectureConfig, Bundle, SamplingMethod
from monai_bundle.networks.dense_fcn import PredictionHead, compute_probit_scale, create_backbone

MIN_SAMPLED_PROBABILITY = 0.04
"""Where every label is below this, only the first head runs: it is too far from any threshold for samples to differ."""
POSITION_COUNT_MULTIPLE = 4096
"""The sampled positions are padded to a multiple of this. OpenVINO retains 0.5 MB for each distinct count."""


def compute_noise_moments(logit: Tensor, sigma: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate the mean and variance of sigmoid(logit + sigma * noise), calibrated by `scale` and `bias`."""
    probit_scale = compute_probit_scale(sigma.float())
    mean = torch.sigmoid(logit.float() * probit_scale * scale + bias)
    return mean, mean * (1 - mean) * (1 - probit_scale)


class PosteriorEnsemble(nn.Module):
    """Sample i is head i on its own backbone or, with the method "swag-head", on the shared backbone."""

    def __init__(self, architecture: ArchitectureConfig, sample_count: int, method: SamplingMethod) -> None:
        super().__init__()
        backbone_count = 1 if method == "swag-head" else sample_count
        self.trunk = create_backbone(architecture)
        self.other_trunks = nn.ModuleList(create_backbone(architecture) for _ in range(backbone_count - 1))
        self.heads = nn.ModuleList(PredictionHead(architecture, self.trunk) for _ in range(sample_count))

    @classmethod
    def from_bundle(cls, bundle: Bundle, branch_name: str) -> PosteriorEnsemble:
        """Load one branch in evaluation mode."""
        branch = bundle.branches[branch_name]
        ensemble = cls(branch.network, branch.sample_count, branch.method)
        with bundle.translate_load_errors(branch_name):
            arrays = bundle.read_branch_weights(branch_name)
            ensemble.load_state_dict(
                {
                    key: torch.from_numpy(array)
                    for key, array in arrays.items()
                    if not key.endswith(ACTIVATION_RANGE_SUFFIX)
                }
            )
        return ensemble.eval().requires_grad_(False)

    def iterate_samples(self, image: Tensor, features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logit and sigma of each sample. `features` is the first backbone's output for `image`."""
        for index, head in enumerate(self.heads):
            yield head(self.other_trunks[index - 1](image)[0] if index and self.other_trunks else features)

    def forward(self, image: Tensor, calibration: Tensor, dense: bool = False) -> tuple[Tensor, ...]:
        """Return the fields of `BranchOutput` for one image, each with a leading batch axis.

        Args:
            image: Shape (1, bands, rows, columns), normalised.
            calibration: Shape (3, labels), from `BranchConfig.build_calibration_table`.
            dense: Evaluate every head at every position. The result is the same and costs more arithmetic, but all
                tensor shapes depend only on the shape of `image`, as a CUDA graph requires.
        """
        features, bottleneck = self.trunk(image)
        channel_calibration = torch.stack([calibration] * self.trunk.block_size**2, 2).flatten(1)
        if self.other_trunks:
            maps = _reduce_samples(self.iterate_samples(image, features), channel_calibration[..., None, None])
        elif dense:
            maps = self._forward_dense(features, channel_calibration[..., None, None])
        else:
            maps = self._forward_sparse(features, channel_calibration)
        pooled_features = torch.cat([bottleneck.mean((2, 3)), bottleneck.amax((2, 3))], 1).float()
        return *map(self.trunk.unfold_blocks, maps), pooled_features

    def _forward_dense(self, features: Tensor, calibration: Tensor) -> list[Tensor]:
        samples = [head(features) for head in self.heads]
        first_mean = compute_noise_moments(samples[0][0], samples[0][1], calibration[0], calibration[1])[0]
        is_sampled = _select_positions(first_mean.amax(1, keepdim=True))
        probability, *other_maps = _reduce_samples(samples, calibration)
        probability = torch.where(is_sampled, probability, _round_to_uint8(first_mean * 255))
        return [probability, *(other_map * is_sampled for other_map in other_maps)]

    def _forward_sparse(self, features: Tensor, calibration: Tensor) -> list[Tensor]:
        """Run all heads on the foreground only. Elsewhere the first head gives the probability; other maps are 0."""
        _, channels, rows, columns = features.shape
        first_logit, first_sigma = (output.permute(0, 2, 3, 1).flatten(0, 2) for output in self.heads[0](features))
        first_mean = compute_noise_moments(first_logit, first_sigma, calibration[0], calibration[1])[0]
        positions = _select_positions(first_mean.amax(1)).nonzero()
        padding = positions[:1].expand(POSITION_COUNT_MULTIPLE - positions.shape[0] % POSITION_COUNT_MULTIPLE, 1)
        positions = torch.cat([positions, padding])

        padded_features = functional.pad(features, (1, 1, 1, 1)).permute(0, 2, 3, 1).reshape(-1, channels)
        top_left_indices = positions + 2 * torch.div(positions, columns, rounding_mode="trunc")
        offsets = torch.arange(3, device=features.device)
        neighbourhoods = padded_features[top_left_indices + (offsets[:, None] * (columns + 2) + offsets).flatten()]
        samples = (head.forward_neighbourhoods(neighbourhoods) for head in self.heads)  # type: ignore[operator]
        sampled_values = _reduce_samples(samples, calibration)

        probability = _round_to_uint8(first_mean * 255)
        background_maps = (probability, *[torch.zeros_like(probability)] * 2)
        channels_last_shape = (1, rows, columns, calibration.shape[1])
        return [
            background.index_put((positions[:, 0],), values).view(channels_last_shape).permute(0, 3, 1, 2)
            for background, values in zip(background_maps, sampled_values, strict=True)
        ]


def _select_positions(probability: Tensor) -> Tensor:
    """Return where all heads run. The maximum is always selected, because some runtimes reject an empty tensor."""
    return probability >= probability.max().clamp(max=MIN_SAMPLED_PROBABILITY)


def _reduce_samples(samples: Iterable[tuple[Tensor, Tensor]], calibration: Tensor) -> list[Tensor]:
    """Return the uint8 probability, epistemic map and aleatoric map."""
    scale, bias, _ = calibration.unbind()
    moments = (compute_noise_moments(logit, sigma, scale, bias) for logit, sigma in samples)
    means, noise_variances = zip(*moments, strict=True)
    probability = _sum_tensors(means) / len(means)
    epistemic_variance = _sum_tensors((mean - probability) ** 2 for mean in means) / len(means)
    return [
        _round_to_uint8(probability * 255),
        _encode_variance(epistemic_variance),
        _encode_variance(_sum_tensors(noise_variances) / len(noise_variances)),
    ]


def _sum_tensors(tensors: Iterable[Tensor]) -> Tensor:
    first, *others = tensors
    return sum(others, first)


def _round_to_uint8(values: Tensor) -> Tensor:
    return (values + 0.5).to(torch.uint8)


def _encode_variance(variance: Tensor) -> Tensor:
    """Return twice the standard deviation as uint8. For a probability it is at most 1, which is encoded as 255."""
    return _round_to_uint8(variance.sqrt() * 510)
