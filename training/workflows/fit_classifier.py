"""Train one image-level classifier from a recipe."""

import math
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from monai_bundle.backends.factory import create_backend
from monai_bundle.inference.classifier import prepare_classifier_input
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle, ClassifierConfig
from monai_bundle.networks.classifier_encoder import ClassifierEncoder
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.structures import DISC
from monai_bundle.transforms.field_of_view import find_field_of_view
from training.classifier.trainer import ClassifierTrainer
from training.classifier.training_set import TrainingSet
from training.classifier_recipe import ClassifierRecipe
from training.data.datasets import load_split
from training.data.labelled_image import Split
from training.engine.initialization import download_weights
from training.engine.trainer import configure_process
from training.errors import TrainingError

CHECKPOINT_NAME = "classifier.pt"
CHECKPOINT_INTERVAL_SECONDS = 60


def fit_classifier(
    recipe: ClassifierRecipe,
    data_directory: Path,
    run_directory: Path,
    *,
    time_limit_minutes: float | None = None,
    base_bundle: Bundle | None = None,
    thread_count: int | None = None,
) -> int:
    """Train or resume a run, write its classifier to `run_directory/models/classifiers/`, and return its step count.

    Args:
        base_bundle: Its classifier of the same name supplies the initial weights.
    """
    configure_process(thread_count)
    trainer = ClassifierTrainer(recipe, load_training_set(recipe, data_directory, base_bundle or Bundle()))
    checkpoint_path = run_directory / CHECKPOINT_NAME
    if checkpoint_path.exists():
        trainer.load_checkpoint(checkpoint_path)
    elif base_bundle:
        _load_bundle_weights(trainer, base_bundle)
    elif recipe.pretrained:
        weights = download_weights(recipe.pretrained)
        if trainer.encoder.backbone.load_state_dict(weights, strict=False).missing_keys:
            raise TrainingError(f'pretrained = "{recipe.pretrained}" lacks weights of {recipe.architecture}.')
    output = Bundle(run_directory)
    output.get_classifier_path(recipe.classifier, "json").parent.mkdir(parents=True, exist_ok=True)
    last_save_time = time.monotonic()
    with ProgressReporter("Fitting, per cent", 100) as progress:

        def report_step(completed_fraction: float, loss: torch.Tensor) -> None:
            nonlocal last_save_time
            progress.set_completed(int(100 * completed_fraction), f"(step {trainer.step}, loss {float(loss):.3f})")
            if completed_fraction == 1 or time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                trainer.save_checkpoint(checkpoint_path)
                last_save_time = time.monotonic()

        trainer.fit(time_limit_minutes and time_limit_minutes * 60, report_step)
    save_file(trainer.export_weights(), output.get_classifier_path(recipe.classifier, "safetensors"))
    config = ClassifierConfig(
        architecture=recipe.architecture,
        around=recipe.around,
        size=recipe.size,
        labels=recipe.labels,
        step_count=trainer.step,
    )
    output.get_classifier_path(recipe.classifier, "json").write_text(config.model_dump_json() + "\n")
    return trainer.step


def load_training_set(recipe: ClassifierRecipe, data_directory: Path, disc_bundle: Bundle) -> TrainingSet:
    """Load the training photographs that have any of the recipe's labels. `disc_bundle` locates their discs."""
    labels = recipe.labels
    images = [
        image
        for name in recipe.data
        for image in load_split(data_directory, name, Split.TRAINING)
        if any(image.diagnoses.get(label) is not None for label in labels)
    ]
    if not images:
        raise TrainingError(f"No training photograph has any of these labels: {', '.join(labels)}.")
    segmenter = Segmenter(disc_bundle, create_backend(disc_bundle)) if recipe.around == "disc" else None
    inputs = np.empty((len(images), recipe.size, recipe.size, 3), np.uint8)
    sampling_weights = []
    with ProgressReporter("Preparing photographs", len(images)) as progress:
        for index, image in enumerate(images):
            pixels = image.read_pixels()
            field_of_view = find_field_of_view(pixels)
            prediction = segmenter.locate_disc(pixels, field_of_view)[DISC] if segmenter else None
            disc = prediction.crop.fit_circle(prediction.mask) if prediction else None
            inputs[index] = prepare_classifier_input(pixels, field_of_view, disc, recipe.size)
            factors = (factor for label, factor in recipe.oversampled.items() if image.diagnoses.get(label))
            sampling_weights.append(0 if segmenter and not disc else recipe.data[image.dataset] * math.prod(factors))
            progress.advance()
    targets = [[bool(image.diagnoses.get(label)) for label in labels] for image in images]
    label_weights = [
        [
            image.diagnoses[label] is not None if label in image.diagnoses else recipe.missing_label_weight
            for label in labels
        ]
        for image in images
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return TrainingSet(
        torch.from_numpy(inputs).to(device).permute(0, 3, 1, 2),
        *(
            torch.tensor(table, dtype=torch.float32, device=device)
            for table in (targets, label_weights, sampling_weights)
        ),
    )


def _load_bundle_weights(trainer: ClassifierTrainer, bundle: Bundle) -> None:
    name = trainer.recipe.classifier
    config = bundle.classifiers.get(name)
    if not config or (config.architecture, config.labels) != (trainer.recipe.architecture, trainer.recipe.labels):
        raise TrainingError(f'The bundle in {bundle.root} has no classifier "{name}" of this architecture and labels.')
    trainer.encoder.load_state_dict(ClassifierEncoder.from_bundle(bundle, name).state_dict())
    mean_head = torch.from_numpy(bundle.read_classifier_heads(name).mean(0))
    trainer.head.load_state_dict({"weight": mean_head[:, :-1], "bias": mean_head[:, -1]})
