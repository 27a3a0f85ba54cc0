"""The training loss. Tensors have shape (batch, labels, rows, columns)."""

import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.networks.dense_fcn import compute_probit_scale


def compute_marginal_logits(logits: Tensor, sigma: Tensor, sample_count: int) -> Tensor:
    """Return the logit of E[sigmoid(logits + sigma * noise)], where the noise is standard normal.

    Its cross-entropy is the log of the mean likelihood (Kendall and Gal 2017). The mean of the log likelihood would
    drive `sigma` to zero.

    Args:
        sample_count: Number of Monte Carlo samples. 0 selects the closed-form approximation.
    """
    if not sample_count:
        return logits * compute_probit_scale(sigma)
    noisy_logits = logits + sigma * torch.randn(sample_count, *logits.shape, device=logits.device)
    return functional.logsigmoid(noisy_logits).logsumexp(0) - functional.logsigmoid(-noisy_logits).logsumexp(0)


def compute_segmentation_loss(
    logits: Tensor, target: Tensor, weight: Tensor, positive_weight: float, dice_weight: float
) -> Tensor:
    """Return cross-entropy plus soft Dice loss. `weight` is 0 for ignored pixels and unknown labels."""
    cross_entropy = functional.binary_cross_entropy_with_logits(
        logits, target, weight, pos_weight=logits.new_tensor(positive_weight)
    )
    probability = torch.sigmoid(logits) * weight
    target = target * weight
    reduced_axes = (0, 2, 3)
    # Smoothing stops a batch without a label from outweighing the batches that contain it.
    smoothing = 2e-4 * target[:, 0].numel()
    numerator = 2 * (probability * target).sum(reduced_axes) + smoothing
    denominator = (probability * probability + target * target).sum(reduced_axes) + smoothing
    return 2 * cross_entropy + dice_weight * (1 - numerator / denominator).mean()
