"""The `evaluate` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from monai_bundle.manifest import SHIPPED, Bundle
from training.commands.options import BundleDirectoryOption, DataDirectoryOption, DatasetNamesArgument, SplitOption
from training.data.datasets import load_split
from training.data.labelled_image import Split


def evaluate_bundle(
    dataset_names: DatasetNamesArgument,
    data_directory: DataDirectoryOption,
    bundle_directory: BundleDirectoryOption = SHIPPED,
    split: SplitOption = Split.VALIDATION,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Write figures.json and report.html to this directory.")
    ] = None,
) -> None:
    """Evaluate a bundle at source resolution, with 95% bootstrap intervals."""
    from monai_bundle.backends.factory import create_backend
    from monai_bundle.inference.screening import Screener
    from monai_bundle.inference.segmenter import Segmenter
    from training.evaluation.bundle_evaluation import compute_uncertainty_correlations, evaluate_dataset
    from training.evaluation.html_report import render_evaluation_report

    images_by_dataset = {name: load_split(data_directory, name, split) for name in dataset_names}
    bundle = Bundle(bundle_directory)
    segmenter = Segmenter(bundle, create_backend(bundle))
    screener = Screener(bundle, segmenter.backend)
    datasets = []
    for name, images in images_by_dataset.items():
        dataset = evaluate_dataset(name, images, segmenter, screener)
        datasets.append(dataset)
        table = Table("metric", "value", "95% interval", title=f"{name}, {split}: {len(images)} photographs")
        for metric_name, estimate in dataset.estimates.items():
            table.add_row(metric_name, f"{estimate.value:.3f}", f"{estimate.low:.3f} to {estimate.high:.3f}")
        Console().print(table)
    evaluations = [evaluation for dataset in datasets for evaluation in dataset.evaluations]
    for metric_name, value in compute_uncertainty_correlations(evaluations).items():
        typer.echo(f"{metric_name}, across these datasets: {value:.3f}")
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        estimates = {dataset.name: dataset.estimates for dataset in datasets}
        (output_directory / "figures.json").write_text(json.dumps(estimates, indent=2, default=asdict) + "\n")
        html = render_evaluation_report(f"Bundle {bundle.version}, {split} split", datasets, segmenter)
        (output_directory / "report.html").write_text(html, encoding="utf-8")
