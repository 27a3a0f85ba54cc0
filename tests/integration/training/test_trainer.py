import pytest
import torch

from tests.support.training import TINY_RECIPE, override_recipe, write_site_dataset
from training.data.patch_sampler import PatchSampler
from training.data.preparation import prepare_examples
from training.engine import trainer as trainer_module
from training.engine.swag import flatten_parameters
from training.engine.trainer import create_trainer
from training.errors import TrainingError


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    data_directory = write_site_dataset(tmp_path_factory.mktemp("data"))
    return PatchSampler(list(prepare_examples(TINY_RECIPE, data_directory)), TINY_RECIPE)


def test_run_training_interrupted_and_resumed_gives_identical_weights(sampler, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "CHECKPOINT_INTERVAL_SECONDS", 0)
    recipe = override_recipe(recipe, schedule={"steps": 10})

    def interrupt_last_step(progress, _loss):
        if progress == 1:
            raise KeyboardInterrupt

    uninterrupted = create_trainer(recipe, tmp_path / "uninterrupted")
    uninterrupted.run_training(sampler)
    with pytest.raises(KeyboardInterrupt):
        create_trainer(recipe, tmp_path / "interrupted").run_training(sampler, on_step=interrupt_last_step)
    resumed = create_trainer(recipe, tmp_path / "interrupted")
    assert resumed.step == 9
    resumed.run_training(sampler)

    torch.testing.assert_close(resumed.swag.mean, uninterrupted.swag.mean, atol=0, rtol=0)


@pytest.mark.parametrize("changes", [{"seed": 1}, {"dataset_weights": {"clinic": 1, "other": 1}}])
def test_create_trainer_checkpoint_of_different_recipe_raises(recipe, tmp_path, changes):
    create_trainer(recipe, tmp_path).save_state()
    with pytest.raises(TrainingError, match="another recipe"):
        create_trainer(override_recipe(recipe, **changes), tmp_path)


def test_run_training_frozen_module_keeps_its_weights(sampler, recipe, tmp_path):
    trainer = create_trainer(override_recipe(recipe, schedule={"steps": 3, "frozen_modules": ("conv0",)}), tmp_path)
    encoder = trainer.network.trunk.encoder
    initial_frozen_weights = flatten_parameters(encoder.conv0)
    initial_trained_weights = flatten_parameters(encoder.denseblock1)

    trainer.run_training(sampler)

    assert torch.equal(flatten_parameters(encoder.conv0), initial_frozen_weights)
    assert not torch.equal(flatten_parameters(encoder.denseblock1), initial_trained_weights)


def test_create_trainer_unknown_frozen_module_raises_with_name(recipe, tmp_path):
    with pytest.raises(TrainingError, match="block9"):
        create_trainer(override_recipe(recipe, schedule={"frozen_modules": ("block9",)}), tmp_path)


def test_run_training_minimal_time_limit_collects_several_snapshots(sampler, recipe, tmp_path):
    trainer = create_trainer(recipe, tmp_path)
    trainer.run_training(sampler, time_limit_seconds=1e-6)
    assert trainer.swag.count >= 2
