"""Measures how often the distance in the classifiers' features marks a photograph as unfamiliar.

    python -m benchmarks.novelty DATA [--split test] [--limit 30] [--bundle DIR]

Ordinary cameras that the classifiers never saw should pass. The wide-field and laser-scanned images are simulated from
DeepDRiD's, and the other subjects are scikit-image's samples, behind a fundus camera's round aperture.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from monai_bundle.backends.factory import create_backend
from monai_bundle.inference.classifier import ClassifierEnsemble
from monai_bundle.inference.novelty import compute_subspace_distance, read_familiar_subspace
from monai_bundle.inference.screening import ScreeningConfig
from monai_bundle.manifest import SHIPPED, Bundle
from monai_bundle.transforms.field_of_view import find_field_of_view
from tests.support.unfamiliar_images import iterate_other_subjects, simulate_laser_scan, simulate_wide_field
from training.data.datasets import load_split
from training.data.labelled_image import Split
from training.evaluation.markdown_table import MarkdownTable

NEW_CAMERA_DATASETS = ("deepdrid", "hrf", "rite", "fundus_avseg", "drishti_gs", "chase")


def read_photographs(options, dataset_name):
    images = load_split(options.data, dataset_name, options.split)
    return (image.read_pixels() for image in images[:: len(images) // options.limit + 1])


def main(options):
    bundle = Bundle(options.bundle)
    ensemble = ClassifierEnsemble(bundle, create_backend(bundle))
    subspace = read_familiar_subspace(bundle)
    max_distance = ScreeningConfig.from_bundle(bundle).max_familiar_distance
    read_dataset = partial(read_photographs, options)
    groups = {name: read_dataset(name) for name in NEW_CAMERA_DATASETS} | {
        "false colour": map(simulate_laser_scan, read_dataset("deepdrid")),
        "wide-field": map(simulate_wide_field, read_dataset("deepdrid")),
        "wide-field in false colour": map(simulate_laser_scan, map(simulate_wide_field, read_dataset("deepdrid"))),
        "other subjects": iterate_other_subjects(),
    }
    rows = []
    for name, images in groups.items():
        outputs = (ensemble.classify_image(pixels, find_field_of_view(pixels), None) for pixels in images)
        distances = np.array([compute_subspace_distance(output.features, subspace) for output in outputs])
        unfamiliar = f"{np.count_nonzero(distances > max_distance)} of {len(distances)}"
        rows.append((name, unfamiliar, *np.quantile(distances, (0, 0.5, 1)).tolist()))
    header = ("images", "unfamiliar", "least distance", "median", "greatest")
    print(MarkdownTable(f"Distance, with a limit of {max_distance}", header, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", type=Split, default=Split.TEST)
    parser.add_argument("--limit", type=int, default=30, help="The maximum number of photographs from a dataset.")
    parser.add_argument("--bundle", type=Path, default=SHIPPED)
    main(parser.parse_args())
