"""Commands that report the state of a site."""

import json
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption, open_configured_site
from daemon.errors import FundusdError


def print_status(
    config_path: ConfigOption, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Print the photograph counts by state, the queue length and the outcome of the last batch run."""
    from daemon.commands.status_report import build_status_report, format_status_lines

    with open_configured_site(config_path) as context:
        report = build_status_report(context)
    if as_json:
        typer.echo(json.dumps(report.model_dump(mode="json"), indent=2))
    else:
        typer.echo("\n".join(format_status_lines(report)))


def print_run_summary(
    config_path: ConfigOption,
    should_send: Annotated[bool, typer.Option("--send", help="Also send it by email and webhook.")] = False,
) -> None:
    """Print the summary of the last batch run, with its warnings."""
    from daemon.monitoring.notifications import send_run_summary
    from daemon.monitoring.run_summary import build_run_summary

    with open_configured_site(config_path) as context:
        monitoring_settings = context.settings.monitoring
        if should_send and not (monitoring_settings.mail or monitoring_settings.webhook):
            raise FundusdError(f"--send requires a [monitoring.mail] or [monitoring.webhook] section in {config_path}.")
        summary = build_run_summary(context, context.clock())
    typer.echo(f"{summary.title}\n{summary.text}")
    if should_send and (error_messages := send_run_summary(summary, monitoring_settings)):
        raise FundusdError("\n".join(error_messages))
