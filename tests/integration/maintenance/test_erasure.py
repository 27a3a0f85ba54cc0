from datetime import date

import pytest
from sqlalchemy import text

from daemon.context import open_site
from daemon.demo.synthetic_studies import create_study
from daemon.errors import FundusdError
from storage.domain.dicom_entities import PatientIdentity, Study
from storage.errors import StorageError
from storage.repositories.cases import get_or_create_case
from tests.compatibility.site_builder import QUEUED_PATIENT_ID, REVIEWED_PATIENT_ID


def run_erase(site, identifier, *options):
    return site.run_command("erase", "--patient-id", identifier, "--why", "Request 7", "--yes", *options)


def insert_case(site, study):
    with open_site(site.settings) as context, context.store.begin_write() as unit:
        return get_or_create_case(unit, study).id


def test_erase_one_patient_removes_their_data_and_keeps_the_other(site):
    rows_before, files = site.read_rows(), site.read_files()
    first_photograph_path = site.archive_directory / next(path for path in files if "/1/" in path)
    first_photograph_path.with_suffix(".partial").write_text(REVIEWED_PATIENT_ID)
    identifiers = [REVIEWED_PATIENT_ID, "Åström", "A00001", "A made-up verdict", rows_before["cases"][0].study_uid]
    assert all(identifier in repr(rows_before) for identifier in identifiers)

    # An open connection prevents SQLite from deleting its write-ahead log.
    with site.open_database() as database, database.open_read_session():
        assert site.run_command("erase", "--why", "Request 7", stdin=f"{REVIEWED_PATIENT_ID}\ny\n").exit_code == 0
        stored_bytes = b"".join(path.read_bytes() for path in site.archive_directory.rglob("*") if path.is_file())

    rows = site.read_rows()
    assert [value for value in identifiers if value in repr(rows) or value.encode() in stored_bytes] == []
    assert [patient.identifier for patient in rows["patients"]] == [QUEUED_PATIENT_ID]
    assert rows["photographs"] == rows_before["photographs"][-1:]
    assert rows["accounts"] == rows_before["accounts"]
    assert rows["verdicts"] == rows["graded_eyes"] == []
    assert [(entry.what, entry.case_id) for entry in rows["accesses"]] == [("erased a patient", None)]
    assert site.read_files() == {path: content for path, content in files.items() if "/4/" in path}
    assert (rows["events"][-1].who, rows["events"][-1].what) == ("engineer", "erased a patient")
    assert rows["events"][-1].why.startswith("Request 7")
    assert site.run_command("verify").exit_code == 0


def test_erase_with_unknown_table_follows_its_foreign_key(site):
    with site.open_database() as database, database.begin_transaction() as session:
        session.execute(
            text("CREATE TABLE remarks (id INTEGER PRIMARY KEY, result_id INTEGER REFERENCES results (id))")
        )
        session.execute(text("INSERT INTO remarks VALUES (1, 1), (2, 3), (3, NULL)"))
    run_erase(site, REVIEWED_PATIENT_ID)
    assert [remark.id for remark in site.read_rows()["remarks"]] == [2, 3]


def test_case_id_after_erasure_is_not_reused(site):
    erased_case_id = site.read_rows()["cases"][-1].id
    run_erase(site, QUEUED_PATIENT_ID)
    assert insert_case(site, create_study(9, "Next", date.today())) > erased_case_id


@pytest.mark.parametrize(
    ("other_patient", "option", "option_value"),
    [
        (PatientIdentity("OTHER", REVIEWED_PATIENT_ID, "Other", "19510101"), "--issuer", "OTHER"),
        (PatientIdentity("DEMO", REVIEWED_PATIENT_ID, "Other", "2000"), "--birth-date", "2000"),
    ],
)
def test_erase_ambiguous_patient_id_requires_selection(sqlite_site, other_patient, option, option_value):
    expected_patients = sqlite_site.read_rows()["patients"]
    insert_case(sqlite_site, Study("1.2.3", other_patient, None, "", ""))
    with pytest.raises(StorageError, match=option):
        run_erase(sqlite_site, REVIEWED_PATIENT_ID)
    run_erase(sqlite_site, REVIEWED_PATIENT_ID, option, option_value)
    assert sqlite_site.read_rows()["patients"] == expected_patients


def test_erase_with_unknown_id_identifying_reason_or_no_confirmation_changes_nothing(sqlite_site):
    expected_rows = sqlite_site.read_rows()
    arguments = ("erase", "--patient-id", REVIEWED_PATIENT_ID, "--why")
    with pytest.raises(StorageError, match="no such patient"):
        run_erase(sqlite_site, "DEMO-%")
    with pytest.raises(FundusdError, match="does not repeat it"):
        sqlite_site.run_command(*arguments, f"Asked by {REVIEWED_PATIENT_ID}.")
    assert sqlite_site.run_command(*arguments, "Request 7", stdin="n\n").exit_code == 1
    assert sqlite_site.read_rows() == expected_rows
