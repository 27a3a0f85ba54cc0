"""Commands for backup, restore, verification, retention, erasure and database migration."""

import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption, get_operator_name, open_configured_site
from daemon.errors import FundusdError


def back_up_site(
    config_path: ConfigOption,
    backup_directory: Annotated[Path, typer.Argument(help="An empty directory, or an earlier backup of this site.")],
    verify_existing: Annotated[
        bool, typer.Option("--thorough", help="Also verify and repair the files already in the backup.")
    ] = False,
) -> None:
    """Back up the database, archive and settings. The service may be running. Exit code 1 if a file is damaged."""
    from storage.archive import write_file_atomically
    from storage.maintenance.backup import create_backup

    with open_configured_site(config_path) as context:
        verification, new_file_count = create_backup(
            context.database, backup_directory, get_operator_name(), verify_checksums=verify_existing
        )
    write_file_atomically(backup_directory / "fundusd.toml", config_path.read_bytes())
    for error_message in verification.errors:
        typer.echo(error_message, err=True)
    typer.echo(f"{backup_directory} contains the database and {verification}; {new_file_count} are new.")
    raise typer.Exit(1 if verification.errors else 0)


def restore_site(
    config_path: ConfigOption,
    backup_directory: Annotated[Path, typer.Argument(help="A directory written by `fundusd backup`.")],
    damaged_only: Annotated[
        bool, typer.Option("--damaged", help="Replace only the missing or damaged files of a site in use.")
    ] = False,
) -> None:
    """Restore a backup into an empty archive and database. Exit code 1 if a file is damaged."""
    from daemon.context import create_site_context
    from daemon.settings import read_settings
    from storage.database.engine import Database
    from storage.database.locks import acquire_daemon_lock
    from storage.maintenance.restore import restore_backup, restore_damaged_files

    if damaged_only:
        with open_configured_site(config_path) as context:
            restored_count, verification = restore_damaged_files(backup_directory, context.database)
        message = f"Restored {restored_count} files. The archive has {verification} intact."
    else:
        settings = read_settings(config_path)
        database = Database(settings.archive.path, settings.archive.database, is_restore_target=True)
        with closing(database), acquire_daemon_lock(database):
            verification = restore_backup(
                backup_directory, create_site_context(settings, database).store, get_operator_name()
            )
        message = f"Restored the database and {verification}."
    for error_message in verification.errors:
        typer.echo(error_message, err=True)
    typer.echo(message)
    raise typer.Exit(1 if verification.errors else 0)


def verify_checksums(config_path: ConfigOption) -> None:
    """Verify every archived file against its checksum in the database. Exit code 1 on a mismatch."""
    from storage.maintenance.verification import verify_archive

    with open_configured_site(config_path) as context:
        verification = verify_archive(context.database)
    for error_message in verification.errors:
        typer.echo(error_message)
    advice = " `fundusd restore BACKUP --damaged` replaces them." if verification.errors else ""
    typer.echo(f"Checked {verification.file_count} files; {len(verification.errors)} are damaged or missing.{advice}")
    raise typer.Exit(1 if verification.errors else 0)


def prune_source_files(config_path: ConfigOption) -> None:
    """Delete cached photographs older than archive.keep_sources_days, as the service does after each batch run."""
    from storage.maintenance.retention import prune_sources

    with open_configured_site(config_path) as context:
        retention_days = context.settings.archive.source_retention_days
        if not retention_days:
            raise FundusdError(f"archive.keep_sources_days is not set in {config_path}, so photographs never expire.")
        deleted_count = prune_sources(context.database, retention_days, context.clock(), get_operator_name())
    typer.echo(f"Removed {deleted_count} cached photographs.")


def erase_patient_data(
    config_path: ConfigOption,
    reason: Annotated[
        str, typer.Option("--why", help="Reference of the request. It is stored, so it must not identify the patient.")
    ],
    patient_identifier: Annotated[
        str | None, typer.Option("--patient-id", help="Omit it to be prompted, so that sudo does not log it.")
    ] = None,
    case_id: Annotated[
        int | None, typer.Option("--case", metavar="ID", help="Select a patient without an ID by one of their cases.")
    ] = None,
    issuer: Annotated[str | None, typer.Option("--issuer", help="Required if several issuers use this ID.")] = None,
    birth_date: Annotated[
        str | None, typer.Option("--birth-date", metavar="YYYYMMDD", help="Required if two patients share this ID.")
    ] = None,
    skip_confirmation: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Erase all local data on one patient. The PACS is not modified. Stop the service first."""
    from storage.maintenance.erasure import erase_patient, find_case_records, find_patient_records
    from storage.maintenance.tombstone_journal import publish_tombstones

    if case_id is not None and (patient_identifier, issuer, birth_date) != (None, None, None):
        raise FundusdError("--case cannot be combined with --patient-id, --issuer or --birth-date.")
    if case_id is None and patient_identifier is None:
        patient_identifier = typer.prompt("Patient ID")
    patient_identifier = (patient_identifier or "").strip()
    if case_id is None and not patient_identifier:
        raise FundusdError("Specify a non-empty --patient-id, or --case for a patient who has no ID.")
    with open_configured_site(config_path, exclusive=True) as context:
        if case_id is None:
            records = find_patient_records(context.database, patient_identifier, issuer, birth_date)
        else:
            records = find_case_records(context.database, case_id)
        if {record.identifier for record in records} & set(re.findall(r"[\w-]+", reason)):
            raise FundusdError("The Patient ID must not be stored. Specify a --why value that does not repeat it.")
        for record in records:
            typer.echo(
                f"{record.name!r}, ID {record.identifier!r}, born {record.birth_date!r}: {len(record.case_ids)} cases"
            )
        if not skip_confirmation:
            typer.confirm("Erase these, with their photographs, results and verdicts?", abort=True)
        file_count = erase_patient(context.database, records, get_operator_name(), reason)
        for warning in publish_tombstones(context.database):
            typer.echo(warning, err=True)
    typer.echo(f"Erased, with {file_count} files. Each backup retains the patient until you back up to it again.")


def migrate_database(config_path: ConfigOption) -> None:
    """Move the archive's SQLite database into the empty database at archive.database."""
    from daemon.context import open_site_exclusively
    from daemon.settings import read_settings
    from storage.database.engine import OLD_DATABASES_DIRECTORY_NAME, SQLITE_FILE_NAME
    from storage.maintenance.restore import move_database

    settings = read_settings(config_path)
    archive_directory = settings.archive.path
    target_url = settings.archive.database
    if not target_url:
        raise FundusdError(f"Set archive.database in {config_path} to the URL of the target database first.")
    if not (archive_directory / SQLITE_FILE_NAME).exists():
        raise FundusdError(f"There is no {SQLITE_FILE_NAME} in {archive_directory} to move.")
    sqlite_settings = settings.model_copy(update={"archive": settings.archive.model_copy(update={"database": None})})
    with open_site_exclusively(sqlite_settings) as context:
        row_count = move_database(context.database, target_url, get_operator_name())
    typer.echo(f"Moved {row_count} rows. The SQLite file is now in {archive_directory / OLD_DATABASES_DIRECTORY_NAME}.")
