"""The site that 0.1.0 stored, at schema revision 0002."""

import subprocess
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pydicom
import pytest
from sqlalchemy import create_engine, select, text

from storage.database.engine import SQLITE_FILE_NAME, Database
from storage.database.revisions import upgrade_schema
from storage.database.snapshot import copy_rows, open_snapshot, reflect_tables
from storage.domain.dicom_entities import Eye
from storage.maintenance.verification import verify_archive
from storage.models.screening import File, FormerPatient
from tests.compatibility.contracts import wait_until_passes
from tests.compatibility.site_builder import RELEASES_DIRECTORY
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section
from tests.support.corrections import list_standing_instances, read_rows, split_verdict_reports
from tests.support.dicom import get_source_uid
from tests.support.orthanc import DICOMWEB_PLUGIN_PATH

LUA_SCRIPT_PATH = Path(__file__).parents[2] / "deploy" / "orthanc-rejection-notes.lua"
SEG_QUERY = {"Level": "Instance", "Query": {"Modality": "SEG"}}


@pytest.fixture
def archive_directory(tmp_path):
    subprocess.run(["tar", "-xf", RELEASES_DIRECTORY / "0.1.0.tar.xz", "--directory", tmp_path], check=True)
    return tmp_path / "archive"


def read_tables(connection):
    return {
        name: [dict(row) for row in connection.execute(select(table).order_by(table.c.id)).mappings()]
        for name, table in reflect_tables(connection).items()
    }


def get_uncertainty_maps(instances):
    return {
        get_source_uid(instance): instance.pixel_array
        for instance in instances
        if instance.get("SegmentationType") == "FRACTIONAL"
    }


def test_upgrade_keeps_every_value_and_file_and_recovers_former_patients(archive_directory, database_url):
    with open_snapshot(archive_directory / SQLITE_FILE_NAME) as source:
        source.execute(
            text(
                "INSERT INTO events (at, who, what, why, case_id) "
                "SELECT max(at), 'fundusd', 'corrected', :why, 2 FROM events"
            ),
            {"why": 'PACS "main" changed its patient from record 1 to record 2.'},
        )
        expected_tables = read_tables(source)
        if database_url:
            engine = create_engine(database_url)
            with engine.begin() as target:
                upgrade_schema(target, "0002")
                copy_rows(source, target)
            engine.dispose()

    with closing(Database(archive_directory, database_url)) as database, database.open_read_session() as session:
        tables = read_tables(session.connection())
        assert verify_archive(database).errors == []
        assert session.execute(select(FormerPatient.case_id, FormerPatient.patient_id)).all() == [(2, 1)]
        if not database_url:
            assert session.execute(text("PRAGMA foreign_key_check")).all() == []

    for name, expected_rows in expected_tables.items():
        for row, expected_row in zip(tables[name], expected_rows, strict=True):
            assert {column: row[column] for column in expected_row} == expected_row


@pytest.mark.usefixtures("archive_directory")
def test_first_run_after_upgrade_does_not_recreate_deleted_studies(
    create_batch_harness, faulty_pacs, create_study_photographs
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=None)
    with harness.database.begin_transaction() as session:
        session.execute(text("UPDATE files SET sending = 'DONE' WHERE sending = 'UNCONFIRMED'"))
        session.execute(text("UPDATE files SET remediation = 'REFILE' WHERE name = 'report.dcm'"))

    faulty_pacs.add_instances(photographs := create_study_photographs(eyes=[Eye.LEFT]))
    harness.run_batch()  # Until the new study is retrieved, nothing shows that the PACS's index works.

    assert harness.run_batch().errors == []

    assert {instance.StudyInstanceUID for instance in faulty_pacs.list_instances()} == {photographs[0].StudyInstanceUID}
    assert set(read_rows(harness, File.remediation)) == {None}


@pytest.mark.parametrize("is_script_installed_first", [True, False])
def test_first_run_after_upgrade_replaces_invalid_jpeg_ls_in_orthanc(
    archive_directory, start_orthanc, create_batch_harness, is_script_installed_first
):
    script_options = {"LuaScripts": [str(LUA_SCRIPT_PATH)]}
    plugin_options = {"Plugins": [str(DICOMWEB_PLUGIN_PATH)]}
    orthanc = start_orthanc(**plugin_options, **(script_options if is_script_installed_first else {}))
    instances = [pydicom.dcmread(path) for path in sorted(archive_directory.rglob("*.dcm"))]
    expected_maps = get_uncertainty_maps(instances)
    photographs = [instance for instance in instances if instance.SOPInstanceUID in expected_maps]
    orthanc.upload_instances(instances)

    def is_study_retrievable(study_uid):
        headers = {"Accept": 'multipart/related; type="application/dicom"'}
        try:
            response = orthanc.http.get(f"/dicom-web/studies/{study_uid}", headers=headers)
        except httpx.RemoteProtocolError:  # Orthanc aborts a response that it has begun.
            return False
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": study_uid}}
        return response.content.count(b"\0DICM") == len(orthanc.http.post("/tools/find", json=query).json())

    assert not is_study_retrievable(photographs[0].StudyInstanceUID)
    harness = create_batch_harness(build_dimse_section(orthanc, ae_title="ORTHANC"), database_url=None)

    assert harness.run_batch().errors == []

    if not is_script_installed_first:
        orthanc.__exit__()
        orthanc = start_orthanc(**plugin_options, **script_options)

    def assert_rejected_instances_deleted():
        assert len(orthanc.http.post("/tools/find", json=SEG_QUERY).json()) == 2 * len(photographs)

    wait_until_passes(assert_rejected_instances_deleted)
    assert all(is_study_retrievable(photograph.StudyInstanceUID) for photograph in photographs)
    stored_instances = split_verdict_reports(list_standing_instances(orthanc.list_instances()))[1]
    assert_results_stored_once(stored_instances, photographs)
    np.testing.assert_equal(get_uncertainty_maps(stored_instances), expected_maps)
