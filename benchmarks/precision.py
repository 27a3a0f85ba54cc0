"""Compares the accuracy of the default backend with eager fp32, on each dataset's labelled structures.

python -m benchmarks.precision DATA [SET...] [--split validation] [--bundle DIR]
"""

import argparse
import sys
from pathlib import Path

import torch

from monai_bundle.backends.factory import create_backend
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.inference.screening import Screener
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import SHIPPED, Bundle
from training.data.datasets import load_split
from training.data.labelled_image import Split
from training.evaluation.bundle_evaluation import aggregate_metrics, evaluate_image
from training.evaluation.markdown_table import MarkdownTable

MAX_METRIC_LOSS = 0.003
COMPARED_METRIC_SUFFIXES = ("Dice", "AUC", "vein accuracy")


def compute_metrics(images, segmenter):
    screener = Screener(segmenter.bundle, segmenter.backend)
    return aggregate_metrics([evaluate_image(image, segmenter, screener) for image in images], screener.thresholds)


def main(options):
    bundle = Bundle(options.bundle)
    reference_segmenter = Segmenter(bundle, TorchBackend(bundle).optimize_for_device("cpu", torch.float32))
    default_segmenter = Segmenter(bundle, create_backend(bundle))
    rows = []
    for dataset_name in options.datasets:
        images = load_split(options.data, dataset_name, options.split)
        reference = compute_metrics(images, reference_segmenter)
        actual = compute_metrics(images, default_segmenter)
        rows += [
            (dataset_name, name, reference[name], actual[name], f"{actual[name] - reference[name]:+.4f}")
            for name in reference
            if name.endswith(COMPARED_METRIC_SUFFIXES)
        ]
    print(MarkdownTable("Accuracy by backend", ("dataset", "metric", "eager fp32", "default", "change"), rows))
    if max(reference_value - actual_value for _, _, reference_value, actual_value, _ in rows) > MAX_METRIC_LOSS:
        sys.exit(f"A metric decreased by more than {MAX_METRIC_LOSS}. Train that branch with eight_bits = false.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("datasets", nargs="*", default=["rite", "idrid"])
    parser.add_argument("--split", type=Split, default=Split.VALIDATION)
    parser.add_argument("--bundle", type=Path, default=SHIPPED)
    main(parser.parse_args())
