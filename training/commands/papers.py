"""The commands that reproduce the papers' experiments: `compare` and `papers`."""

from pathlib import Path
from typing import Annotated

import typer

from monai_bundle.manifest import SHIPPED, Bundle
from training.commands.options import (
    BundleDirectoryOption,
    DataDirectoryOption,
    DatasetNamesArgument,
    SampleCountOption,
    SplitOption,
)
from training.data.datasets import load_split
from training.data.labelled_image import Split
from training.errors import TrainingError


def compare_methods(
    run_directory: Annotated[Path, typer.Argument(metavar="RUN", help="Directory of a finished run.")],
    dataset_names: DatasetNamesArgument,
    data_directory: DataDirectoryOption,
    split: SplitOption = Split.VALIDATION,
    sample_count: SampleCountOption = None,
    max_image_count: Annotated[
        int | None, typer.Option("--photographs", min=1, help="Maximum number of photographs of each dataset.")
    ] = None,
) -> None:
    """Compare the error detection of one network, MC dropout, SWA and SWAG, also on blurred and dim photographs."""
    from training.evaluation.branch_evaluation import BranchPredictor
    from training.research.method_comparison import COMPARED_METHODS, build_comparison_table
    from training.workflows.fit import resample_posterior

    datasets = {name: load_split(data_directory, name, split)[:max_image_count] for name in dataset_names}
    bundles = resample_posterior(run_directory, data_directory, COMPARED_METHODS, sample_count)
    predictors = {method: BranchPredictor(bundle, *bundle.branches) for method, bundle in bundles.items()}
    typer.echo(build_comparison_table(predictors, datasets))


def reproduce_papers(
    run_directories: Annotated[
        list[Path], typer.Argument(metavar="RUNS", help="Directories of finished runs of the papers' recipes.")
    ],
    data_directory: DataDirectoryOption,
    output_directory: Annotated[
        Path, typer.Option("--out", help="Write papers.html, with the diagrams and maps, to this directory.")
    ],
    bundle_directory: BundleDirectoryOption = SHIPPED,
    split: SplitOption = Split.TEST,
    sample_count: SampleCountOption = None,
) -> None:
    """Print the papers' RITE and IDRiD tables beside the results of the runs and of a bundle."""
    from training.engine.checkpoint import load_finished_recipe
    from training.evaluation.branch_evaluation import BranchPredictor
    from training.evaluation.html_report import render_template
    from training.research.paper_tables import load_published_tables, reproduce_table
    from training.workflows.fit import resample_posterior

    published_tables = load_published_tables()
    runs_by_branch: dict[str, list[Path]] = {}
    for run_directory in run_directories:
        branch_name = load_finished_recipe(run_directory).branch
        if branch_name not in published_tables:
            raise TrainingError(
                f'{run_directory} is a run of the "{branch_name}" branch, but the papers have tables only for:'
                f" {', '.join(published_tables)}."
            )
        runs_by_branch.setdefault(branch_name, []).append(run_directory)
    reproductions = []
    for branch_name, branch_runs in runs_by_branch.items():
        published = published_tables[branch_name]
        images = load_split(data_directory, published.dataset, split)
        predictors = {}
        for run_directory in branch_runs:
            bundles = resample_posterior(run_directory, data_directory, published.methods, sample_count)
            for method, bundle in bundles.items():
                predictors[f"{run_directory.name}: {method}"] = BranchPredictor(bundle, branch_name)
        predictors["bundle"] = BranchPredictor(Bundle(bundle_directory), branch_name)
        reproduction = reproduce_table(published, predictors, images)
        typer.echo(reproduction.table)
        reproductions.append(reproduction)
    output_directory.mkdir(parents=True, exist_ok=True)
    html = render_template("papers.html", title="The papers, reproduced", reproductions=reproductions)
    (output_directory / "papers.html").write_text(html, encoding="utf-8")
