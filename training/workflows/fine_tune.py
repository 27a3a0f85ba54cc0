"""Tune a bundle on a site's masks and grades. `fundus-train tune` and the bundle's `configs/train.json` both use it."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from monai_bundle.backends.factory import create_backend
from monai_bundle.comparison import COMPARISON_PATH, BundleComparison
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import SEGMENTATION_BRANCHES, Bundle
from training.data.datasets import load_dataset
from training.data.labelled_image import LabelledImage, Split
from training.engine.trainer import configure_process
from training.errors import TrainingError
from training.posttraining.model_file import write_model_file
from training.tuning.branch_head import HeadTraining
from training.tuning.branch_selection import HeadUpdate, apply_best_fraction
from training.tuning.examples import (
    MIN_POSITIVE_IMAGE_COUNT,
    create_sampler,
    list_tunable_labels,
    pseudo_label_lesions,
    sample_evenly,
)
from training.tuning.held_out import compare_bundles
from training.tuning.scores import tune_scores

MAX_VALIDATION_IMAGE_COUNT = 30
MIN_VALIDATION_POSITIVE_COUNT = 3
MAX_PSEUDO_LABELLED_VALIDATION_COUNT = 8


class BundleTuner:
    """Trains on the training split, selects on the validation split, and compares on the test split."""

    def __init__(
        self, base_directory: Path | str, dataset_directory: Path | str, data_directory: Path | None = None
    ) -> None:
        """Read and check the site's dataset. `data_directory`, by default its parent, may have public datasets."""
        configure_process()
        self._base = Bundle(Path(base_directory))
        directory = Path(dataset_directory).absolute()
        self._data_directory = data_directory or directory.parent
        self._images = load_dataset(directory.parent, directory.name)
        self._labels_by_image = [
            {label: truth.mask is not None for label, truth in image.read_ground_truth().items()}
            for image in self._images
        ]
        """For each annotated label, whether the photograph shows it."""
        self._updates: list[HeadUpdate] = []
        self._notes: list[str] = []
        self.branch_names = [name for name in SEGMENTATION_BRANCHES if self._list_masked_images(name, Split.TRAINING)]
        """The branches that the training split has masks for."""
        patient_count = len({image.patient for image in self._images})
        has_grades = any(image.diagnoses for image in self._images if image.split != Split.TEST)
        if not self.branch_names and not has_grades:
            raise TrainingError(
                f"No training photograph in {directory} has a grade, or a mask that the bundle can learn. The dataset"
                f" has {patient_count} patients, of whom about half are for training. Without a `patient` column in"
                " labels.csv, the patient is the part of a file name before the first underscore."
            )

    def create_training(
        self, branch_name: str | None, batch_count: int, device: torch.device | None = None
    ) -> HeadTraining:
        """Prepare the training of a branch or, for None, of the first of `branch_names`."""
        branch_name = branch_name or next(iter(self.branch_names), "")
        if branch_name not in self.branch_names:
            choices = ", ".join(self.branch_names) or "none"
            raise TrainingError(f'The training split has no masks for branch "{branch_name}". It has: {choices}.')
        masked_images = self._list_masked_images(branch_name, Split.TRAINING)
        unmasked_images = self._list_unmasked_images(branch_name, Split.TRAINING)
        segmenter = Segmenter(self._base, create_backend(self._base))
        sampler = create_sampler(segmenter, branch_name, masked_images, unmasked_images, self._data_directory)
        labels = list_tunable_labels(sampler)
        if untuned_labels := [label for label in sampler.recipe.network.labels if label not in labels]:
            self._notes.append(
                f"Not learnt, since fewer than {MIN_POSITIVE_IMAGE_COUNT} training masks show them:"
                f" {', '.join(untuned_labels)}."
            )
        return HeadTraining(self._base, sampler, labels, batch_count, device)

    def add_training(self, training: HeadTraining) -> None:
        """Record the result of a finished training."""
        if training.labels:
            self._updates.append(
                HeadUpdate(training.branch_name, training.compute_weight_update(), training.step_count)
            )

    def write_bundle(self, output_directory: Path | str, *, use_grades: bool = True) -> BundleComparison:
        """Write the tuned bundle and its comparison. `output_directory` changes only after every step has succeeded."""
        with tempfile.TemporaryDirectory() as staging_directory:
            root = Path(staging_directory)
            self._base.copy_files(root)
            notes = list(self._notes)
            tuned_branches = []
            for update in self._updates:
                name = update.branch_name
                validation_images = self._list_validation_images(name)
                reference_images = self._pseudo_label_diseased_images() if name == "lesions" else []
                if fraction := apply_best_fraction(
                    self._base, Bundle(root), update, validation_images, reference_images
                ):
                    tuned_branches.append(name)
                    notes.append(f"Branch {name}: tuned, keeping {fraction:.0%} of the update.")
                else:
                    notes.append(
                        f"Branch {name}: unchanged, since tuning made its validation masks worse, or lost lesions."
                    )
            images = self._list_labelled_images((Split.TRAINING, Split.VALIDATION))
            if {"lesions", "disc"}.intersection(tuned_branches) or any(image.diagnoses for image in images):
                notes += tune_scores(self._base, Bundle(root), images, tuned_branches, use_grades=use_grades)
            write_model_file(Bundle(root))
            test_images = self._list_labelled_images((Split.TEST,))
            if shared_patients := {image.patient for image in images} & {image.patient for image in test_images}:
                notes.append(
                    f"{len(shared_patients)} patients in test/ are also in another split, which biases the comparison."
                )
            comparison = compare_bundles(self._base, Bundle(root), test_images, notes)
            (root / COMPARISON_PATH).write_text(comparison.model_dump_json(indent=1) + "\n")
            Bundle(root).copy_files(Path(output_directory))
        return comparison

    def _list_labelled_images(self, splits: Iterable[Split]) -> list[LabelledImage]:
        pairs = zip(self._images, self._labels_by_image, strict=True)
        return [image for image, labels in pairs if image.split in splits and (labels or image.diagnoses)]

    def _list_masked_images(
        self, branch_name: str, split: Split, *, only_positive: bool = False
    ) -> list[LabelledImage]:
        branch_labels = self._base.branches[branch_name].network.labels
        return [
            image
            for image, labels in zip(self._images, self._labels_by_image, strict=True)
            if image.split == split
            and any(labels.get(label) if only_positive else label in labels for label in branch_labels)
        ]

    def _list_unmasked_images(self, branch_name: str, split: Split) -> list[LabelledImage]:
        masked_paths = {image.image_path for image in self._list_masked_images(branch_name, split)}
        return [image for image in self._images if image.split == split and image.image_path not in masked_paths]

    def _pseudo_label_diseased_images(self) -> list[LabelledImage]:
        images = [image for image in self._list_unmasked_images("lesions", Split.VALIDATION) if image.referable]
        segmenter = Segmenter(self._base, create_backend(self._base))
        return pseudo_label_lesions(segmenter, sample_evenly(images, MAX_PSEUDO_LABELLED_VALIDATION_COUNT))

    def _list_validation_images(self, branch_name: str) -> list[LabelledImage]:
        """Add training photographs if too few others show the structures, so that an empty prediction fails."""
        images = sample_evenly(self._list_masked_images(branch_name, Split.VALIDATION), MAX_VALIDATION_IMAGE_COUNT)
        positive_images = self._list_masked_images(branch_name, Split.VALIDATION, only_positive=True)
        shortfall = max(MIN_VALIDATION_POSITIVE_COUNT - sum(image in images for image in positive_images), 0)
        images += sample_evenly(self._list_masked_images(branch_name, Split.TRAINING, only_positive=True), shortfall)
        return images or sample_evenly(self._list_masked_images(branch_name, Split.TRAINING), shortfall)
