"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from training.data.labelled_image import Split

DatasetNamesArgument = Annotated[list[str], typer.Argument(metavar="SETS...", help="Names of directories in --data.")]
DataDirectoryOption = Annotated[
    Path, typer.Option("--data", help="Directory that contains the datasets.", exists=True, file_okay=False)
]
SplitOption = Annotated[Split, typer.Option("--split", help="Select models on validation; use test only to report.")]
BundleDirectoryOption = Annotated[
    Path, typer.Option("--bundle", help="Bundle directory. Default: the shipped bundle.", show_default=False)
]
SampleCountOption = Annotated[
    int | None, typer.Option("--samples", min=2, max=200, help="Number of weight samples. Default: the recipe's.")
]
