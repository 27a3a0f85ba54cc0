"""The training loop of an image-level classifier, with SWA of the encoder and SWAG of the head."""

import math
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, update_bn

from monai_bundle.diagnoses import Diagnosis
from monai_bundle.manifest import CLASSIFIER_HEADS_KEY
from monai_bundle.networks.classifier_encoder import ClassifierEncoder
from training.classifier.augmentation import augment_images, degrade_images
from training.classifier.head import SNAPSHOT_COUNT, refit_head, sample_heads
from training.classifier.training_set import TrainingSet
from training.classifier_recipe import ClassifierRecipe
from training.errors import TrainingError

WARM_UP_FRACTION = 0.03
SWA_LEARNING_RATE_FACTOR = 0.15
BATCH_NORM_BATCH_COUNT = 100
LABEL_SMOOTHING = 0.01


class ClassifierTrainer:
    def __init__(self, recipe: ClassifierRecipe, training_set: TrainingSet) -> None:
        torch.manual_seed(recipe.seed)
        self.recipe = recipe
        self.training_set = training_set
        self.device = training_set.images.device
        self.encoder = ClassifierEncoder(recipe.architecture, recipe.drop_path_rate)
        if recipe.frozen_stage_count:
            stages = (f"blocks.{index}" for index in range(recipe.frozen_stage_count))
            for name in ("conv_stem", "bn1", *stages):
                self.encoder.backbone.get_submodule(name).requires_grad_(False)
        self.head = nn.Linear(self.encoder.feature_count, len(recipe.labels))
        nn.init.zeros_(self.head.weight)
        nn.init.constant_(self.head.bias, -2)
        self.network = nn.Sequential(self.encoder, nn.Dropout(0.2), self.head)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimiser = torch.optim.AdamW(self.network.parameters(), weight_decay=recipe.weight_decay, fused=True)
        self.averaged_encoder = AveragedModel(self.encoder)
        self.head_snapshots: list[Tensor] = []
        self.step = 0
        self.progress = 0.0

    def fit(self, time_limit_seconds: float | None, on_step: Callable[[float, Tensor], None]) -> None:
        """Train to the end of the schedule, which is shortened as far as needed to end within the time limit."""
        recipe = self.recipe
        network = torch.compile(self.network, disable=self.device.type != "cuda")
        self.network.train()
        start_time = time.monotonic()
        start_progress = self.progress
        while self.progress < 1:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                loss = self._run_step(network)
            self.step += 1
            if self.step == 1:
                # The first step compiles the network. That uses up time, but must not skip the warm-up.
                first_step_seconds = time.monotonic() - start_time
                start_time += first_step_seconds
                time_limit_seconds = time_limit_seconds and max(time_limit_seconds - first_step_seconds, 1e-3)
            elapsed_fraction = (time.monotonic() - start_time) / time_limit_seconds if time_limit_seconds else 0
            clock_progress = start_progress + (1 - start_progress) * elapsed_fraction
            # However slow a step is, SWAG needs several snapshots.
            clock_progress = min(clock_progress, self.progress + (1 - recipe.swa_start) / 3)
            self.progress = min(max(self.progress, self.step / recipe.steps, clock_progress), 1)
            averaged_fraction = (self.progress - recipe.swa_start) / (1 - recipe.swa_start)
            if averaged_fraction * SNAPSHOT_COUNT >= len(self.head_snapshots) + 1:
                self.averaged_encoder.update_parameters(self.encoder)
                self.head_snapshots.append(torch.cat([self.head.weight, self.head.bias[:, None]], 1).detach())
            on_step(self.progress, loss)

    def export_weights(self) -> dict[str, Tensor]:
        """Return the SWA encoder's weights, and under "heads" the SWAG samples: (samples, labels, features + 1)."""
        encoder = self.averaged_encoder.module
        for module in encoder.modules():
            if hasattr(module, "drop_prob"):
                module.drop_prob = 0.0  # type: ignore[assignment]
        batch_count = min(BATCH_NORM_BATCH_COUNT, self.step)
        update_bn((self._sample_batch()[0] for _ in range(batch_count)), encoder)
        snapshots = torch.stack(self.head_snapshots)
        if self.recipe.head_steps:
            with torch.no_grad():
                batches = self.training_set.images.split(self.recipe.batch_size)
                features = torch.cat([encoder.eval()(batch.float()) for batch in batches])
            snapshots = refit_head(snapshots.mean(0), features, self.training_set, self.recipe)
        heads = torch.stack(list(islice(sample_heads(snapshots.cpu(), self.recipe.seed), self.recipe.sample_count)))
        weights = encoder.state_dict() | {CLASSIFIER_HEADS_KEY: heads}
        return {name: (value.half() if value.ndim > 1 else value).cpu().contiguous() for name, value in weights.items()}

    def save_checkpoint(self, path: Path) -> None:
        state = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
        progress = {"step": self.step, "progress": self.progress, "heads": self.head_snapshots}
        partial_path = path.with_suffix(".partial")
        torch.save(state | progress | {"recipe": self.recipe.model_dump_json()}, partial_path)
        partial_path.replace(path)

    def load_checkpoint(self, path: Path) -> None:
        state = torch.load(path, map_location=self.device)
        if ClassifierRecipe.model_validate_json(state["recipe"]) != self.recipe:
            raise TrainingError(f"{path.parent} contains a run of another recipe. Give a new --out directory.")
        for name, part in self._get_stateful_parts().items():
            part.load_state_dict(state[name])
        self.step, self.progress, self.head_snapshots = state["step"], state["progress"], state["heads"]
        torch.manual_seed(self.recipe.seed + self.step)

    def _get_stateful_parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"network": self.network, "optimiser": self.optimiser, "average": self.averaged_encoder}

    def _run_step(self, network: Callable[[Tensor], Tensor]) -> Tensor:
        decay = (1 + math.cos(math.pi * min(self.progress / self.recipe.swa_start, 1))) / 2
        warm_up = min(0.05 + self.progress / WARM_UP_FRACTION, 1)
        factor = warm_up * (SWA_LEARNING_RATE_FACTOR + (1 - SWA_LEARNING_RATE_FACTOR) * decay)
        self.optimiser.param_groups[0]["lr"] = self.recipe.learning_rate * factor
        images, targets, weights = self._sample_batch()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            logits = network(images)
        smoothed = targets * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 10
        loss = functional.binary_cross_entropy_with_logits(logits.float(), smoothed, weights)
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1)
        self.optimiser.step()
        return loss.detach()

    def _sample_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        recipe, data = self.recipe, self.training_set
        indices = torch.multinomial(data.sampling_weights, recipe.batch_size, replacement=True)
        images = augment_images(data.images[indices].float(), recipe.max_rotation_degrees)
        targets, weights = data.targets[indices], data.label_weights[indices]
        if Diagnosis.UNGRADABLE in recipe.labels and (count := recipe.degraded_count):
            images[:count] = degrade_images(images[:count])
            targets[:count] = 1
            weights[:count] = 0
            weights[:count, recipe.labels.index(Diagnosis.UNGRADABLE)] = 1
        return images, targets, weights
