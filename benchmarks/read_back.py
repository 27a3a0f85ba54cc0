"""Scores the segmentation.dcm and uncertainty.dcm that `fundusd analyze` writes for a vessel dataset.

python -m benchmarks.read_back DATA [SET] [--split test] [--keep DIR]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pydicom
from sklearn.metrics import average_precision_score

from monai_bundle.structures import ARTERY, VEIN
from storage.domain.artifacts import ArtifactName
from tests.support.dicom import read_segments
from tests.support.site import run_fundusd
from training.data.datasets import load_split
from training.data.labelled_image import Split, decode_mask
from training.evaluation.metrics import compute_vessel_metrics


def compute_result_metrics(image, result_directory):
    segments = read_segments(result_directory / ArtifactName.SEGMENTATION)
    ground_truth = image.read_ground_truth()
    predicted_masks = {vessel.label: segments[vessel.label] > 0 for vessel in (ARTERY, VEIN)}
    shape = predicted_masks[VEIN.label].shape
    is_valid = ~decode_mask(ground_truth[VEIN.label].ignore_mask, shape)
    error_masks = [mask != decode_mask(ground_truth[label].mask, shape) for label, mask in predicted_masks.items()]
    is_error = np.any(error_masks, 0)[is_valid]
    metrics = compute_vessel_metrics(predicted_masks[ARTERY.label], predicted_masks[VEIN.label], ground_truth)
    for name, uncertainty_map in read_segments(pydicom.dcmread(result_directory / ArtifactName.UNCERTAINTY)).items():
        metrics[f"wrong pixels, AP of {name}"] = average_precision_score(is_error, uncertainty_map[is_valid])
    return metrics | {"wrong pixels, chance": is_error.mean()}


def main(options, output_directory):
    images = load_split(options.data, options.dataset, options.split)
    run_fundusd("analyze", *(image.image_path for image in images), "--out", output_directory, check=True)
    image_metrics = [compute_result_metrics(image, output_directory / image.image_path.stem) for image in images]
    for name in image_metrics[0]:
        print(f"{name}: {np.mean([metrics[name] for metrics in image_metrics]):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("dataset", nargs="?", default="rite")
    parser.add_argument("--split", type=Split, default=Split.TEST)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        main(options, options.keep or Path(directory_name))
