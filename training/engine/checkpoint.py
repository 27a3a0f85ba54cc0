"""The checkpoint file of a run directory, and the migration of its earlier format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monai_bundle.manifest import ArteryVeinModel
from training.errors import TrainingError
from training.recipe import Recipe

CHECKPOINT_FILE_NAME = "checkpoint.pt"
CHECKPOINT_FORMAT_VERSION = 2
"""Increment this, and add a migration, when a stored key changes. A new recipe key with a default needs neither."""


@dataclass(frozen=True)
class Checkpoint:
    """All the state needed to resume a run. `Trainer` documents the fields."""

    recipe: Recipe
    network_state: dict[str, Any]
    optimiser_state: dict[str, Any]
    swag_state: dict[str, Any]
    step: int
    progress: float
    base_step_count: int
    base_artery_vein_model: ArteryVeinModel | None
    mining_rounds: list[dict[str, Tensor]]


def has_checkpoint(run_directory: Path) -> bool:
    return (run_directory / CHECKPOINT_FILE_NAME).exists()


def save_checkpoint(checkpoint: Checkpoint, run_directory: Path) -> None:
    """Replace the run's checkpoint atomically."""
    artery_vein_model = checkpoint.base_artery_vein_model
    state = {
        "format_version": CHECKPOINT_FORMAT_VERSION,
        "recipe": checkpoint.recipe.model_dump_json(by_alias=True),
        "network": checkpoint.network_state,
        "optimiser": checkpoint.optimiser_state,
        "swag": checkpoint.swag_state,
        "step": checkpoint.step,
        "progress": checkpoint.progress,
        "base_step_count": checkpoint.base_step_count,
        "base_artery_vein_model": artery_vein_model.model_dump() if artery_vein_model else None,
        "mining_rounds": checkpoint.mining_rounds,
    }
    run_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = run_directory / f"{CHECKPOINT_FILE_NAME}.partial"
    torch.save(state, temporary_path)
    temporary_path.replace(run_directory / CHECKPOINT_FILE_NAME)


def load_checkpoint(run_directory: Path) -> Checkpoint:
    """Load the run's checkpoint onto the CPU, migrating an earlier format in memory."""
    path = run_directory / CHECKPOINT_FILE_NAME
    state = torch.load(path, map_location="cpu")
    if "format_version" not in state:
        state = _migrate_version_1(state)
    if state["format_version"] > CHECKPOINT_FORMAT_VERSION:
        raise TrainingError(
            f"{path} has checkpoint format {state['format_version']}, but this release reads up to"
            f" {CHECKPOINT_FORMAT_VERSION}. Upgrade fundusd."
        )
    artery_vein_model = state["base_artery_vein_model"]
    return Checkpoint(
        recipe=Recipe.model_validate_json(state["recipe"]),
        network_state=state["network"],
        optimiser_state=state["optimiser"],
        swag_state=state["swag"],
        step=state["step"],
        progress=state["progress"],
        base_step_count=state["base_step_count"],
        base_artery_vein_model=ArteryVeinModel.model_validate(artery_vein_model) if artery_vein_model else None,
        mining_rounds=state["mining_rounds"],
    )


def load_finished_recipe(run_directory: Path) -> Recipe:
    """Return the recipe of a run, and raise TrainingError unless its schedule is complete."""
    if not has_checkpoint(run_directory) or (checkpoint := load_checkpoint(run_directory)).progress < 1:
        raise TrainingError(
            f"{run_directory} contains no finished run with its {CHECKPOINT_FILE_NAME}. Run `fundus-train fit`."
        )
    return checkpoint.recipe


def _migrate_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint of fundusd 0.1.0, which has no `format_version` and three optional keys."""
    return {key: state[key] for key in ("recipe", "network", "optimiser", "swag", "step", "progress")} | {
        "format_version": 2,
        "base_step_count": state.get("earlier_steps", 0),
        "base_artery_vein_model": state.get("earlier_tree"),
        "mining_rounds": state.get("searches", []),
    }
