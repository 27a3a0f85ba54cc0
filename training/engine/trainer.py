"""The training loop. A run is stored in one directory, and resumes from its checkpoint."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from monai_bundle.manifest import ArteryVeinModel, Bundle
from monai_bundle.networks.dense_fcn import DenseFCN
from monai_bundle.runtime.allocator import retain_freed_memory
from training.data.dataloader import iterate_batches
from training.data.patch_sampler import Batch, PatchSampler
from training.engine.checkpoint import Checkpoint, has_checkpoint, load_checkpoint, save_checkpoint
from training.engine.hard_example_mining import mine_hard_examples
from training.engine.initialization import (
    ENCODER_PREFIX,
    load_matching_weights,
    read_bundle_weights,
    read_pretrained_weights,
)
from training.engine.loss import compute_marginal_logits, compute_segmentation_loss
from training.engine.swag import Swag
from training.errors import TrainingError
from training.recipe import Recipe, ScheduleConfig

CHECKPOINT_INTERVAL_SECONDS = 60
WARM_UP_FRACTION = 0.02
INITIAL_LOGIT_BIAS = -4
MAX_GRADIENT_NORM = 2
MIN_SWA_STEPS = 3
"""A time limit leaves at least this many steps in the SWA phase. With one snapshot, SWAG has zero variance."""

type StepCallback = Callable[[float, float], None]
"""Called after each step with the progress, from 0 to 1, and the loss."""


class Trainer:
    """Trains one DenseFCN, and collects its SWA and SWAG statistics."""

    def __init__(self, recipe: Recipe, run_directory: Path, device: torch.device) -> None:
        torch.manual_seed(recipe.seed)
        self.recipe = recipe
        self.run_directory = run_directory
        self.device = device
        self.network = DenseFCN(recipe.network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        torch.nn.init.constant_(self.network.head.logit.bias, INITIAL_LOGIT_BIAS)
        _freeze_encoder_modules(self.network, recipe.schedule.frozen_modules)
        self.swag = Swag(self.network, recipe.schedule.snapshot_count, full_covariance=recipe.needs_full_covariance)
        self.optimiser = _create_optimiser(self.network, recipe.schedule)
        self.step = 0
        self.progress = 0.0
        """The completed fraction of the schedule. Under a time limit, it runs ahead of `step`."""
        self.base_step_count = 0
        """Training steps of the base bundle's branch. Batch numbers continue from it, so that no batch repeats."""
        self.base_artery_vein_model: ArteryVeinModel | None = None
        """The base bundle's model, which is kept if this run has too few images to fit its own."""
        self.mining_rounds: list[dict[str, Tensor]] = []
        """The result of each call of `mine_hard_examples`."""

    def initialize_from_bundle(self, bundle: Bundle) -> None:
        load_matching_weights(self.network, read_bundle_weights(bundle, self.recipe.branch))
        branch_config = bundle.branches[self.recipe.branch]
        self.base_step_count = branch_config.step_count
        self.base_artery_vein_model = branch_config.artery_vein_model

    def restore_state(self) -> None:
        """Resume from the run's checkpoint, and raise TrainingError if that has a different recipe."""
        checkpoint = load_checkpoint(self.run_directory)
        if checkpoint.recipe != self.recipe:
            raise TrainingError(f"{self.run_directory} contains a run of another recipe. Give a new --out directory.")
        self.network.load_state_dict(checkpoint.network_state)
        self.optimiser.load_state_dict(checkpoint.optimiser_state)
        self.swag.load_state_dict(checkpoint.swag_state)
        self.step = checkpoint.step
        self.progress = checkpoint.progress
        self.base_step_count = checkpoint.base_step_count
        self.base_artery_vein_model = checkpoint.base_artery_vein_model
        self.mining_rounds = checkpoint.mining_rounds

    def save_state(self) -> None:
        checkpoint = Checkpoint(
            recipe=self.recipe,
            network_state=self.network.state_dict(),
            optimiser_state=self.optimiser.state_dict(),
            swag_state=self.swag.state_dict(),
            step=self.step,
            progress=self.progress,
            base_step_count=self.base_step_count,
            base_artery_vein_model=self.base_artery_vein_model,
            mining_rounds=self.mining_rounds,
        )
        save_checkpoint(checkpoint, self.run_directory)

    def run_training(
        self, sampler: PatchSampler, time_limit_seconds: float | None = None, on_step: StepCallback | None = None
    ) -> None:
        """Train to the end of the schedule.

        Args:
            time_limit_seconds: The remaining schedule is compressed to end within this time, which excludes mining.
        """
        schedule = self.recipe.schedule
        self.network.train()
        start_time = last_save_time = time.monotonic()
        start_progress = self.progress
        loader_key = None
        while self.progress < 1:
            if len(self.mining_rounds) < sum(point <= self.progress for point in schedule.mining_points):
                mining_start_time = time.monotonic()
                self.mining_rounds.append(mine_hard_examples(self.network, sampler, self.step))
                start_time += time.monotonic() - mining_start_time
            # Prefetched batches are stale once the hard examples or the patch configuration change.
            current_key = (len(self.mining_rounds), self.recipe.get_patch_config(self.progress))
            if loader_key != current_key:
                loader_key = current_key
                sampler.hard_examples = {name: rows for mined in self.mining_rounds for name, rows in mined.items()}
                steps = range(self.base_step_count + self.step, self.base_step_count + schedule.steps)
                batches = iterate_batches(sampler, steps, self.progress, self.device)
            # cuDNN autotuning pays off for patches, which have a fixed shape, but not for whole images.
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                loss = self._run_step(next(batches))
            now = time.monotonic()
            elapsed_fraction = (now - start_time) / time_limit_seconds if time_limit_seconds else 0
            self._advance_progress(start_progress + (1 - start_progress) * elapsed_fraction)
            if on_step:
                on_step(self.progress, loss)
            if now - last_save_time > CHECKPOINT_INTERVAL_SECONDS or self.progress == 1:
                self.save_state()
                last_save_time = now

    def _advance_progress(self, time_progress: float) -> None:
        """Set `progress` to the greater of the step and time progress, and collect a SWAG snapshot if one is due."""
        schedule = self.recipe.schedule
        time_progress = min(time_progress, self.progress + (1 - schedule.swa_start) / MIN_SWA_STEPS)
        self.progress = min(max(self.progress, self.step / schedule.steps, time_progress), 1)
        swa_progress = (self.progress - schedule.swa_start) / (1 - schedule.swa_start)
        if swa_progress * schedule.snapshot_count >= int(self.swag.count) + 1:
            self.swag.collect_snapshot(self.network)

    def _run_step(self, batch: Batch) -> float:
        schedule = self.recipe.schedule
        peak_rates = (schedule.encoder_learning_rate, schedule.decoder_learning_rate)
        for group, peak_rate in zip(self.optimiser.param_groups, peak_rates, strict=True):
            group["lr"] = peak_rate * get_learning_rate_factor(self.progress, schedule)
        # Seeding each step makes dropout and the loss's noise identical in a resumed run.
        torch.manual_seed(hash((self.recipe.seed, self.base_step_count + self.step)))
        loss = self._compute_loss(batch)
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM, error_if_nonfinite=True)
        self.optimiser.step()
        self.step += 1
        return loss.item()

    def _compute_loss(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=_supports_bfloat16(self.device)):
            logits, sigma = self.network(batch.image)
        marginal_logits = compute_marginal_logits(logits.float(), sigma.float(), self.recipe.noise_sample_count)
        return compute_segmentation_loss(
            marginal_logits, batch.target, batch.weight, self.recipe.positive_weight, self.recipe.dice_weight
        )


