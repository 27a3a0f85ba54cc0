import hashlib
import shutil
from datetime import date
from itertools import count

import pytest
from sqlalchemy import select

from daemon.context import open_site_exclusively
from daemon.demo.synthetic_studies import create_study
from daemon.triage.case_rules import triage_case
from storage.archive import Archive
from storage.database import snapshot
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import InstanceReference
from storage.errors import StorageError
from storage.maintenance.backup_store import BackupStore
from storage.maintenance.lock import acquire_maintenance_lock
from storage.models.screening import Photograph
from storage.repositories.photographs import record_retrieval, register_instances
from storage.repositories.unit_of_work import DataStore
from tests.compatibility.site_builder import REVIEWED_PATIENT_ID

ERASE_ARGUMENTS = ("erase", "--patient-id", REVIEWED_PATIENT_ID, "--why", "Request 7", "--yes")


@pytest.fixture
def backup_directory(tmp_path):
    return tmp_path / "backup"


def add_photograph(database, patient_number):
    """Register and archive a photograph of a new patient, and return its ID."""
    study = create_study(patient_number, "Late", date.today())
    instance = InstanceReference(study.uid, "1.2", f"1.2.{patient_number}", "")
    archive = Archive(database.archive_directory)
    with DataStore(database, triage_case).begin_write() as unit:
        register_instances(unit, "main", study, [instance])
        photograph_id = unit.session.scalar(select(Photograph.id).filter_by(sop_uid=instance.uid))
        source = archive.write_file(photograph_id, ArtifactName.SOURCE, b"%d" % patient_number)
        record_retrieval(unit, photograph_id, source, study, None, "")
    return photograph_id


def drop_last_event(rows):
    return rows | {"events": rows["events"][:-1]}


@pytest.mark.parametrize("target_dialect", ["sqlite", "postgresql"])
def test_restore_backup_taken_while_daemon_runs_recovers_all_rows_and_files(
    site, target_dialect, create_empty_site, postgres, backup_directory
):
    rows, files = site.read_rows(), site.read_files()
    with open_site_exclusively(site.settings):
        assert site.run_command("backup", backup_directory).exit_code == 0
    shutil.rmtree(site.archive_directory)
    restored_site = create_empty_site(url=postgres.create_database() if target_dialect == "postgresql" else None)

    assert restored_site.run_command("restore", backup_directory).exit_code == 0

    assert restored_site.run_command("verify").exit_code == 0
    restored_rows = restored_site.read_rows()
    assert (drop_last_event(restored_rows), restored_site.read_files()) == (rows, files)
    assert (restored_rows["events"][-1].who, restored_rows["events"][-1].what) == ("engineer", "restored")
    assert (backup_directory / "fundusd.toml").read_text() == site.config_path.read_text()
    for root in (restored_site.archive_directory, backup_directory):
        assert [path for path in (root, *root.rglob("*/*"), *root.glob("*.sqlite")) if path.stat().st_mode & 0o77] == []
    with restored_site.open_database() as database:
        assert add_photograph(database, 9) == len(rows["photographs"]) + 1


def test_backup_with_writes_between_tables_is_consistent(site, create_empty_site, backup_directory, monkeypatch):
    rows = site.read_rows()
    copy_table = snapshot._copy_table
    patient_numbers = count(10)
    with site.open_database() as database, monkeypatch.context() as patch:

        def copy_table_then_write(*arguments):
            row_count = copy_table(*arguments)
            add_photograph(database, next(patient_numbers))
            return row_count

        patch.setattr(snapshot, "_copy_table", copy_table_then_write)
        site.run_command("backup", backup_directory)
    restored_site = create_empty_site()
    restored_site.run_command("restore", backup_directory)
    assert len(site.read_rows()["photographs"]) > len(rows["photographs"])
    assert drop_last_event(restored_site.read_rows()) == rows


