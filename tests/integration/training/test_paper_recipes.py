import numpy as np
import pytest
import torch
from PIL import Image

from monai_bundle.backends.factory import create_backend
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.manifest import Bundle
from monai_bundle.networks.dense_fcn import DenseFCN, compute_probit_scale
from tests.support.training import draw_synthetic_eye, override_recipe, run_training_cli
from training.data.patch_sampler import PatchSampler
from training.data.preparation import prepare_examples
from training.engine.trainer import create_trainer
from training.errors import TrainingError
from training.posttraining.posterior_sampling import sample_posterior
from training.recipe import BUILTIN_RECIPE_DIRECTORY, load_recipe

SMALL_RECIPE = """
extends = "paper-rite-swag"
samples = 2
noise_samples = 2
view = { diameter = 64 }
network = { depths = [2, 2], growth = 6, dropout = 0.1 }
patches = { size = 32 }
fine_tuning = { size = 64 }
schedule = { steps = 150, fine_tuning_from = 0.9, averaging_from = 0.92, snapshots = 4 }
"""


@pytest.fixture
def rite_data_directory(tmp_path):
    """Synthetic eyes in RITE's directory layout."""
    for index in range(12):
        pixels, masks = draw_synthetic_eye(index)
        split_directory = tmp_path / "data/rite" / ("training" if index < 10 else "test")
        annotation = np.dstack([masks["artery"], 0 * masks["vein"], masks["vein"]])
        for subdirectory, image in (("images", pixels), ("av", annotation)):
            (split_directory / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(split_directory / subdirectory / f"{index}.png")
    return tmp_path / "data"


@pytest.fixture
def small_recipe_path(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL_RECIPE)
    return tmp_path / "small.toml"


@pytest.fixture
def small_recipe(small_recipe_path):
    return load_recipe(str(small_recipe_path))


def parse_table_rows(output, first_cell):
    """Return the Markdown rows that start with `first_cell`, keyed by their second cell."""
    lines = (line for line in output.splitlines() if f"| {first_cell} |" in line)
    return {key: values for key, *values in ([cell.strip() for cell in line.split("|")[2:-1]] for line in lines)}


def test_paper_recipe_after_fit_is_tabulated_compared_and_exported(
    rite_data_directory, small_recipe_path, quick_bundle, tmp_path
):
    run_directory = tmp_path / "run"
    output_directory = tmp_path / "out"
    data_option = ("--data", rite_data_directory)
    run_training_cli("fit", small_recipe_path, *data_option, "--out", run_directory)

    output = run_training_cli(
        "papers", run_directory, *data_option, "--bundle", quick_bundle, "--out", output_directory
    )
    vessel_rows = parse_table_rows(output, "vessel")
    assert vessel_rows["paper: swag-diagonal"][:2] == ["0.961", "0.836"]
    for method in ("dropout", "swa-dropout", "swag-diagonal", "swag"):
        assert float(vessel_rows[f"run: {method}"][4]) > 0.9
    assert "data:image/png" in (output_directory / "papers.html").read_text()

    output = run_training_cli("compare", run_directory, "rite", *data_option)
    original_rows = parse_table_rows(output, "rite")
    chance_precision, error_map_precision, epistemic_precision = map(float, original_rows["dropout"][1:4])
    assert min(error_map_precision, epistemic_precision) > 2 * chance_precision
    assert original_rows["single"][3] == original_rows["single"][1]
    assert parse_table_rows(output, "dim")["swa"] != original_rows["swa"]

    run_training_cli("export", run_directory, *data_option, "--out", output_directory, "--base", quick_bundle)
    image = np.random.default_rng(0).standard_normal((48, 80, 3), np.float32)
    actual = create_backend(Bundle(output_directory), "cpu").run_branch("vessels", image)
    expected = TorchBackend(Bundle(output_directory)).run_branch("vessels", image)
    assert np.abs(actual.probability.astype(int) - expected.probability).max() <= 1
    assert actual.epistemic.any()


@pytest.mark.parametrize(
    "name",
    sorted(path.stem for path in BUILTIN_RECIPE_DIRECTORY.glob("*.toml") if not path.stem.startswith("classifier")),
)
def test_network_of_each_builtin_recipe_preserves_image_size(name):
    architecture = load_recipe(name).network
    with torch.device("meta"):
        logit, sigma = DenseFCN(architecture)(torch.zeros(1, architecture.bands, 80, 112))
    assert logit.shape == sigma.shape == (1, len(architecture.labels), 80, 112)


def test_network_of_paper_recipe_has_published_layer_and_parameter_counts():
    with torch.device("meta"):
        network = DenseFCN(load_recipe("paper-rite-dropout").network)
    layers = [
        module for module in network.trunk.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d)
    ]
    assert len(layers) + 1 == 103
    assert sum(weights.numel() for weights in network.parameters()) == pytest.approx(9.3e6, rel=0.01)


def test_network_union_label_is_probability_of_artery_or_vein(small_recipe):
    logit, sigma = DenseFCN(small_recipe.network)(torch.randn(1, 3, 16, 16))
    artery, vein, vessel = torch.sigmoid(logit * compute_probit_scale(sigma))[0]
    torch.testing.assert_close(vessel, artery + vein - artery * vein)


def test_swag_samples_have_separate_batch_norm_statistics(rite_data_directory, small_recipe, tmp_path):
    recipe = override_recipe(small_recipe, schedule={"steps": 40})
    sampler = PatchSampler(list(prepare_examples(recipe, rite_data_directory)), recipe)
    trainer = create_trainer(recipe, tmp_path / "run")
    trainer.run_training(sampler)
    ensemble = sample_posterior(trainer, sampler, "swag", 2)
    first_mean, second_mean = (
        backbone.up[0][0][0].running_mean for backbone in (ensemble.trunk, *ensemble.other_trunks)
    )
    assert not torch.equal(first_mean, second_mean)
    assert [sampler.sample_batch(0, progress).image.shape for progress in (0, 1)] == [(5, 3, 32, 32), (1, 3, 64, 64)]


def test_patch_sampler_with_oversampling_prefers_foreground(rite_data_directory, small_recipe):
    examples = list(prepare_examples(small_recipe, rite_data_directory))
    for example in examples:
        for ground_truth in example.ground_truth.values():
            ground_truth.mask[:] = 0
            ground_truth.mask[14:18, 20:24] = 255

    def measure_foreground_fraction(**overrides):
        recipe = override_recipe(small_recipe, patches={"jitter": 0, "batch_size": 200, **overrides})
        return float((PatchSampler(examples, recipe).sample_batch(0).target.amax((1, 2, 3)) > 0).float().mean())

    assert measure_foreground_fraction() < 0.5
    assert measure_foreground_fraction(oversample=True, foreground_fraction=1) > 0.8


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('extends = "custom.toml"', "extends itself"),
        ('extends = "vessels"\nmethod = "dropout"', "network.dropout"),
        ('extends = "spectral"\nview = { selected = [1, 2] }', "2 bands, but network.bands is 26"),
        ('extends = "spectral"\nview = { selected = [31] }', "from 1 to 30"),
        ('extends = "vessels"\nnetwork = { grwoth = 8 }', "grwoth"),
    ],
)
def test_load_recipe_inconsistent_recipe_raises_with_cause(tmp_path, text, expected_message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(TrainingError, match=expected_message):
        load_recipe(str(tmp_path / "custom.toml"))
