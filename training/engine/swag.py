"""Stochastic weight averaging (SWA), and its Gaussian posterior (SWAG; Maddox et al. 2019)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from monai_bundle.networks.dense_fcn import DenseFCN

MAX_COVARIANCE_RANK = 20


class Swag(nn.Module):
    """Running statistics of flattened weight snapshots. The buffer names are checkpoint keys."""

    mean: Tensor
    """The mean of all weights."""
    heads: Tensor
    """Every snapshot of the head, with shape (snapshots, head weights)."""
    count: Tensor
    """The number of snapshots collected."""
    squares: Tensor | None
    """The sum of squared deviations of all weights. None without `full_covariance`."""
    recent: Tensor | None
    """A ring buffer of the latest snapshots of all weights. None without `full_covariance`."""

    def __init__(self, network: DenseFCN, snapshot_count: int, *, full_covariance: bool) -> None:
        super().__init__()
        zeros = torch.zeros_like(flatten_parameters(network))
        head_weights = flatten_parameters(network.head)
        rank = min(snapshot_count, MAX_COVARIANCE_RANK)
        self.register_buffer("mean", zeros)
        self.register_buffer("heads", head_weights.new_zeros(snapshot_count, len(head_weights)))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("squares", zeros.clone() if full_covariance else None)
        self.register_buffer("recent", zeros.repeat(rank, 1) if full_covariance else None)

    def collect_snapshot(self, network: DenseFCN) -> None:
        weights = flatten_parameters(network)
        index = int(self.count)
        self.heads[index] = flatten_parameters(network.head)
        self.count += 1
        deviation = weights - self.mean
        self.mean += deviation / self.count
        if self.squares is not None and self.recent is not None:
            # Welford's algorithm. mean(w²) - mean(w)² suffers catastrophic cancellation in float32.
            self.squares += deviation * (weights - self.mean)
            self.recent[index % MAX_COVARIANCE_RANK] = weights

    def sample_heads(self, seed: int, scale: float = 1) -> Iterator[Tensor]:
        """Yield flattened head weights indefinitely, with deviations from the mean multiplied by `scale`."""
        snapshots = self.heads[: int(self.count)]
        scaled = torch.lerp(snapshots.mean(0), snapshots, scale)
        return _sample_gaussian(scaled.mean(0), scaled.var(0, correction=0), scaled, seed)

    def sample_networks(self, seed: int, *, low_rank: bool) -> Iterator[Tensor]:
        """Yield flattened network weights indefinitely. Requires `full_covariance`."""
        assert self.squares is not None and self.recent is not None
        snapshots = self.recent[: int(self.count)] if low_rank else None
        return _sample_gaussian(self.mean, self.squares / self.count, snapshots, seed)


def _sample_gaussian(mean: Tensor, variance: Tensor, snapshots: Tensor | None, seed: int) -> Iterator[Tensor]:
    """Yield antithetic pairs. With `snapshots`, the covariance is half diagonal and half their low-rank one."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        deviation = torch.randn(len(mean), generator=generator).to(mean) * variance.clamp(min=0).sqrt()
        if snapshots is not None:
            low_rank_term = torch.randn(len(snapshots), generator=generator).to(mean) @ (snapshots - mean)
            deviation = (deviation + low_rank_term / math.sqrt(max(len(snapshots) - 1, 1))) / math.sqrt(2)
        yield from (mean + deviation, mean - deviation)


def flatten_parameters(module: nn.Module) -> Tensor:
    """Concatenate the module's parameters into one detached vector."""
    return parameters_to_vector(parameter.detach().contiguous() for parameter in module.parameters())


def assign_parameters(module: nn.Module, vector: Tensor) -> None:
    """Copy a vector from `flatten_parameters` into the module, keeping each parameter's memory format."""
    parameters = list(module.parameters())
    chunks = vector.split([parameter.numel() for parameter in parameters])
    for parameter, chunk in zip(parameters, chunks, strict=True):
        parameter.data.copy_(chunk.view(parameter.shape))
