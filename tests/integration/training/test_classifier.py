"""A classifier, trained through the CLI, run by the CPU and the torch back ends."""

import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from monai_bundle.backends.openvino_cpu import OpenVinoBackend
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.inference.classifier import ClassifierEnsemble
from monai_bundle.manifest import Bundle
from monai_bundle.transforms.field_of_view import find_field_of_view
from tests.support.training import draw_synthetic_eye, run_training_cli
from training.errors import TrainingError
from training.workflows.export import export_classifier_graph

RECIPE_TOML = """
classifier = "tiny"
architecture = "test_efficientnet"
pretrained = "{pretrained}"
size = 64
labels = ["referable"]
data = {{ rahim = 1 }}
steps = 80
head_steps = 20
batch_size = 8
learning_rate = 0.005
"""


def draw_graded_eye(seed, *, is_referable):
    pixels, _ = draw_synthetic_eye(seed)
    for row, column in np.random.default_rng(seed).integers(50, 150, (8 * is_referable, 2)):
        pixels[row : row + 12, column : column + 12] = (255, 255, 200)
    return pixels


def fit_tiny_classifier(directory, pretrained=""):
    for patient in range(24):
        class_directory = directory / "data" / "rahim" / ("6 - Severe" if patient % 2 else "1 - No DR")
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = draw_graded_eye(patient, is_referable=patient % 2)
        Image.fromarray(pixels).save(class_directory / f"Patient{patient}_L.jpg")
    (directory / "recipe.toml").write_text(RECIPE_TOML.format(pretrained=pretrained))
    return run_training_cli("fit", directory / "recipe.toml", "--data", directory / "data", "--out", directory / "run")


def test_fit_classifier_learns_and_runs_alike_on_both_back_ends(tmp_path):
    assert "Fitted tiny in 80 steps" in fit_tiny_classifier(tmp_path)
    bundle = Bundle(tmp_path / "run")
    for suffix in ("json", "onnx", "safetensors"):
        shutil.copy(Bundle().get_model_path("landmarks", suffix), bundle.root / "models")
    export_classifier_graph(bundle, "tiny")
    images = [draw_graded_eye(100 + index, is_referable=index % 2) for index in range(8)]
    cpu_logits, reference_logits = (
        np.array(
            [
                ensemble.classify_image(pixels, find_field_of_view(pixels), None).logit_samples["referable"]
                for pixels in images
            ]
        )
        for ensemble in (
            ClassifierEnsemble(bundle, backend) for backend in (OpenVinoBackend(bundle, 1), TorchBackend(bundle))
        )
    )
    assert cpu_logits == pytest.approx(reference_logits, abs=0.01)
    assert cpu_logits[1::2].min() > cpu_logits[::2].max()
    assert (cpu_logits.std(1) > 0).all()


def test_fit_classifier_with_unrelated_pretrained_file_is_refused(tmp_path):
    save_file({"unrelated": np.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(TrainingError, match="lacks weights"):
        fit_tiny_classifier(tmp_path, tmp_path / "other.safetensors")
