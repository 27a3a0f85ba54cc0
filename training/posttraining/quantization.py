"""Measure the input range of each convolution, from which the CPU backend derives its int8 scales."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from monai_bundle.manifest import ACTIVATION_RANGE_SUFFIX
from monai_bundle.networks.ensemble import PosteriorEnsemble

UNMEASURED_MODULE_NAMES = ("reduce", "conv0", "detail", "stem", "transition")
"""Substrings of the names of convolutions whose input is not measured.

The image's range is known. A transition stays in floating point: OpenVINO moves its quantisation before its pooling,
where the measured range would clip.
"""


@torch.no_grad()
def measure_input_ranges(ensemble: PosteriorEnsemble, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Measure the input of each quantised convolution of the first backbone.

    Returns:
        The minimum, maximum and mean as float16 of shape (3, channels), keyed by safetensors name.
    """
    statistics_by_name: dict[str, list[Tensor]] = {}

    def record_statistics(name: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
        (activation,) = inputs
        axes = (0, 2, 3)
        statistics = torch.stack([activation.amin(axes), activation.amax(axes), activation.mean(axes)])
        statistics_by_name.setdefault(name, []).append(statistics.cpu())

    hooks = [
        module.register_forward_pre_hook(partial(record_statistics, f"trunk.{name}.weight{ACTIVATION_RANGE_SUFFIX}"))
        for name, module in ensemble.trunk.named_modules()
        if isinstance(module, nn.Conv2d) and not any(substring in name for substring in UNMEASURED_MODULE_NAMES)
    ]
    for batch in batches:
        ensemble.trunk(batch.to(next(ensemble.parameters())))
    for hook in hooks:
        hook.remove()
    return {name: _merge_statistics(statistics).half() for name, statistics in statistics_by_name.items()}


def _merge_statistics(batch_statistics: list[Tensor]) -> Tensor:
    minima, maxima, means = torch.stack(batch_statistics, 1)
    return torch.stack([minima.amin(0), maxima.amax(0), means.mean(0)])
