"""Train a branch's head on the features of its frozen backbone.

The backbone's batch norm statistics, int8 ranges and pooled features therefore stay valid.
"""

import copy
import time
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import Dataset

from monai_bundle.manifest import BranchConfig, Bundle
from monai_bundle.networks.dense_fcn import DenseFCN
from monai_bundle.runtime.progress import ProgressReporter
from training.data.dataloader import iterate_batches
from training.data.patch_sampler import PatchSampler
from training.engine.initialization import read_bundle_weights
from training.engine.loss import compute_marginal_logits, compute_segmentation_loss

BATCH_COUNT = 100
EPOCH_COUNT = 8
LEARNING_RATE = 2e-3
AVERAGING_DECAY = 0.98
ANNOTATION_WEIGHT = 0.85
"""An annotated pixel's target is this much annotation, and the rest the base head's prediction."""


class DecisionHead(nn.Module):
    """A head followed by the bundle's calibration, shifted so that each label's mask is where the logit exceeds 0.

    Training through it keeps the bundle's thresholds at the decision boundary of the tuned weights.
    """

    def __init__(self, network: DenseFCN, branch: BranchConfig) -> None:
        super().__init__()
        self.head = copy.deepcopy(network.head).requires_grad_(True)
        self.head.sigma.requires_grad_(False)
        self.unfold_blocks = nn.PixelShuffle(network.trunk.block_size)
        scale, bias, threshold = torch.from_numpy(branch.build_calibration_table())[..., None, None]
        self.scale = nn.Buffer(scale)
        self.offset = nn.Buffer(bias - threshold.logit())

    def forward(self, features: Tensor) -> Tensor:
        logits, sigma = self.head(features)
        logits = compute_marginal_logits(logits, sigma, sample_count=0)
        decision_logits: Tensor = self.unfold_blocks(logits) * self.scale + self.offset
        return decision_logits


class FeatureBatches(Dataset[tuple[Tensor, Tensor]]):
    """Maps an index to a batch of backbone features and targets. Each is computed once, and cached as float16."""

    def __init__(
        self, network: DenseFCN, base_head: DecisionHead, sampler: PatchSampler, labels: Collection[str], count: int
    ) -> None:
        self._trunk = network.trunk
        self._base_head = base_head
        self._sampler = sampler
        self._label_weights = torch.tensor([label in labels for label in sampler.recipe.network.labels])[:, None, None]
        self._count = count
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if index not in self._cache:
            self._cache[index] = self._compute_batch(index)
        features, target = self._cache[index]
        return features.float(), target.float()

    @torch.no_grad()
    def _compute_batch(self, index: int) -> tuple[Tensor, Tensor]:
        device = self._base_head.scale.device
        batch = next(iterate_batches(self._sampler, range(index, index + 1), 0, torch.device("cpu")))
        features = self._trunk(batch.image.to(device))[0].half()
        base_probability = self._base_head(features.float()).sigmoid().cpu()
        weight = ANNOTATION_WEIGHT * batch.weight * self._label_weights
        return features.cpu(), torch.lerp(base_probability, batch.target, weight).half()


class HeadTraining:
    """The network, data, loss and optimiser that tune one branch. `run_training` or a MONAI trainer iterates them."""

    def __init__(
        self,
        bundle: Bundle,
        sampler: PatchSampler,
        labels: Collection[str],
        batch_count: int,
        device: torch.device | None,
    ) -> None:
        """Only `labels` learn from the annotations. The others are held at the base head's predictions."""
        self.branch_name = sampler.recipe.branch
        self.device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.labels = labels
        self.step_count = 0
        branch = bundle.branches[self.branch_name]
        base_network = DenseFCN(branch.network).eval()
        base_network.load_state_dict(read_bundle_weights(bundle, self.branch_name))
        base_network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._base_head = DecisionHead(base_network, branch).to(self.device)
        self._dice_weight = sampler.recipe.dice_weight
        self.network = copy.deepcopy(self._base_head)
        self.batches = FeatureBatches(base_network, self._base_head, sampler, labels, batch_count)
        self._average = AveragedModel(self.network.head, multi_avg_fn=get_ema_multi_avg_fn(AVERAGING_DECAY))
        self.optimiser = torch.optim.Adam(self.network.parameters(), LEARNING_RATE)
        self.optimiser.register_step_post_hook(self._record_step)

    def compute_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return compute_segmentation_loss(logits, target, torch.ones_like(target), 1, self._dice_weight)

    def run_training(self, time_limit_seconds: float) -> None:
        deadline = time.monotonic() + time_limit_seconds
        total_step_count = EPOCH_COUNT * len(self.batches) if self.labels else 0
        with ProgressReporter(f"Tuning {self.branch_name}", total_step_count) as progress:
            for step in range(total_step_count):
                features, target = (tensor.to(self.device) for tensor in self.batches[step % len(self.batches)])
                self.optimiser.zero_grad()
                self.compute_loss(self.network(features), target).backward()
                self.optimiser.step()
                progress.advance()
                if time.monotonic() > deadline:
                    break

    def compute_weight_update(self) -> dict[str, np.ndarray]:
        """Return the averaged head's parameters minus the base head's."""
        tuned_weights = self._average.module.state_dict()
        return {
            key: (tuned_weights[key] - base).cpu().numpy() for key, base in self._base_head.head.state_dict().items()
        }

    def _record_step(self, *_: object) -> None:
        self._average.update_parameters(self.network.head)
        self.step_count += 1
