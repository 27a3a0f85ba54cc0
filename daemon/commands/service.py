"""Commands that configure, check and start the service, and the demo."""

import json
from pathlib import Path
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption
from daemon.errors import FundusdError

SETTINGS_TEMPLATE_PATH = Path(__file__).parents[1] / "settings" / "template.toml"


def write_settings_template(
    config_path: ConfigOption = Path("fundusd.toml"),
    archive_directory: Annotated[
        str, typer.Option("--archive", metavar="DIR", help="Archive directory, relative to the settings file.")
    ] = "archive",
) -> None:
    """Write a commented settings file. An existing file is not overwritten."""
    if config_path.exists():
        raise FundusdError(f"{config_path} exists already. Edit it, or specify another path with --config.")
    quoted_directory = json.dumps(archive_directory, ensure_ascii=False)
    template = SETTINGS_TEMPLATE_PATH.read_text("utf-8")
    config_path.write_text(template.replace('path = "archive"', f"path = {quoted_directory}"), "utf-8")
    typer.echo(f"Wrote {config_path}. Fill in its [[pacs]] section, then run: fundusd check --config {config_path}")


def check_installation(config_path: ConfigOption) -> None:
    """Check the settings, database, disk, model and each server, without sending results. Exit code 1 on a failure."""
    from daemon.service.preflight import CheckStatus, run_checks
    from daemon.settings import read_settings

    has_failure = False
    for result in run_checks(read_settings(config_path)):
        typer.echo(f"{result.status:<5}{result.subject}: {result.message}")
        has_failure |= result.status == CheckStatus.FAIL
    raise typer.Exit(1 if has_failure else 0)


def start_service(config_path: ConfigOption) -> None:
    """Run the scheduler and the review site until SIGTERM or SIGINT."""
    from daemon.service.lifecycle import run_service
    from daemon.settings import read_settings

    run_service(read_settings(config_path))


def start_demo(
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory. An earlier demo in it is replaced.")
    ] = Path("demo"),
) -> None:
    """Run a batch on synthetic studies, against an in-process PACS."""
    from daemon.demo.runner import run_demo

    run_demo(output_directory)
