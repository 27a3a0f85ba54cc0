"""Argument parsing for the commands that run a batch. `batch_operations` implements them."""

from datetime import datetime
from typing import Annotated

import typer

from daemon.commands.options import (
    AccessionOption,
    ConfigOption,
    SinceOption,
    UntilOption,
    build_study_query,
    create_date_option,
    open_configured_site,
)

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only list what would be fetched.")]


def run_single_batch(
    config_path: ConfigOption,
    since: Annotated[datetime | None, create_date_option("--since", "Search from this date, as YYYY-MM-DD.")] = None,
    dry_run: DryRunOption = False,
    print_timings: Annotated[bool, typer.Option("--timings", help="Also print the duration of each stage.")] = False,
) -> None:
    """Run one batch now. Exit code 0 means that every PACS responded and no work is pending."""
    from daemon.commands.batch_operations import print_dry_run, run_batch

    query = build_study_query(since, None)
    with open_configured_site(config_path, exclusive=not dry_run) as context:
        exit_code = (
            print_dry_run(context, query) if dry_run else run_batch(context, query.since, print_timings=print_timings)
        )
    raise typer.Exit(exit_code)


def backfill_studies(
    config_path: ConfigOption,
    since: Annotated[datetime, create_date_option("--since", "First study date to include, as YYYY-MM-DD.")],
    until: UntilOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Screen the studies in a date range. If the service is running, the request is queued for it."""
    from daemon.commands.batch_operations import print_dry_run, run_or_enqueue_query

    query = build_study_query(since, until)
    with open_configured_site(config_path) as context:
        exit_code = print_dry_run(context, query) if dry_run else run_or_enqueue_query(context, query)
    raise typer.Exit(exit_code)


def fetch_study(
    accession: Annotated[str, typer.Argument(help="Accession number of the study.")], config_path: ConfigOption
) -> None:
    """Screen one study now, regardless of its date. If the service is running, the request is queued for it."""
    from daemon.commands.batch_operations import run_or_enqueue_query

    if not accession.strip() or set(accession) & set("*?\\"):
        raise typer.BadParameter("ACCESSION must be one complete accession number, with no wildcard.")
    with open_configured_site(config_path) as context:
        exit_code = run_or_enqueue_query(context, build_study_query(None, None, accession))
    raise typer.Exit(exit_code)


def retry_photographs(
    config_path: ConfigOption,
    since: SinceOption = None,
    until: UntilOption = None,
    accession: AccessionOption = "",
    include_skipped: Annotated[bool, typer.Option("--skipped", help="Also retry skipped photographs.")] = False,
    include_unsent: Annotated[
        bool, typer.Option("--unsent", help="Also send objects that a PACS declined or that a pilot withheld.")
    ] = False,
) -> None:
    """Retrieve and analyse failed photographs again, and process all pending work."""
    from daemon.commands.batch_operations import (
        requeue_unsent_instances,
        reset_failed_photographs,
        run_or_enqueue_query,
    )

    query = build_study_query(since, until, accession)
    with open_configured_site(config_path) as context:
        reset_failed_photographs(context, query, include_skipped=include_skipped)
        if include_unsent:
            requeue_unsent_instances(context, query)
        exit_code = run_or_enqueue_query(context, build_study_query(None, None, accession))
    raise typer.Exit(exit_code)


def reprocess_photographs(
    config_path: ConfigOption, since: SinceOption = None, until: UntilOption = None, accession: AccessionOption = ""
) -> None:
    """Analyse stored photographs with the active bundle. Their earlier results and verdicts are retained."""
    from daemon.commands.batch_operations import reset_outdated_photographs, run_or_enqueue_query

    query = build_study_query(since, until, accession)
    if query.is_empty:
        raise typer.BadParameter("Select the studies with --since, --until or --accession.")
    with open_configured_site(config_path) as context:
        reset_outdated_photographs(context, query)
        exit_code = run_or_enqueue_query(context, build_study_query(None, None, accession))
    raise typer.Exit(exit_code)


def withdraw_results(
    config_path: ConfigOption,
    reason: Annotated[str, typer.Option("--reason", metavar="TEXT", help="Reason to record in the event log.")],
    accession: AccessionOption = "",
    superseded_only: Annotated[
        bool, typer.Option("--superseded", help="Select only results that a later result replaces.")
    ] = False,
    since: SinceOption = None,
    until: UntilOption = None,
    case_id: Annotated[
        int | None, typer.Option("--case", metavar="ID", help="The case, if patients share the accession number.")
    ] = None,
) -> None:
    """Withdraw a study's incorrect results and verdicts, or superseded results, with an IHE rejection note."""
    from daemon.commands.batch_operations import withdraw_study, withdraw_superseded_results

    query = build_study_query(since, until, accession)
    if not (query.accession or superseded_only):
        raise typer.BadParameter("Specify --accession for an incorrect result, or --superseded.")
    if superseded_only and case_id is not None:
        raise typer.BadParameter("--case cannot be combined with --superseded.")
    with open_configured_site(config_path) as context:
        exit_code = (
            withdraw_superseded_results(context, query, reason)
            if superseded_only
            else withdraw_study(context, query, reason, case_id)
        )
    raise typer.Exit(exit_code)