def test_backup_repeated_copies_only_new_files_and_deletes_erased_ones(sqlite_site, backup_directory):
    sqlite_site.run_command("backup", backup_directory)
    sqlite_site.run_command(*ERASE_ARGUMENTS)
    with sqlite_site.open_database() as database:
        add_photograph(database, 9)
    assert "; 1 are new" in sqlite_site.run_command("backup", backup_directory).output
    assert {path.name for path in backup_directory.glob("files/*/*")} == {
        hashlib.sha256(content).hexdigest() for content in sqlite_site.read_files().values()
    }
    assert REVIEWED_PATIENT_ID.encode() not in (backup_directory / "ledger.sqlite").read_bytes()


def test_backup_interrupted_leaves_previous_backup_intact(
    sqlite_site, create_empty_site, backup_directory, monkeypatch
):
    files = sqlite_site.read_files()
    sqlite_site.run_command("backup", backup_directory)
    with sqlite_site.open_database() as database:
        add_photograph(database, 9)

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(BackupStore, "write_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        sqlite_site.run_command("backup", backup_directory)
    restored_site = create_empty_site()
    assert restored_site.run_command("restore", backup_directory).exit_code == 0
    assert restored_site.read_files() == files


def test_backup_with_damaged_file_reports_it_and_copies_the_others(sqlite_site, create_empty_site, backup_directory):
    damaged_path = next(path for path in sqlite_site.read_files() if path.endswith("source.dcm"))
    (sqlite_site.archive_directory / damaged_path).write_bytes(b"corrupt")
    restored_site = create_empty_site()
    for site, command in ((sqlite_site, "backup"), (restored_site, "restore")):
        result = site.run_command(command, backup_directory)
        assert result.exit_code == 1
        assert damaged_path in result.output
    assert restored_site.read_files().keys() == sqlite_site.read_files().keys() - {damaged_path}


def test_backup_with_thorough_option_replaces_corrupted_copy(sqlite_site, backup_directory):
    sqlite_site.run_command("backup", backup_directory)
    path = next(backup_directory.glob("files/*/*"))
    expected_content = path.read_bytes()
    path.write_bytes(expected_content[::-1])
    sqlite_site.run_command("backup", backup_directory, "--thorough")
    assert path.read_bytes() == expected_content


def test_backup_from_empty_database_refuses_to_overwrite_backup(sqlite_site, create_empty_site, backup_directory):
    sqlite_site.run_command("backup", backup_directory)
    expected_paths = sorted(backup_directory.glob("files/*/*"))
    with pytest.raises(StorageError, match="contains changes that this database lacks"):
        create_empty_site().run_command("backup", backup_directory)
    assert sorted(backup_directory.glob("files/*/*")) == expected_paths


def test_backup_and_restore_with_invalid_directory_change_nothing(sqlite_site, backup_directory, tmp_path):
    sqlite_site.run_command("backup", backup_directory)
    expected_contents = sqlite_site.read_rows(), sqlite_site.read_files()
    for command, directory, expected_message in (
        ("backup", tmp_path, "is not a backup"),
        ("backup", sqlite_site.archive_directory / "copy", "inside the archive"),
        ("restore", tmp_path, "no finished backup"),
        ("restore", backup_directory, "is in use"),
    ):
        with pytest.raises(StorageError, match=expected_message):
            sqlite_site.run_command(command, directory)
    assert (sqlite_site.read_rows(), sqlite_site.read_files()) == expected_contents


def test_erase_during_backup_is_refused(sqlite_site):
    with acquire_maintenance_lock(sqlite_site.archive_directory), pytest.raises(StorageError, match="Try again"):
        sqlite_site.run_command(*ERASE_ARGUMENTS)


def test_move_database_to_postgresql_copies_all_rows_and_retires_sqlite_file(sqlite_site, postgres):
    rows = sqlite_site.read_rows()
    site = sqlite_site.configure(postgres.create_database().replace("+psycopg", ""))
    with pytest.raises(StorageError, match="fundusd move-ledger"):
        site.run_command("status")

    assert site.run_command("move-ledger").exit_code == 0

    assert drop_last_event(site.read_rows()) == rows
    assert site.run_command("verify").exit_code == 0
    with site.open_database() as database:
        assert add_photograph(database, 9) == len(rows["photographs"]) + 1
    assert len(list(site.archive_directory.glob("old-ledgers/*.sqlite"))) == 1
    with pytest.raises(StorageError, match="its database is empty"):
        site.configure().run_command("status")
