"""The `fundusd export` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from daemon.commands.options import (
    ConfigOption,
    SinceOption,
    UntilOption,
    build_study_query,
    get_operator_name,
    open_configured_site,
)
from daemon.errors import FundusdError


class TableFormat(StrEnum):
    CSV = "csv"
    PARQUET = "parquet"


def export_cohort(
    config_path: ConfigOption,
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="Output directory.")],
    table_format: Annotated[TableFormat, typer.Option("--format", help="Format of the tables.")] = TableFormat.CSV,
    since: SinceOption = None,
    until: UntilOption = None,
    key_path: Annotated[
        Path | None,
        typer.Option("--key", metavar="FILE", help="Secret that keeps pseudonyms stable. It is created if absent."),
    ] = None,
    links_path: Annotated[
        Path | None,
        typer.Option("--links", metavar="FILE", help="Also write a CSV that maps the pseudonyms to Patient IDs."),
    ] = None,
    includes_training_set: Annotated[
        bool,
        typer.Option("--training-set", help="Also write the reviewed photographs, masks and grades, for tuning."),
    ] = False,
) -> None:
    """Write the archive's current results and verdicts as pseudonymised tables."""
    import secrets

    from daemon.export import tables
    from daemon.export.pseudonyms import Pseudonymiser
    from daemon.export.training_labels import iterate_training_examples
    from daemon.export.training_set import write_training_set
    from daemon.tables.writers import write_csv, write_data_dictionary, write_parquet
    from storage.domain.review import Actor, AuditAction
    from storage.repositories.auth.audit_log import write_audit_entry
    from storage.repositories.export import iterate_cases, list_exportable_case_ids

    for secret_path in filter(None, (key_path, links_path)):
        if secret_path.resolve().is_relative_to(output_directory.resolve()):
            raise FundusdError("--key and --links must be outside --out, because they re-identify the patients.")
    if key_path and links_path and key_path.resolve() == links_path.resolve():
        raise FundusdError("--key and --links must be different files.")
    training_set_directory = output_directory / "training_set"
    if includes_training_set and training_set_directory.exists():
        raise FundusdError(f"{training_set_directory} exists. Delete it, or specify another directory with --out.")
    query = build_study_query(since, until)
    write_table = write_parquet if table_format == TableFormat.PARQUET else write_csv
    results_path, verdicts_path = (output_directory / f"{name}.{table_format}" for name in ("results", "verdicts"))
    with open_configured_site(config_path) as context:
        with context.store.begin_read() as unit:
            case_ids = list(list_exportable_case_ids(unit, query))
        if not case_ids:
            raise FundusdError("The archive has no screened case in that date range.")
        # The order of arrival would reveal the true dates.
        secrets.SystemRandom().shuffle(case_ids)
        pseudonymiser = Pseudonymiser.from_key_file(key_path) if key_path else Pseudonymiser()
        output_directory.mkdir(parents=True, exist_ok=True)
        actor = Actor(f"console:{get_operator_name().lower()}", "")
        with context.store.begin_write() as unit:
            action = AuditAction.COHORT_EXPORTED_WITH_LINKS if links_path else AuditAction.COHORT_EXPORTED
            write_audit_entry(unit, actor, action, case_ids)
        result_columns = tables.build_result_table_columns(pseudonymiser)
        verdict_columns = tables.build_verdict_table_columns(pseudonymiser)
        with context.store.begin_read() as unit:
            write_table(results_path, result_columns, tables.iterate_result_records(iterate_cases(unit, case_ids)))
            write_table(verdicts_path, verdict_columns, tables.iterate_verdict_records(iterate_cases(unit, case_ids)))
            if links_path:
                cases = (case for case, _ in iterate_cases(unit, case_ids))
                write_csv(links_path, tables.build_link_table_columns(pseudonymiser), cases, is_private=True)
        write_data_dictionary(results_path, result_columns)
        write_data_dictionary(verdicts_path, verdict_columns)
        typer.echo(f"Exported {len(case_ids)} cases to {results_path} and {verdicts_path}.")
        if includes_training_set:
            with context.store.begin_read() as unit:
                examples = list(iterate_training_examples(iterate_cases(unit, case_ids), pseudonymiser))
            with context.store.begin_write() as unit:
                example_case_ids = sorted({example.case_id for example in examples})
                write_audit_entry(unit, actor, AuditAction.TRAINING_SET_EXPORTED, example_case_ids)
            counts = write_training_set(training_set_directory, context.archive, examples)
            typer.echo(
                f"Exported {counts.image_count} photographs, {counts.masked_image_count} of them with masks, "
                f"to {training_set_directory}. Omitted: {counts.omitted_count}."
            )
