"""Render an evaluation as one self-contained HTML file: metrics, curves, and the best and worst images."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.structures import STRUCTURES
from monai_bundle.transforms.geometry import CropTransform
from training.data.labelled_image import LabelledImage, decode_mask
from training.evaluation.bundle_evaluation import DatasetEvaluation, sum_label_histograms
from training.evaluation.metrics import PixelHistogram

EXAMPLE_COUNT = 2
"""The number of best images, and of worst images, shown for each dataset."""
EXAMPLE_WIDTH_PIXELS = 512
TRUE_POSITIVE_COLOUR = (255, 255, 255)
FALSE_NEGATIVE_COLOUR = (0, 114, 255)
FALSE_POSITIVE_COLOUR = (240, 228, 66)


@dataclass(frozen=True)
class ReportSection:
    dataset: DatasetEvaluation
    curves_url: str | None
    examples: list[tuple[str, str]]
    """Pairs of caption and data URL."""


def render_evaluation_report(title: str, datasets: list[DatasetEvaluation], segmenter: Segmenter) -> str:
    """Return the HTML. The example images are segmented again, since evaluations do not keep their masks."""
    sections = [_build_section(dataset, segmenter) for dataset in datasets]
    return render_template("evaluation.html", title=title, sections=sections)


def render_template(template_name: str, **context: object) -> str:
    """Render a file of `training/evaluation/templates`, with autoescaping."""
    environment = Environment(loader=PackageLoader("training.evaluation"), autoescape=True)
    return environment.get_template(template_name).render(context)


def plot_reliability_diagram(axes: Axes, histograms: dict[str, PixelHistogram]) -> None:
    """Plot one curve for each label."""
    for label, histogram in histograms.items():
        bins = histogram.compute_reliability_bins()
        pixel_counts, probability_sums, positive_counts = bins[:, bins[0] > 0]
        axes.plot(probability_sums / pixel_counts, positive_counts / pixel_counts, ".-", label=label)
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    axes.plot((0, 1), (0, 1), ":", color="grey")
    axes.legend()


def encode_figure_as_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return _encode_data_url(buffer.getvalue(), "image/png")


def _build_section(dataset: DatasetEvaluation, segmenter: Segmenter) -> ReportSection:
    with_masks = (evaluation for evaluation in dataset.evaluations if evaluation.histograms)
    ranked = sorted(with_masks, key=lambda evaluation: -evaluation.mean_dice)
    selected = {"Best": ranked[:EXAMPLE_COUNT], "Worst": ranked[EXAMPLE_COUNT:][-EXAMPLE_COUNT:]}
    examples = [
        (f"{rank}: {evaluation.image.name}, Dice {evaluation.mean_dice:.3f}", _draw_errors(evaluation.image, segmenter))
        for rank, evaluations in selected.items()
        for evaluation in evaluations
    ]
    return ReportSection(dataset, _plot_curves(sum_label_histograms(dataset.evaluations)) if ranked else None, examples)


def _plot_curves(histograms: dict[str, PixelHistogram]) -> str:
    """Return the precision-recall, ROC and reliability curves as a data URL."""
    figure = Figure((12, 4), layout="constrained")
    precision_axes, roc_axes, reliability_axes = figure.subplots(1, 3)
    for label, histogram in histograms.items():
        false_positives, true_positives = histogram.compute_cumulative_counts()
        if true_positives[0]:
            sensitivity = true_positives / true_positives[0]
            predicted_positives = true_positives + false_positives
            is_defined = predicted_positives > 0
            precision = true_positives[is_defined] / predicted_positives[is_defined]
            precision_axes.plot(sensitivity[is_defined], precision, label=label)
            roc_axes.plot(false_positives / false_positives[0], sensitivity)
    precision_axes.set(xlabel="sensitivity", ylabel="PPV", xlim=(0, 1), ylim=(0, 1))
    precision_axes.legend()
    roc_axes.set(xlabel="1 - specificity", ylabel="sensitivity", xscale="log", xlim=(1e-5, 1))
    plot_reliability_diagram(reliability_axes, histograms)
    return encode_figure_as_data_url(figure)


def _draw_errors(image: LabelledImage, segmenter: Segmenter) -> str:
    """Return the image beside its colour-coded segmentation errors, as a data URL."""
    pixels = image.read_pixels()
    ground_truth = image.read_ground_truth()
    segmentation = segmenter.segment_image(pixels)
    mask_pairs = [
        (segmentation.compute_mask(structure), decode_mask(ground_truth[structure.label].mask, segmentation.shape))
        for structure in STRUCTURES
        if structure.label in ground_truth
    ]
    error_image = np.zeros_like(pixels)
    for colour, is_predicted, is_true in (
        (TRUE_POSITIVE_COLOUR, True, True),
        (FALSE_NEGATIVE_COLOUR, False, True),
        (FALSE_POSITIVE_COLOUR, True, False),
    ):
        for predicted_mask, true_mask in mask_pairs:
            error_image[(predicted_mask == is_predicted) & (true_mask == is_true)] = colour
    crop = CropTransform.from_circle(segmentation.field_of_view.circle, segmentation.shape, EXAMPLE_WIDTH_PIXELS)
    buffer = io.BytesIO()
    side_by_side = np.hstack([crop.crop_and_resize(pixels), crop.crop_and_resize(error_image)])
    Image.fromarray(side_by_side).save(buffer, "JPEG", quality=90)
    return _encode_data_url(buffer.getvalue(), "image/jpeg")


def _encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
