"""The `fundusd validate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from daemon.commands.options import BundleOption, OptionalConfigOption
from daemon.compute.fork_server import start_fork_server
from daemon.errors import FundusdError

if TYPE_CHECKING:
    from daemon.validation.scoring import ValidationRun

MAX_PRINTED_PROBLEMS = 20
GRADES_HELP = "CSV or XLSX sheet with the columns image and grade, and optionally patient, eye, oedema and camera."

GradedPathsArgument = Annotated[
    list[Path] | None,
    typer.Argument(help="Files or directories of graded photographs. Without any, the sheet's accessions are fetched."),
]


def validate_model(
    grades_path: Annotated[Path, typer.Option("--grades", metavar="FILE", help=GRADES_HELP)],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Directory for validation.html and validation.json.")
    ],
    paths: GradedPathsArgument = None,
    config_path: OptionalConfigOption = None,
    bundle_directory: BundleOption = None,
) -> None:
    """Score the model against this site's own grades, and write a report."""
    start_fork_server()
    from daemon.validation.report import REPORT_FILE_NAME, format_estimate, write_report
    from daemon.validation.summary import summarise_run

    output_directory.mkdir(parents=True, exist_ok=True)
    run, bundle_version = score_graded_photographs(paths or [], grades_path, config_path, bundle_directory)
    summary = summarise_run(run, bundle_version)
    write_report(summary, run.pictures_by_image, output_directory)
    accuracy = summary.by_eye
    typer.echo(
        f"Scored {summary.image_count} photographs. Rows or images not scored: {len(summary.problems)}. "
        f"By eye: sensitivity {format_estimate(accuracy.referral.sensitivity)}, "
        f"specificity {format_estimate(accuracy.referral.specificity)}, AUC {format_estimate(accuracy.auc)}. "
        f"The report is {output_directory / REPORT_FILE_NAME}."
    )


def score_graded_photographs(
    paths: list[Path], grades_path: Path, config_path: Path | None, bundle_directory: Path | None
) -> tuple[ValidationRun, str]:
    """Analyse the photographs that the sheet grades, and print the problems. Return the run and the bundle version."""
    from daemon.analysis.analyzer import EncodedMaps
    from daemon.batch.output_directories import find_input_files
    from daemon.compute.pipeline import create_pipeline
    from daemon.context import open_bundle
    from daemon.settings import read_settings
    from daemon.settings.local import read_local_settings
    from daemon.validation.grade_sheet import read_grade_sheet
    from daemon.validation.scoring import score_sources
    from daemon.validation.sources import iterate_file_sources, iterate_pacs_sources
    from monai_bundle.runtime.progress import ProgressReporter

    if not (paths or config_path):
        raise FundusdError("Specify the photographs' directory, or --config to fetch the sheet's accession numbers.")
    if missing_paths := [path for path in paths if not path.exists()]:
        raise FundusdError(f"{missing_paths[0]} does not exist.")
    compute_settings, triage_settings = read_local_settings(config_path, bundle_directory)
    sheet = read_grade_sheet(grades_path, by_accession=not paths)
    if config_path and not paths:
        sources = iterate_pacs_sources(sheet, read_settings(config_path))
    else:
        sources = iterate_file_sources(sheet, find_input_files(paths))
    with (
        create_pipeline(compute_settings, triage_settings, len(sheet.rows), maps=EncodedMaps.NONE) as pipeline,
        ProgressReporter("Rows", len(sheet.rows)) as progress,
    ):
        run = score_sources(sheet, sources, pipeline, progress.set_completed)
    for problem in run.problems[:MAX_PRINTED_PROBLEMS]:
        typer.echo(problem)
    if len(run.problems) > MAX_PRINTED_PROBLEMS:
        typer.echo(f"{len(run.problems) - MAX_PRINTED_PROBLEMS} more rows or images were not scored.")
    if not run.images:
        raise FundusdError(f"No row of {grades_path} could be scored.")
    return run, open_bundle(compute_settings).version
