"""Tuning the tiny vessel branch on a site whose reviewers draw vessels wider than it does."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from monai.bundle import create_workflow
from PIL import Image

from daemon.demo.synthetic_studies import load_retina_image, paint_lesions
from monai_bundle.backends.factory import create_backend
from monai_bundle.comparison import BundleComparison
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle, LabelCalibration
from monai_bundle.structures import LESIONS
from tests.support.training import list_patients_in_split, run_training_cli, write_site_dataset
from training.errors import TrainingError
from training.evaluation import bundle_evaluation
from training.posttraining.finalize import write_branch_config
from training.tuning import branch_head
from training.tuning.mask_errors import predict_structures


@pytest.fixture
def site_directory(data_directory):
    for path in data_directory.glob("clinic/masks/*/*.png"):
        Image.fromarray(cv2.dilate(np.asarray(Image.open(path)), np.ones((7, 7), np.uint8))).save(path)
    return data_directory / "clinic"


@pytest.fixture
def base_bundle(trained_run, tmp_path):
    """The tiny vessel branch, without the classifiers, which take seconds to load."""
    bundle = Bundle(tmp_path / "base")
    Bundle(trained_run.bundle_directory).copy_files(bundle.root)
    for path in (bundle.root / "models" / "classifiers").iterdir():
        path.unlink()
    return bundle


def get_metric(bundle, name):
    return next(metric for metric in BundleComparison.from_bundle(bundle).metrics if metric.name == name)


def test_tune_wider_masks_changes_only_heads_and_improves_held_out_dice(
    base_bundle, site_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(branch_head, "BATCH_COUNT", 6)
    tuned = Bundle(tmp_path / "tuned")

    output = run_training_cli("tune", site_directory, "--base", base_bundle.root, "--out", tuned.root)

    dice = get_metric(tuned, "vessel Dice")
    assert dice.tuned > dice.base + 0.03
    assert BundleComparison.from_bundle(tuned).format_text() in output
    before, after = (bundle.read_branch_weights("vessels") for bundle in (base_bundle, tuned))
    assert {key.partition(".")[0] for key in before if not np.array_equal(before[key], after[key])} == {"heads"}
    assert tuned.branches["vessels"].calibration == base_bundle.branches["vessels"].calibration


@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_monai_train_then_evaluate_tunes_and_scores_the_branch(base_bundle, site_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_evaluation, "BOOTSTRAP_SAMPLE_COUNT", 2)  # No interval is asserted.
    tuned = Bundle(tmp_path / "tuned")
    workflow = create_workflow(
        config_file=str(base_bundle.root / "configs" / "train.json"),
        dataset_dir=str(site_directory),
        output_dir=str(tuned.root),
        batch_count=6,
    )
    assert workflow.check_properties() == []

    workflow.run()
    create_workflow(
        config_file=str(tuned.root / "configs" / "evaluate.json"),
        dataset_dir=str(site_directory),
        output_dir=str(tmp_path / "report"),
        split="test",
    ).run()

    dice = get_metric(tuned, "vessel Dice")
    assert dice.tuned > dice.base + 0.03
    figures = json.loads((tmp_path / "report" / "figures.json").read_text())["clinic"]
    assert figures["vessel Dice"]["value"] == pytest.approx(dice.tuned, abs=0.015)


def test_tune_sheet_without_labels_raises_before_writing(tmp_path):
    directory = write_site_dataset(tmp_path) / "clinic"
    (directory / "masks").rename(tmp_path / "unused")
    (directory / "labels.csv").write_text("image\n" + "\n".join(path.name for path in directory.glob("images/*")))
    with pytest.raises(TrainingError, match="has a grade, or a mask"):
        run_training_cli("tune", directory, "--out", tmp_path / "tuned")
    assert not (tmp_path / "tuned").exists()


def test_tune_only_rejected_lesions_pseudo_labels_graded_eyes_and_keeps_their_lesions(
    base_bundle, tmp_path, monkeypatch
):
    """Every mask is empty, so only the pseudo-labels of the referable eyes show the head what a lesion is."""
    monkeypatch.setattr(branch_head, "BATCH_COUNT", 2)
    monkeypatch.setattr(branch_head, "LEARNING_RATE", 0.05)
    branch = base_bundle.branches["lesions"]
    # At this low resolution, the branch outlines the painted lesions only under a low threshold.
    calibration = dict.fromkeys(branch.calibration, LabelCalibration(threshold=0.05))
    overrides = {"view": replace(branch.view, diameter=480), "calibration": calibration}
    write_branch_config(base_bundle, "lesions", branch.model_copy(update=overrides))
    directory = tmp_path / "site"
    pixels = paint_lesions(load_retina_image())[::3, ::3]
    rejected, *graded = [*list_patients_in_split("training")[:3], list_patients_in_split("validation")[0]]
    (directory / "images").mkdir(parents=True)
    for patient in (rejected, *graded):
        Image.fromarray(pixels).save(directory / "images" / f"{patient}.png")
    for lesion in LESIONS:
        (directory / "masks" / lesion.label).mkdir(parents=True)
        Image.new("L", pixels.shape[1::-1]).save(directory / "masks" / lesion.label / f"{rejected}.png")
    (directory / "labels.csv").write_text("\n".join(["image,grade", rejected, *(f"{name},2" for name in graded)]))
    tuned = Bundle(tmp_path / "tuned")

    output = run_training_cli("tune", directory, "--base", base_bundle.root, "--out", tuned.root)

    assert "fewer than 2 training masks show them: soft exudate." in output
    assert "Branch lesions" in output
    base_count, tuned_count = (
        sum(
            len(prediction.regions.areas) - 1
            for prediction in predict_structures(Segmenter(bundle, create_backend(bundle)), "lesions", pixels).values()
        )
        for bundle in (Bundle(base_bundle.root), tuned)
    )
    assert tuned_count >= 0.9 * base_count > 0
