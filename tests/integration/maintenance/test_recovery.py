"""Erasures, withdrawals and restores of a site that has a PACS and no model."""

import shutil
import subprocess
from pathlib import Path

import pytest

from daemon.batch.retrieval import SourceRetriever
from daemon.service.bundle_registry import BundleRegistry
from monai_bundle.errors import BundleError
from monai_bundle.manifest import Bundle, resolve_bundle
from storage.database.engine import SQLITE_FILE_NAME, Database
from storage.database.snapshot import write_snapshot
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye
from storage.errors import StorageError
from storage.maintenance import restore
from storage.models.screening import Case, Patient, Result
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section
from tests.support.corrections import list_standing_instances, read_rows
from tests.support.disk import run_on_small_disk
from tests.support.site_harness import SiteHarness

ERASE_ARGUMENTS = ("erase", "--why", "Request 7", "--yes")
WITHDRAW_ARGUMENTS = ("withdraw", "--reason", "wrong patient", "--accession")


@pytest.fixture
def cli(tmp_path, faulty_pacs):
    """Runs commands on the site of `batch_harness`."""
    site = SiteHarness(tmp_path).configure()
    site.config_path.write_text(site.config_path.read_text().replace("port = 1\n", f"port = {faulty_pacs.port}\n"))
    return site


@pytest.fixture
def backup_directory(tmp_path):
    return tmp_path / "backup"


def list_files_containing(directory, text):
    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def delete_archive(harness):
    harness.database.close()
    shutil.rmtree(harness.archive.root)


@pytest.mark.parametrize(
    ("new_name", "erased_id", "expected_names"),
    [("Demo^Patient1", "DEMO-001", []), ("Other^Name", "OTHER", []), ("Other^Name", "DEMO-001", ["Other^Name"])],
)
@pytest.mark.usefixtures("single_photograph_study")
def test_erase_after_correction_leaves_no_trace_and_keeps_another_persons_case(
    cli, batch_harness, faulty_pacs, new_name, erased_id, expected_names
):
    batch_harness.run_batch()
    for instance in faulty_pacs.list_instances():
        instance.update({"PatientID": "OTHER", "PatientName": new_name})
    batch_harness.run_batch()
    write_snapshot(batch_harness.database.engine, batch_harness.database.create_old_database_path("before-upgrade"))

    assert cli.run_command(*ERASE_ARGUMENTS, "--patient-id", erased_id).exit_code == 0

    assert list_files_containing(cli.archive_directory, "Patient1") == []
    assert list_files_containing(cli.archive_directory, "DEMO-001") == []
    assert cli.run_command("verify").exit_code == 0
    assert batch_harness.run_batch().counters.analysed == 0
    assert read_rows(batch_harness, Patient.name) == expected_names


def test_erase_by_case_removes_only_that_unidentified_patient_for_good(
    cli, batch_harness, faulty_pacs, create_study_photographs
):
    anonymous = {"PatientID": "", "PatientName": "", "PatientBirthDate": ""}
    photographs = [create_study_photographs(eyes=[Eye.LEFT], **anonymous)[0] for _ in range(2)]
    faulty_pacs.add_instances(photographs)
    batch_harness.run_batch()
    study_uids = read_rows(batch_harness, Case.study_uid)

    assert cli.run_command(*ERASE_ARGUMENTS, "--case", 1).exit_code == 0

    for photograph in photographs:
        SourceRetriever(batch_harness.context).store_pushed_instance(encode_dataset(photograph))
    assert batch_harness.run_batch().counters.analysed == 0
    assert read_rows(batch_harness, Case.study_uid) == study_uids[1:]


@pytest.mark.parametrize(("new_name", "expected_count"), [("Demo^Patient1", 0), ("Other^Name", 1)])
def test_run_with_erased_study_moved_afterwards_screens_it_only_for_another_person(
    cli, batch_harness, single_photograph_study, new_name, expected_count
):
    batch_harness.update_settings(send=False)
    batch_harness.run_batch()
    cli.run_command(*ERASE_ARGUMENTS, "--patient-id", "DEMO-001")
    single_photograph_study[0].update({"PatientID": "OTHER", "PatientName": new_name})

    assert batch_harness.run_batch().counters.analysed == expected_count


def test_withdraw_with_shared_accession_number_asks_and_withdraws_one_patient(
    cli, batch_harness, faulty_pacs, create_study_photographs
):
    for _ in range(2):
        faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT], AccessionNumber="SHARED"))
    batch_harness.run_batch()

    assert cli.run_command(*WITHDRAW_ARGUMENTS, "SHARED", stdin="").exit_code == 1
    assert read_rows(batch_harness, Result.withdrawn_at) == [None, None]
    assert cli.run_command(*WITHDRAW_ARGUMENTS, "SHARED", stdin="2\n").exit_code == 0
    assert [time is None for time in read_rows(batch_harness, Result.withdrawn_at)] == [True, False]


