"""Runs and packs of earlier releases must still open.

fundusd 0.1.0 wrote the files in `release-0.1.0/` from its `recipe.toml` and the synthetic site dataset. The run
started from a bundle of 5 steps that has an artery/vein model, and was interrupted after step 9. Never regenerate them.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_bundle.manifest import Bundle
from tests.support.training import override_recipe, run_training_cli
from training.data.pack import PACK_FORMAT_VERSION, read_pack
from training.data.preparation import prepare_examples
from training.engine.checkpoint import CHECKPOINT_FILE_NAME, CHECKPOINT_FORMAT_VERSION, load_checkpoint
from training.engine.trainer import create_trainer
from training.errors import TrainingError
from training.recipe import load_recipe

RELEASE_DIRECTORY = Path(__file__).with_name("release-0.1.0")
RECIPE_PATH = RELEASE_DIRECTORY / "recipe.toml"
PACK_PATH = RELEASE_DIRECTORY / "pack.zip"


@pytest.fixture
def released_recipe():
    return load_recipe(str(RECIPE_PATH))


@pytest.fixture
def run_directory(tmp_path):
    shutil.copy(RELEASE_DIRECTORY / CHECKPOINT_FILE_NAME, tmp_path)
    return tmp_path


def assert_examples_match(packed_examples, expected_examples):
    for packed, expected in zip(packed_examples, expected_examples, strict=True):
        assert (packed.name, packed.dataset, packed.split) == (expected.name, expected.dataset, expected.split)
        assert np.abs(packed.pixels.astype(int) - expected.pixels).mean() < 3
        np.testing.assert_array_equal(packed.fov_mask, expected.fov_mask)
        assert packed.ground_truth.keys() == expected.ground_truth.keys()
        for label, truth in expected.ground_truth.items():
            np.testing.assert_array_equal(packed.ground_truth[label].mask, truth.mask)


def test_read_pack_version_1_returns_every_example(released_recipe, data_directory):
    assert_examples_match(read_pack(PACK_PATH, released_recipe), prepare_examples(released_recipe, data_directory))


def test_read_pack_current_version_returns_every_example(trained_run, recipe):
    assert_examples_match(
        read_pack(trained_run.pack_path, recipe), prepare_examples(recipe, trained_run.data_directory)
    )


def test_read_pack_incompatible_recipe_raises(released_recipe, recipe):
    for incompatible_recipe in (recipe, override_recipe(released_recipe, dataset_weights={"other": 1})):
        with pytest.raises(TrainingError, match="Pack it again"):
            list(read_pack(PACK_PATH, incompatible_recipe))


def test_read_pack_newer_version_raises(recipe, tmp_path):
    with zipfile.ZipFile(tmp_path / "pack.zip", "w") as archive:
        archive.writestr("index.json", json.dumps({"format_version": PACK_FORMAT_VERSION + 1}))
    with pytest.raises(TrainingError, match="Upgrade fundusd"):
        list(read_pack(tmp_path / "pack.zip", recipe))


def test_create_trainer_version_1_checkpoint_restores_all_state(released_recipe, run_directory):
    stored = torch.load(run_directory / CHECKPOINT_FILE_NAME)

    trainer = create_trainer(released_recipe, run_directory)

    assert (trainer.step, trainer.progress, trainer.base_step_count) == (9, 0.9, 5)
    assert trainer.base_artery_vein_model.model_dump() == stored["earlier_tree"]
    assert len(trainer.mining_rounds) == 1
    torch.testing.assert_close(
        [
            trainer.network.state_dict(),
            trainer.swag.state_dict(),
            trainer.optimiser.state_dict()["state"],
            trainer.mining_rounds,
        ],
        [stored["network"], stored["swag"], stored["optimiser"]["state"], stored["searches"]],
        atol=0,
        rtol=0,
        check_device=False,
    )


def test_fit_version_1_run_and_pack_finishes_in_current_format(run_directory):
    output = run_training_cli("fit", RECIPE_PATH, "--data", PACK_PATH, "--out", run_directory)

    assert "in 10 steps" in output
    branch_config = Bundle(run_directory).branches["vessels"]
    assert branch_config.step_count == 15
    assert branch_config.artery_vein_model == load_checkpoint(RELEASE_DIRECTORY).base_artery_vein_model
    assert torch.load(run_directory / CHECKPOINT_FILE_NAME)["format_version"] == CHECKPOINT_FORMAT_VERSION


def test_create_trainer_checkpoint_without_optional_keys_uses_defaults(released_recipe, run_directory):
    stored = torch.load(run_directory / CHECKPOINT_FILE_NAME)
    stored_recipe = json.loads(stored["recipe"])
    del stored_recipe["eight_bits"], stored_recipe["schedule"]["frozen"]
    state = {key: stored[key] for key in ("network", "optimiser", "swag", "step", "progress")}
    torch.save(state | {"recipe": json.dumps(stored_recipe)}, run_directory / CHECKPOINT_FILE_NAME)

    trainer = create_trainer(released_recipe, run_directory)

    assert (trainer.step, trainer.base_step_count, trainer.mining_rounds) == (9, 0, [])


def test_load_checkpoint_newer_version_raises(tmp_path):
    torch.save({"format_version": CHECKPOINT_FORMAT_VERSION + 1}, tmp_path / CHECKPOINT_FILE_NAME)
    with pytest.raises(TrainingError, match="Upgrade fundusd"):
        load_checkpoint(tmp_path)
