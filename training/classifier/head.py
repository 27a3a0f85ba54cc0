"""A classifier's linear head, as a matrix of shape (labels, features + 1) whose last column is the bias."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.diagnoses import Diagnosis
from training.classifier.training_set import TrainingSet
from training.classifier_recipe import ClassifierRecipe

SNAPSHOT_COUNT = 20
HEAD_BATCH_SIZE = 256
HEAD_LEARNING_RATE = 3e-4
HEAD_DROPOUT = 0.5


def refit_head(head: Tensor, features: Tensor, training_set: TrainingSet, recipe: ClassifierRecipe) -> Tensor:
    """Continue training `head` on fixed `features`, and return SNAPSHOT_COUNT snapshots from the second half.

    A short run sees each rare disease a few times at most, and this costs one forward pass over the photographs.
    """
    mean, scale = features.mean(0), features.std(0) + 0.01
    standardised = (features - mean) / scale
    initial_logits = functional.linear(features, head[:, :-1], head[:, -1])
    # These features come from no degraded image, so the head would forget them.
    is_refitted = head.new_tensor([label != Diagnosis.UNGRADABLE for label in recipe.labels])
    correction = torch.zeros_like(head, requires_grad=True)
    optimiser = torch.optim.AdamW([correction], HEAD_LEARNING_RATE, weight_decay=1)
    snapshot_steps = torch.linspace(recipe.head_steps // 2, recipe.head_steps - 1, SNAPSHOT_COUNT).long().tolist()
    snapshots = []
    for step in range(recipe.head_steps):
        indices = torch.multinomial(training_set.sampling_weights, HEAD_BATCH_SIZE, replacement=True)
        inputs = functional.dropout(standardised[indices], HEAD_DROPOUT)
        logits = initial_logits[indices] + functional.linear(inputs, correction[:, :-1], correction[:, -1])
        weights = training_set.label_weights[indices] * is_refitted
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(logits, training_set.targets[indices], weights).backward()
        optimiser.step()
        if step in snapshot_steps:
            slopes = correction.detach()[:, :-1] / scale
            snapshots.append(head + torch.cat([slopes, correction.detach()[:, -1:] - slopes @ mean[:, None]], 1))
    return torch.stack(snapshots)


def sample_heads(snapshots: Tensor, seed: int) -> Iterator[Tensor]:
    """Yield SWAG samples without end, in antithetic pairs."""
    generator = torch.Generator().manual_seed(seed)
    mean = snapshots.mean(0)
    while True:
        diagonal = torch.randn(mean.shape, generator=generator) * snapshots.std(0, correction=0)
        low_rank = torch.tensordot(torch.randn(len(snapshots), generator=generator), snapshots - mean, 1)
        draw = (diagonal + low_rank / math.sqrt(max(len(snapshots) - 1, 1))) / math.sqrt(2)
        yield from (mean + draw, mean - draw)
