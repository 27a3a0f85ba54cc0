"""Locate the network's errors on its training images, so that the sampler can centre patches on them."""

import cv2
import numpy as np
import torch

from monai_bundle.networks.dense_fcn import DenseFCN
from training.data.dataloader import create_input_batch
from training.data.patch_sampler import PatchSampler, PatchSource

MAX_MINED_IMAGES_PER_DATASET = 20
MIN_PROBABILITY_ERROR = 0.6
"""A pixel is an error if its probability differs from the target by more than this."""


@torch.no_grad()
def mine_hard_examples(network: DenseFCN, sampler: PatchSampler, step: int) -> dict[str, torch.Tensor]:
    """Find the false-positive and false-negative regions in a random subset of each dataset.

    Returns:
        The regions' (row, column) centroids as CPU tensors of shape (count, 2), keyed by source name.
    """
    rng = np.random.default_rng([sampler.recipe.seed, step])
    network.eval()
    centroids = {
        sources[index].name: _find_error_centroids(network, sources[index])
        for sources in sampler.datasets
        for index in rng.permutation(len(sources))[:MAX_MINED_IMAGES_PER_DATASET]
        if sampler.recipe.patches.hard_example_fractions[sources[index].has_foreground]
    }
    network.train()
    return centroids


def _find_error_centroids(network: DenseFCN, source: PatchSource) -> torch.Tensor:
    logits, _ = network(create_input_batch(source.get_normalized_image(), network))
    centroids: list[np.ndarray] = [np.zeros((0, 2))]
    for probability, truth in zip(logits[0].sigmoid().cpu().numpy(), source.ground_truth, strict=True):
        if truth:
            target = 0 if truth.mask is None else truth.mask / 255
            error_mask = (np.abs(probability - target) > MIN_PROBABILITY_ERROR) & (source.fov_mask > 0)
            # Opening removes thin errors along a region's boundary, where the annotation itself is uncertain.
            opened_mask = cv2.morphologyEx(error_mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
            centroids.append(cv2.connectedComponentsWithStats(opened_mask)[3][1:, ::-1])
    return torch.from_numpy(np.concatenate(centroids))