def create_trainer(recipe: Recipe, run_directory: Path, base_bundle: Bundle | None = None) -> Trainer:
    """Resume the run in `run_directory`, or start a new one from `base_bundle` or else `recipe.pretrained`."""
    trainer = Trainer(recipe, run_directory, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if has_checkpoint(run_directory):
        trainer.restore_state()
    elif base_bundle:
        trainer.initialize_from_bundle(base_bundle)
    elif recipe.pretrained:
        load_matching_weights(trainer.network, read_pretrained_weights(recipe.pretrained))
    return trainer


def configure_process(thread_count: int | None = None) -> None:
    """Apply the process-wide settings that speed up training. By default, torch uses every core."""
    if thread_count:
        torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    retain_freed_memory()


def get_learning_rate_factor(progress: float, schedule: ScheduleConfig) -> float:
    """Return the fraction of the peak learning rate: linear warm-up, cosine decay, then constant during SWA."""
    warm_up = min(0.05 + progress / WARM_UP_FRACTION, 1)
    decay = (1 + math.cos(math.pi * min(progress / schedule.swa_start, 1))) / 2
    return warm_up * (schedule.swa_learning_rate_factor + (1 - schedule.swa_learning_rate_factor) * decay)


def _supports_bfloat16(device: torch.device) -> bool:
    """Check for native bfloat16, which halves the step time. Emulated bfloat16 is slow."""
    return device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _freeze_encoder_modules(network: DenseFCN, module_names: tuple[str, ...]) -> None:
    for name in module_names:
        try:
            network.get_submodule(ENCODER_PREFIX + name).requires_grad_(False)
        except AttributeError as error:
            raise TrainingError(f'schedule.frozen names "{name}", which is not a module of the encoder.') from error


def _create_optimiser(network: DenseFCN, schedule: ScheduleConfig) -> torch.optim.Optimizer:
    """Create an optimiser with two parameter groups: the encoder, then all other parameters."""
    groups = [
        {"params": [tensor for name, tensor in network.named_parameters() if name.startswith(ENCODER_PREFIX)]},
        {"params": [tensor for name, tensor in network.named_parameters() if not name.startswith(ENCODER_PREFIX)]},
    ]
    if schedule.optimiser == "adadelta":
        return torch.optim.Adadelta(groups, rho=0.95, weight_decay=schedule.weight_decay, foreach=True)
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=schedule.weight_decay, fused=True)
