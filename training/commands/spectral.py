"""The `fundus-train synthesise` and `fundus-train segment` commands."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from monai_bundle.manifest import Bundle
from monai_bundle.runtime.progress import ProgressReporter
from training.commands.options import DataDirectoryOption, DatasetNamesArgument
from training.data.datasets import load_split
from training.data.labelled_image import Split


def synthesise_cubes(
    dataset_names: DatasetNamesArgument,
    data_directory: DataDirectoryOption,
    output_directory: Annotated[
        Path, typer.Option("--out", help="A new data directory. Each data set is written to SET_cubes in it.")
    ],
    max_photographs: Annotated[
        int | None, typer.Option("--photographs", min=1, help="The maximum number per split of each data set.")
    ] = None,
) -> None:
    """Synthesise 30-band cubes from colour data sets, with their vessel, disc and macula masks."""
    from training.research.spectral_synthesis import write_cube

    photographs = [
        photograph
        for name in dataset_names
        for split in Split
        for photograph in load_split(data_directory, name, split)[:max_photographs]
    ]
    with ProgressReporter("Synthesising", len(photographs)) as progress:
        for index, photograph in enumerate(photographs):
            write_cube(photograph, output_directory / f"{photograph.dataset}_cubes" / photograph.split, seed=index)
            progress.advance()


def segment_images(
    bundle_directory: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run, or a bundle.")],
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILES...", help="ENVI headers, TIFF cubes or images.", exists=True)
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="Each input gets a subdirectory here.")],
    branch_name: Annotated[
        str | None, typer.Option("--branch", help="The branch to run. Default: the only branch, or else vessels.")
    ] = None,
) -> None:
    """Write one branch's mask, probability and uncertainty for each label as PNG, at source resolution."""
    from training.evaluation.branch_evaluation import BranchPredictor
    from training.research.predict import segment_files

    bundle = Bundle(bundle_directory)
    default_branch_name = next(iter(bundle.branches)) if len(bundle.branches) == 1 else "vessels"
    predictor = BranchPredictor(bundle, branch_name or default_branch_name)
    if error_messages := segment_files(predictor, paths, output_directory):
        sys.exit("\n".join(error_messages))
