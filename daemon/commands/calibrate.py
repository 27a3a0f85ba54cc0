"""The `fundusd calibrate` command."""

from pathlib import Path
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption, open_configured_site
from daemon.commands.validate import GradedPathsArgument, score_graded_photographs
from daemon.errors import FundusdError


def calibrate_threshold(
    config_path: ConfigOption,
    max_miss_rate: Annotated[
        float | None,
        typer.Option("--miss-rate", min=0.001, max=0.5, help="Maximum fraction of referable cases to miss."),
    ] = None,
    daily_capacity: Annotated[
        int | None, typer.Option("--capacity", min=1, help="Number of cases that can be reviewed per clinic day.")
    ] = None,
    plot_path: Annotated[Path, typer.Option("--plot", help="Output path of the trade-off plot.")] = Path(
        "calibration.png"
    ),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the settings instead of writing them.")] = False,
    validation_path: Annotated[
        Path | None,
        typer.Option("--validation", metavar="DIR", help="Use this output of `validate` instead of the verdicts."),
    ] = None,
    grades_path: Annotated[
        Path | None,
        typer.Option("--grades", metavar="FILE", help="Use this sheet, as `validate` does, instead of the verdicts."),
    ] = None,
    paths: GradedPathsArgument = None,
    default_camera: Annotated[
        str, typer.Option("--camera", metavar="NAME", help="The camera of the sheet's photographs that name none.")
    ] = "",
) -> None:
    """Compute the referral threshold from this site's verdicts or grades, and write it to the settings file."""
    from daemon.context import open_bundle
    from daemon.settings.triage import TriageSettings, format_calibration, write_calibration
    from daemon.triage.calibration import plot_tradeoff, select_pilot_cases
    from daemon.triage.camera_coverage import fit_calibration
    from daemon.triage.thresholds import normalize_camera_name
    from daemon.validation.evidence import build_pilot_cases
    from daemon.validation.summary import read_summary
    from storage.repositories.statistics import list_camera_names, list_graded_cases

    if (max_miss_rate is None) == (daily_capacity is None):
        raise FundusdError("Specify exactly one of --miss-rate and --capacity.")
    if (validation_path and grades_path) or (paths and not grades_path):
        raise FundusdError("Specify either --validation, or --grades with the photographs' directories.")
    if daily_capacity and (validation_path or grades_path):
        raise FundusdError("--capacity needs the archive's clinic days. With a sheet of grades, use --miss-rate.")
    with open_configured_site(config_path) as context, context.store.begin_read() as unit:
        bundle_version = open_bundle(context.settings.compute).version
        known_cameras = [*list_camera_names(unit), *context.settings.triage.calibrated_cameras]
        cases = [] if validation_path or grades_path else select_pilot_cases(list_graded_cases(unit, bundle_version))
    if validation_path:
        summary = read_summary(validation_path)
        if summary.bundle != bundle_version:
            raise FundusdError(
                f"{validation_path} is for bundle {summary.bundle}, but the site uses {bundle_version}. "
                "Run `fundusd validate` with --config."
            )
        cases = build_pilot_cases(summary.images, default_camera)
    elif grades_path:
        run, _ = score_graded_photographs(paths or [], grades_path, config_path, None)
        cases = build_pilot_cases(run.images, default_camera)

    calibration = fit_calibration(cases, max_miss_rate, daily_capacity)
    scores, threshold = calibration.scores, calibration.threshold
    plot_tradeoff(scores, threshold, plot_path)
    typer.echo(
        f"A threshold of {threshold:g} misses {scores.count_misses(threshold)} of {len(scores.referable_scores)} "
        f"referable cases (at most {scores.compute_miss_rate_bound(threshold):.1%}, with 95% confidence) and flags "
        f"{scores.compute_false_positive_rate(threshold):.0%} of the {len(scores.non_referable_scores)} others. "
        f"The trade-off is plotted in {plot_path}."
    )
    typer.echo(f"It covers: {', '.join(map(_quote_camera, calibration.cameras))}.")
    exclusion_reasons = dict.fromkeys(map(normalize_camera_name, known_cameras), "it has no case in this evidence")
    for camera, reason in (exclusion_reasons | calibration.exclusion_reasons).items():
        if camera not in calibration.cameras:
            typer.echo(f"Every case of {_quote_camera(camera)} will be queued: {reason}.")
    triage_settings = TriageSettings(
        referral_score=threshold, calibrated_for=bundle_version, calibrated_cameras=calibration.cameras
    )
    if dry_run:
        typer.echo(f"To use it, set:\n\n{format_calibration(triage_settings)}", nl=False)
    else:
        write_calibration(config_path, triage_settings)
        typer.echo(f"It is now set in {config_path}. Restart the service to use it.")


def _quote_camera(camera: str) -> str:
    return f"camera {camera!r}" if camera else "photographs whose header names no camera"
