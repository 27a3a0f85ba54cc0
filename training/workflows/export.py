"""Assemble a bundle from finished runs."""

import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from monai_bundle.backends.factory import create_backend
from monai_bundle.inference.screening import ScreeningConfig
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import (
    IDENTITY_CALIBRATION,
    SEGMENTATION_BRANCHES,
    Bundle,
)
from monai_bundle.networks.classifier_encoder import ClassifierEncoder
from monai_bundle.networks.ensemble import PosteriorEnsemble
from training.data.labelled_image import LabelledImage
from training.errors import TrainingError
from training.posttraining.finalize import write_branch_config
from training.posttraining.map_calibration import (
    fit_diseased_calibration,
    fit_error_calibrations,
    fit_high_resolution_calibration,
    load_validation_images,
)
from training.posttraining.model_file import write_model_file
from training.posttraining.observations import observe_image
from training.posttraining.prediction_interval import fit_prediction_interval, measure_cup_to_disc_residuals
from training.posttraining.referral import extract_feature_matrix, fit_referral_classifier, load_graded_images
from training.posttraining.screening import (
    extract_evidence,
    load_screening_images,
    restore_glaucoma_score,
    write_screening_config,
    write_screening_model,
)


def export_bundle(
    run_directories: list[Path],
    base_bundle: Bundle,
    data_directory: Path,
    output_directory: Path,
    site_datasets: Sequence[str] = (),
) -> Bundle:
    """Write a copy of `base_bundle` with the runs' branches, and refit what depends on those branches.

    The bundle is staged in a temporary directory, so `output_directory` changes only after every fit has succeeded.

    Args:
        site_datasets: Used with the public datasets to calibrate the output maps.
    """
    for run_directory in run_directories:
        if not any(run_directory.glob("models/**/*.safetensors")):
            raise TrainingError(f"{run_directory} contains no finished run. Finish it with `fundus-train fit`.")
    replaced_branches = {path.stem for run in run_directories for path in run.glob("models/*.safetensors")}
    replaced_classifiers = {name for run in run_directories for name in Bundle(run).classifiers}
    graded_images = load_graded_images(data_directory) if "lesions" in replaced_branches else []
    mask_branches = replaced_branches.intersection(SEGMENTATION_BRANCHES)
    validation_images = load_validation_images(data_directory, site_datasets) if mask_branches else []
    with tempfile.TemporaryDirectory() as staging_directory:
        bundle = Bundle(Path(staging_directory))
        base_bundle.copy_files(bundle.root)
        for run_directory in run_directories:
            shutil.copytree(run_directory / "models", bundle.root / "models", dirs_exist_ok=True)
        for name in replaced_branches:
            _set_calibrations(
                bundle,
                name,
                error_calibration=IDENTITY_CALIBRATION,
                diseased_calibration=IDENTITY_CALIBRATION,
                high_resolution_calibration=IDENTITY_CALIBRATION,
            )
            export_onnx_graph(bundle, name)
        for name in replaced_classifiers:
            export_classifier_graph(bundle, name)
        segmenter = Segmenter(bundle, create_backend(bundle))
        if "lesions" in replaced_branches:
            parameters = fit_diseased_calibration(segmenter, validation_images)
            _set_calibrations(bundle, "lesions", diseased_calibration=parameters)
        if "vessels" in replaced_branches:
            parameters = fit_high_resolution_calibration(segmenter, validation_images)
            _set_calibrations(bundle, "vessels", high_resolution_calibration=parameters)
        for name, parameters in fit_error_calibrations(segmenter, mask_branches, validation_images).items():
            _set_calibrations(bundle, name, error_calibration=parameters)
        if "disc" in replaced_branches:
            _refit_cup_to_disc(segmenter, base_bundle, validation_images)
        if graded_images:
            classifier = fit_referral_classifier(extract_feature_matrix(segmenter, graded_images), graded_images)
            bundle.get_model_path("referral", "json").write_text(classifier.model_dump_json() + "\n")
        if replaced_classifiers:
            results = extract_evidence(segmenter, load_screening_images(data_directory, site_datasets))
            write_screening_model(bundle, results, ScreeningConfig.from_bundle(base_bundle))
        write_model_file(bundle)
        bundle.copy_files(output_directory)
    return Bundle(output_directory)


def export_onnx_graph(bundle: Bundle, branch_name: str) -> None:
    """Write the branch's ONNX graph without its weights, for backends that do not use torch."""
    branch_config = bundle.branches[branch_name]
    image = torch.zeros(1, branch_config.network.bands, 64, 64)
    _export_graph(
        PosteriorEnsemble.from_bundle(bundle, branch_name),
        {"image": image, "calibration": torch.from_numpy(branch_config.build_calibration_table())},
        bundle.get_model_path(branch_name, "onnx"),
        dynamic_axes={"image": {2: "rows", 3: "columns"}},
    )


def export_classifier_graph(bundle: Bundle, name: str) -> None:
    size = bundle.classifiers[name].size
    inputs = {"image": torch.ones(1, 3, size, size)}
    _export_graph(ClassifierEncoder.from_bundle(bundle, name), inputs, bundle.get_classifier_path(name, "onnx"))


def _refit_cup_to_disc(segmenter: Segmenter, base_bundle: Bundle, images: Sequence[LabelledImage]) -> None:
    """Fit the ratio's prediction interval for a new disc branch, and remove its offset from the glaucoma score."""
    observations = [observe_image(image, segmenter, ["disc"]) for image in images]
    interval = fit_prediction_interval(measure_cup_to_disc_residuals(observations))
    # Too few experts' cups leave the base bundle's interval, which rests on several datasets.
    interval = interval or base_bundle.branches["disc"].cup_to_disc_interval
    _set_calibrations(segmenter.bundle, "disc", cup_to_disc_interval=interval)
    if config := ScreeningConfig.from_bundle(base_bundle):
        base_segmenter = Segmenter(base_bundle, create_backend(base_bundle))
        base_observations = [observe_image(image, base_segmenter, ["disc"]) for image in images]
        scores = {
            diagnosis: restore_glaucoma_score(model, base_observations, observations)
            for diagnosis, model in config.scores.items()
        }
        write_screening_config(segmenter.bundle, config.model_copy(update={"scores": scores}))


def _export_graph(
    module: torch.nn.Module,
    inputs: dict[str, torch.Tensor],
    path: Path,
    dynamic_axes: dict[str, dict[int, str]] | None = None,
) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            opset_version=17,
            input_names=list(inputs),
            dynamic_axes=dynamic_axes,
        )


def _set_calibrations(bundle: Bundle, branch_name: str, **calibrations: tuple[float, float] | None) -> None:
    """Update BranchConfig fields on disk, and in the cached `bundle.branches` that a Segmenter reads."""
    bundle.branches[branch_name] = bundle.branches[branch_name].model_copy(update=calibrations)
    write_branch_config(bundle, branch_name, bundle.branches[branch_name])
