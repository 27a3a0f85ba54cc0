"""Move sampled batches to the training device. With a GPU, worker processes prefetch them."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from training.data.patch_sampler import Batch, PatchSampler


@dataclass
class BatchDataset(Dataset[Batch]):
    """Maps a step number to its batch."""

    sampler: PatchSampler
    progress: float

    def __getitem__(self, step: int) -> Batch:
        return self.sampler.sample_batch(step, self.progress)


def iterate_batches(sampler: PatchSampler, steps: range, progress: float, device: torch.device) -> Iterator[Batch]:
    """Yield the batch of each of `steps` on `device`, as float32 with targets and weights in [0, 1]."""
    is_cuda = device.type == "cuda"
    if is_cuda:
        cv2.setNumThreads(0)  # A forked worker would deadlock on OpenCV's thread pool, which fork does not copy.
    loader = DataLoader(
        BatchDataset(sampler, progress),
        batch_size=None,
        sampler=steps,
        num_workers=torch.get_num_threads() if is_cuda else 0,
        pin_memory=is_cuda,
        # By default, the loader draws its seed from the global generator, which dropout also uses.
        generator=torch.Generator(),
    )
    for batch in loader:
        image, target, weight = (tensor.to(device, non_blocking=True).float() for tensor in batch)
        yield Batch(image, target / 255, weight / 255)


def create_input_batch(image: np.ndarray, network: nn.Module) -> Tensor:
    """Convert an image of shape (rows, columns, bands) to a batch of one, with the device and dtype of `network`."""
    return torch.from_numpy(image).permute(2, 0, 1)[None].to(next(network.parameters()))
