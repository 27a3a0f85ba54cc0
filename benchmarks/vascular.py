"""Measures the agreement and CPU time of the vascular measurements: python -m benchmarks.vascular DATA"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from daemon.analysis.measurements.summary import NO_DISC_MESSAGE
from daemon.analysis.measurements.vascular import (
    MICROMETRE_NAME_BY_WIDTH,
    VASCULAR_MEASUREMENTS,
    VesselMasks,
    measure_vasculature,
)
from monai_bundle.backends.factory import create_backend
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from monai_bundle.postprocessing.disc_validation import find_disc_defect
from monai_bundle.structures import ARTERY, DISC, VEIN
from monai_bundle.transforms.field_of_view import find_field_of_view
from training.data.datasets import load_split
from training.data.labelled_image import LabelledImage, Split, decode_mask, encode_mask

EXPERT_DATASETS = ("fundus_avseg", "hrf")
MIN_PAIR_COUNT = 5

type MeasurementPair = tuple[dict[str, float], dict[str, float]]


def compute_icc(ratings: np.ndarray) -> float:
    """Return ICC(2,1), for absolute agreement. `ratings` has shape (subjects, raters)."""
    subject_count, rater_count = ratings.shape
    subject_mean_square = rater_count * ratings.mean(1).var(ddof=1)
    rater_mean_square = subject_count * ratings.mean(0).var(ddof=1)
    residuals = ratings - ratings.mean(1, keepdims=True) - ratings.mean(0) + ratings.mean()
    error_mean_square = (residuals**2).sum() / ((subject_count - 1) * (rater_count - 1))
    rater_variance = (rater_mean_square - error_mean_square) / subject_count
    denominator = subject_mean_square + (rater_count - 1) * error_mean_square + rater_count * rater_variance
    return float((subject_mean_square - error_mean_square) / denominator)


def predict_masks(segmenter: Segmenter, image: LabelledImage) -> VesselMasks:
    """Run the vessel, landmark and disc branches."""
    pixels = image.read_pixels()
    field_of_view = find_field_of_view(pixels)
    vessels = segmenter.predict_vessels(pixels, field_of_view)
    disc = segmenter.locate_disc(pixels, field_of_view)[DISC]
    circle = None if find_disc_defect(disc, field_of_view) else disc.crop.fit_circle(disc.mask)
    return VesselMasks(vessels[ARTERY].mask, vessels[VEIN].mask, vessels[ARTERY].crop, field_of_view, circle)


def read_expert_masks(image: LabelledImage, predicted: VesselMasks) -> VesselMasks:
    """Resample the expert's classified vessels to the grid of `predicted`. The disc remains the predicted one."""
    ground_truth = image.read_ground_truth()
    shape = image.read_pixels().shape[:2]
    artery, vein = (
        predicted.crop.crop_and_resize(
            encode_mask(decode_mask(truth.mask, shape) & ~decode_mask(truth.ignore_mask, shape))
        )
        > 127
        for truth in (ground_truth[ARTERY.label], ground_truth[VEIN.label])
    )
    return replace(predicted, artery=artery, vein=vein)


def measure_masks(masks: VesselMasks, cpu_seconds: list[float]) -> dict[str, float]:
    """Return the values, with widths in field diameters so that image size does not inflate the ICC."""
    start_time = time.thread_time()
    values, _ = measure_vasculature(masks, NO_DISC_MESSAGE)
    cpu_seconds.append(time.thread_time() - start_time)
    diameter = masks.field_of_view.circle.diameter
    return {name: value / diameter if name in MICROMETRE_NAME_BY_WIDTH else value for name, value in values.items()}


def print_agreement(title: str, pairs: list[MeasurementPair]) -> None:
    print(f"\n{title}: {len(pairs)} pairs\n| Measurement | ICC | Pairs | Bias |\n|---|---|---|---|")
    for name in VASCULAR_MEASUREMENTS:
        ratings = np.array([(first[name], second[name]) for first, second in pairs if name in first and name in second])
        if len(ratings) < MIN_PAIR_COUNT:
            print(f"| `{name}` | | {len(ratings)} | |", flush=True)
        else:
            bias = ratings[:, 0].mean() / ratings[:, 1].mean() - 1
            print(f"| `{name}` | {compute_icc(ratings):.2f} | {len(ratings)} | {bias:+.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--photographs", type=int, default=15, help="test photographs of each set with experts' masks")
    parser.add_argument("--eyes", type=int, default=15, help="test eyes of DeepDRiD")
    arguments = parser.parse_args()
    bundle = Bundle()
    segmenter = Segmenter(bundle, create_backend(bundle))
    cpu_seconds: list[float] = []
    expert_pairs = []
    for dataset_name in EXPERT_DATASETS:
        for image in load_split(arguments.data, dataset_name, Split.TEST)[: arguments.photographs]:
            masks = predict_masks(segmenter, image)
            expert_pairs.append((measure_masks(masks, cpu_seconds), measure_masks(read_expert_masks(image, masks), [])))
    print_agreement("The model's masks against the experts'", expert_pairs)
    print(f"Median CPU time: {1000 * np.median(cpu_seconds):.0f} ms", flush=True)
    images_by_eye = defaultdict(list)
    for image in load_split(arguments.data, "deepdrid", Split.TEST):
        images_by_eye[image.eye_id].append(image)
    field_pairs = []
    for images in [images for images in images_by_eye.values() if len(images) == 2][: arguments.eyes]:
        first, second = (measure_masks(predict_masks(segmenter, image), cpu_seconds) for image in images)
        field_pairs.append((first, second))
    print_agreement("DeepDRiD's first field against its second", field_pairs)
    print(f"CPU time in ms: median {1000 * np.median(cpu_seconds):.0f}, 90% {1000 * np.quantile(cpu_seconds, 0.9):.0f}")


if __name__ == "__main__":
    main()