def test_restore_of_older_backup_doubles_no_result_and_repeats_erasure_and_withdrawals(
    cli, batch_harness, faulty_pacs, create_study_photographs, backup_directory
):
    erased, withdrawn, later_withdrawn, later = (create_study_photographs(eyes=[Eye.LEFT]) for _ in range(4))
    faulty_pacs.add_instances(erased + withdrawn)
    batch_harness.run_batch()
    cli.run_command("backup", backup_directory)
    faulty_pacs.add_instances(later_withdrawn + later)
    batch_harness.run_batch()
    cli.run_command(*ERASE_ARGUMENTS, "--patient-id", erased[0].PatientID)
    for [photograph] in (withdrawn, later_withdrawn):
        cli.run_command(*WITHDRAW_ARGUMENTS, photograph.AccessionNumber)
    delete_archive(batch_harness)

    assert cli.run_command("restore", backup_directory).exit_code == 0
    assert batch_harness.run_batch().errors == []

    assert list_files_containing(cli.archive_directory, "Patient1") == []
    assert batch_harness.count_photographs() == {"delivered": 1, "failed": 2}
    assert_results_stored_once(list_standing_instances(faulty_pacs.list_instances()), erased + later)
    assert cli.run_command("verify").exit_code == 0


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.usefixtures("single_photograph_study")
def test_restore_after_failure_blocks_site_and_can_be_repeated(
    cli, batch_harness, backup_directory, monkeypatch, is_committed
):
    batch_harness.run_batch()
    cli.run_command("backup", backup_directory)
    expected_files = cli.read_files()
    delete_archive(batch_harness)
    copy_database = restore._copy_database

    def copy_database_and_fail(*arguments):
        if is_committed:
            copy_database(*arguments)
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(restore, "_copy_database", copy_database_and_fail)
        with pytest.raises(OSError, match="Input/output"):
            cli.run_command("restore", backup_directory)

    with pytest.raises(StorageError, match="restore` again"):
        Database(cli.archive_directory)
    assert cli.run_command("restore", backup_directory).exit_code == 0
    assert (cli.read_files(), len(cli.read_rows()["results"])) == (expected_files, 1)


@pytest.mark.usefixtures("single_photograph_study")
def test_restore_with_damaged_option_replaces_only_damaged_files(cli, batch_harness, backup_directory):
    batch_harness.run_batch()
    cli.run_command("backup", backup_directory)
    expected_files = cli.read_files()
    next(cli.archive_directory.rglob("report.dcm")).write_bytes(b"corrupt")

    assert "Restored 1 files" in cli.run_command("restore", backup_directory, "--damaged").output
    assert cli.read_files() == expected_files


@pytest.mark.parametrize("fault", ["full", "read-only", "read-only with log"])
@pytest.mark.usefixtures("single_photograph_study")
def test_maintenance_on_full_or_read_only_disk_succeeds(batch_harness, tmp_path, backup_directory, fault):
    batch_harness.run_batch()
    site = SiteHarness(tmp_path / "small").configure(archive_settings="keep_sources_days = 1")
    site.archive_directory.mkdir()
    if fault != "read-only with log":
        batch_harness.database.close()

    def run_commands():
        shutil.copytree(batch_harness.archive.root, site.archive_directory, dirs_exist_ok=True)
        if fault == "full":
            with pytest.raises(OSError, match="No space"):
                (site.archive_directory / "filler").write_bytes(bytes(5_000_000))
        else:
            subprocess.run(["mount", "-o", "remount,ro", site.archive_directory], check=True)
        commands = [["status"], ["backup", backup_directory], *([["prune"]] if fault == "full" else [])]
        return {site.run_command(*command).exit_code for command in commands}

    assert run_on_small_disk(site.archive_directory, run_commands) == {0}
    assert "source.dcm" in (backup_directory / SQLITE_FILE_NAME).read_text("latin-1")


@pytest.mark.parametrize("new_name", ["Main", "central"])
def test_run_after_pacs_is_renamed_doubles_no_result(batch_harness, faulty_pacs, single_photograph_study, new_name):
    single_photograph_study[0].IssuerOfPatientID = ""
    batch_harness.run_batch()
    batch_harness.update_settings(pacs=[build_dimse_section(faulty_pacs, new_name)])

    batch_harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)

    assert read_rows(batch_harness, Patient.issuer) == [new_name]


def test_installed_bundle_with_damaged_graph_is_refused_until_installed_again(tmp_path):
    models_directory = tmp_path / "bundle" / "models"
    models_directory.mkdir(parents=True)
    for suffix in ("json", "onnx", "safetensors"):
        shutil.copy(Bundle().get_model_path("landmarks", suffix), models_directory)
    bundle = Bundle(models_directory.parent)
    registry = BundleRegistry(tmp_path / "archive")
    installed_root = registry.install_bundle(bundle).root
    graph_path = Path(installed_root, "models", "landmarks.onnx")
    graph_path.write_bytes(graph_path.read_bytes().replace(b"Relu", b"Tanh") + b"\0")

    with pytest.raises(BundleError, match="graph"):
        _ = resolve_bundle(installed_root).version

    assert registry.install_bundle(bundle).version == bundle.version == installed_root.name
