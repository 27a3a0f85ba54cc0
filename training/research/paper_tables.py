"""Tabulate the papers' published results beside those of reproductions and of a bundle."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from pydantic import BaseModel, Field

from monai_bundle.array_types import RgbImage
from monai_bundle.manifest import SamplingMethod
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.runtime.progress import ProgressReporter
from training.data.labelled_image import LabelledImage
from training.evaluation.branch_evaluation import (
    LEVELS_PER_STANDARD_DEVIATION,
    BranchEvaluation,
    BranchPredictor,
    evaluate_branch,
)
from training.evaluation.html_report import encode_figure_as_data_url, plot_reliability_diagram
from training.evaluation.markdown_table import MarkdownTable
from training.evaluation.metrics import PixelHistogram, sum_histograms


class PublishedTable(BaseModel):
    dataset: str = Field(alias="set")
    columns: list[str]
    methods: list[SamplingMethod]
    rows: dict[str, dict[str, list[float]]]
    """The values of `columns`, keyed by label and then by method."""


@dataclass(frozen=True)
class Reproduction:
    table: MarkdownTable
    figure_url: str
    """A PNG data URL."""


def load_published_tables() -> dict[str, PublishedTable]:
    """Load `published.toml`. The result is keyed by the name of the branch with the same labels."""
    tables = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))
    return {branch_name: PublishedTable.model_validate(table) for branch_name, table in tables.items()}


def reproduce_table(
    published: PublishedTable, predictors: dict[str, BranchPredictor], images: list[LabelledImage]
) -> Reproduction:
    """Evaluate each of the named `predictors`, and add its rows after the published rows of each label."""
    evaluations_by_model: dict[str, list[BranchEvaluation]] = {name: [] for name in predictors}
    last_predictions: dict[str, dict[str, LabelPrediction]] = {}
    with ProgressReporter(f"Evaluating {published.dataset}", len(images)) as progress:
        for image in images:
            pixels = image.read_pixels()
            ground_truth = image.read_ground_truth()
            for name, predictor in predictors.items():
                evaluation, last_predictions[name] = evaluate_branch(predictor, pixels, ground_truth)
                evaluations_by_model[name].append(evaluation)
            progress.advance()
    rows: list[tuple[str | float, ...]] = []
    for label, values_by_method in published.rows.items():
        rows += [(label, f"paper: {method}", *values) for method, values in values_by_method.items()]
        rows += [
            (label, name, *_compute_row(evaluations, label, published.columns))
            for name, evaluations in evaluations_by_model.items()
        ]
    title = f"{published.dataset}: {len(images)} photographs"
    table = MarkdownTable(title, ("label", "model", *published.columns), rows)
    return Reproduction(table, _plot_models(evaluations_by_model, last_predictions, pixels))


def _sum_label_histograms(evaluations: list[BranchEvaluation], label: str) -> PixelHistogram:
    return sum_histograms(evaluation.label_histograms[label] for evaluation in evaluations)


def _compute_row(evaluations: list[BranchEvaluation], label: str, columns: list[str]) -> list[float]:
    metrics = _sum_label_histograms(evaluations, label).compute_metrics()
    for name in ("aleatoric", "epistemic"):
        metrics[name] = float(np.mean([evaluation.variances[f"{label} {name}"] for evaluation in evaluations]))
    return [metrics.get(column, np.nan) for column in columns]


def _plot_models(
    evaluations_by_model: dict[str, list[BranchEvaluation]],
    predictions_by_model: dict[str, dict[str, LabelPrediction]],
    pixels: RgbImage,
) -> str:
    """Plot a row for each model: its reliability diagram, the image, and its maps, maximised over labels."""
    figure = Figure((16, 3.2 * len(evaluations_by_model)), layout="constrained")
    axes_rows = figure.subplots(len(evaluations_by_model), 5, squeeze=False)
    for axes_row, (name, evaluations) in zip(axes_rows, evaluations_by_model.items(), strict=True):
        reliability_axes, image_axes, *map_axes = axes_row
        histograms = {label: _sum_label_histograms(evaluations, label) for label in evaluations[0].label_histograms}
        plot_reliability_diagram(reliability_axes, histograms)
        reliability_axes.set_title(name)
        predictions = list(predictions_by_model[name].values())
        image_axes.imshow(predictions[0].crop.crop_and_resize(pixels))
        image_axes.set_axis_off()
        probability, aleatoric, epistemic = np.max(
            [(prediction.probability, prediction.aleatoric, prediction.epistemic) for prediction in predictions], 0
        )
        maps_by_title = {
            "probability": probability / 255,
            "aleatoric, standard deviation": aleatoric / LEVELS_PER_STANDARD_DEVIATION,
            "epistemic, standard deviation": epistemic / LEVELS_PER_STANDARD_DEVIATION,
        }
        for axes, (title, values) in zip(map_axes, maps_by_title.items(), strict=True):
            figure.colorbar(axes.imshow(values, "inferno"), shrink=0.8)
            axes.set_title(title)
            axes.set_axis_off()
    return encode_figure_as_data_url(figure)
