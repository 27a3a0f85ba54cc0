import json
import shutil
from datetime import date
from functools import partial

import pytest
from sqlalchemy import func, select
from typer.testing import CliRunner

from daemon.batch.runner import BatchRunner
from daemon.cli import app
from daemon.context import open_site_exclusively
from daemon.errors import FundusdError
from storage.domain.dicom_entities import Eye, StudyQuery
from storage.models.screening import Event, Result
from storage.repositories.batch_requests import enqueue_batch_request
from storage.repositories.search_cursors import find_last_search_date
from tests.support.batch_harness import assert_results_stored_once, filter_results
from tests.support.dicom import list_dciodvfy_errors
from tests.support.fake_pipeline import create_fake_pipeline
from tests.support.site import write_settings
from tests.support.study_reports import list_pdf_instances

FIRST_PATIENT = ("DEMO-001", "Demo^Patient1")
WITHDRAW_ARGUMENTS = ("withdraw", "--accession", "A00001", "--reason", "wrong patient")
REPROCESS_ARGUMENTS = ("reprocess", "--since", "2020-01-01")


@pytest.fixture
def run_command(batch_harness, faulty_pacs, quick_bundle, tmp_path, monkeypatch):
    """Return a function that runs a command in this process, on the harness's archive and with the fake pipeline."""
    runner_factory = partial(BatchRunner, create_pipeline=create_fake_pipeline)
    monkeypatch.setattr("daemon.commands.batch_operations.BatchRunner", runner_factory)
    batch_harness.update_settings(compute={"bundle": quick_bundle})

    def invoke_cli(*arguments, bundle=quick_bundle, top_level_settings=""):
        config_path = write_settings(tmp_path, faulty_pacs.port, "DEMO", bundle, "retries = 0\n")
        config_path.write_text(top_level_settings + config_path.read_text())
        return CliRunner().invoke(
            app, [*arguments, "--config", str(config_path)], env={"SUDO_USER": "engineer"}, catch_exceptions=False
        )

    return invoke_cli


@pytest.fixture
def newer_bundle(quick_bundle, tmp_path):
    """Return a copy of the bundle with a different version."""
    bundle_directory = shutil.copytree(quick_bundle, tmp_path / "newer")
    with (bundle_directory / "models" / "referral.json").open("a") as file:
        file.write("\n")
    return bundle_directory


def list_rejection_notes(pacs):
    return [instance for instance in filter_results(pacs.list_instances()) if instance.Modality == "KO"]


def get_rejected_uids(note):
    return {item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in note.ContentSequence}


@pytest.mark.usefixtures("single_photograph_study")
def test_run_once_with_dry_run_lists_studies_and_changes_nothing(run_command, batch_harness, faulty_pacs):
    result = run_command("run-once", "--dry-run")

    assert result.exit_code == 0
    assert "A00001" in result.output
    assert "Would fetch 1 new objects" in result.output
    assert not batch_harness.count_photographs()
    assert not faulty_pacs.retrieval_counts
    assert batch_harness.read_repository(find_last_search_date, "main") is None


def test_run_once_with_sending_disabled_withholds_until_retry_unsent(
    run_command, batch_harness, faulty_pacs, single_photograph_study
):
    assert run_command("run-once", top_level_settings="send = false\n").exit_code == 0
    assert run_command("run-once").exit_code == 0

    assert not faulty_pacs.store_counts
    assert json.loads(run_command("status", "--json").output)["objects"]["withheld"] == 4
    assert "missing_eye" in batch_harness.get_case_reasons()[FIRST_PATIENT]
    assert run_command("retry", "--unsent").exit_code == 0
    assert_results_stored_once(faulty_pacs.list_instances(), single_photograph_study)


def test_backfill_and_fetch_with_selection_process_only_matching_studies(
    run_command, faulty_pacs, create_study_photographs
):
    earlier_study, selected_study, later_study = (
        create_study_photographs(date(2020, 3, day), [Eye.LEFT]) for day in (1, 2, 3)
    )
    faulty_pacs.add_instances(earlier_study + selected_study + later_study)

    assert run_command("backfill", "--since", "2020-03-02", "--until", "2020-03-02").exit_code == 0
    assert_results_stored_once(faulty_pacs.list_instances(), selected_study)
    assert run_command("fetch", "A00003").exit_code == 0
    assert_results_stored_once(faulty_pacs.list_instances(), selected_study + later_study)
    with pytest.raises(FundusdError, match="No PACS lists"):
        run_command("fetch", "A99999")
    assert run_command("fetch", "A*").exit_code == 2


def get_request_states(run_command):
    return [request["state"] for request in json.loads(run_command("status", "--json").output)["requests"]]


def test_fetch_during_run_once_is_done_before_it_exits(
    run_command, faulty_pacs, create_study_photographs, batch_harness
):
    faulty_pacs.add_instances(old_study := create_study_photographs(date(2020, 3, 1), [Eye.LEFT]))
    faulty_pacs.add_instances(recent_study := create_study_photographs(eyes=[Eye.LEFT]))

    def enqueue_request(_):
        faulty_pacs.clear_faults()
        batch_harness.write_repository(enqueue_batch_request, StudyQuery(accession="A00001"))

    faulty_pacs.faults["get"] = enqueue_request

    assert run_command("run-once").exit_code == 0

    assert_results_stored_once(faulty_pacs.list_instances(), old_study + recent_study)
    assert get_request_states(run_command) == ["done"]


def test_fetch_while_locked_is_pending_in_status_and_fails_for_unknown_accession(run_command, batch_harness):
    with open_site_exclusively(batch_harness.settings):
        assert "Queued as request 1" in run_command("fetch", "A99999").output
    assert "Request 1: pending" in run_command("status").output

    run_command("run-once")

    assert get_request_states(run_command) == ["failed"]
    assert "WARNING: Request 1 is not done (attempts: 1). No PACS lists" in run_command("summary").output
    assert "A99999" not in run_command("status", "--json").output


def test_retry_after_photograph_is_repaired_in_pacs_retrieves_it_again(
    run_command, batch_harness, faulty_pacs, single_photograph_study
):
    [photograph] = single_photograph_study
    pixel_element = photograph["PixelData"]
    del photograph.PixelData
    run_command("run-once")
    assert batch_harness.count_photographs() == {"failed": 1}
    photograph.add(pixel_element)

    assert run_command("retry").exit_code == 0

    batch_harness.assert_recovers(faulty_pacs.list_instances, [photograph])


def test_reprocess_with_new_bundle_keeps_old_result_until_withdrawn(
    run_command, batch_harness, faulty_pacs, single_photograph_study, newer_bundle
):
    run_command("run-once")
    old_uids = {result.SOPInstanceUID for result in filter_results(faulty_pacs.list_instances())}

    assert "Analysed 1" in run_command(*REPROCESS_ARGUMENTS, bundle=newer_bundle).output
    assert "Analysed 0" in run_command(*REPROCESS_ARGUMENTS, bundle=newer_bundle).output
    assert run_command("withdraw", "--superseded", "--reason", "new bundle", bundle=newer_bundle).exit_code == 0

    [note] = list_rejection_notes(faulty_pacs)
    assert (note.ConceptNameCodeSequence[0].CodeValue, get_rejected_uids(note)) == ("113001", old_uids)
    excluded_uids = {*old_uids, note.SOPInstanceUID}
    assert_results_stored_once(
        [instance for instance in faulty_pacs.list_instances() if instance.SOPInstanceUID not in excluded_uids],
        single_photograph_study,
    )
    with batch_harness.database.open_read_session() as session:
        assert session.scalar(select(func.count(Result.id))) == 2
    assert batch_harness.count_photographs() == {"delivered": 1}


@pytest.mark.usefixtures("single_photograph_study")
def test_reprocess_with_deleted_study_does_not_recreate_it(run_command, batch_harness, faulty_pacs, newer_bundle):
    run_command("run-once")
    run_command("run-once")
    faulty_pacs.instances.clear()

    run_command(*REPROCESS_ARGUMENTS, bundle=newer_bundle)

    assert (faulty_pacs.list_instances(), batch_harness.count_photographs()) == ([], {"failed": 1})
    with batch_harness.database.open_read_session() as session:
        assert [result.withdrawn_at is None for result in session.scalars(select(Result))] == [True, False]


@pytest.mark.usefixtures("dicom_tools")
def test_withdraw_by_accession_rejects_result_permanently_and_queues_case(
    run_command, batch_harness, faulty_pacs, single_photograph_study, tmp_path
):
    [photograph] = single_photograph_study
    run_command("run-once")
    result_uids = set(faulty_pacs.store_counts)

    assert run_command(*WITHDRAW_ARGUMENTS).exit_code == 0

    [note] = list_rejection_notes(faulty_pacs)
    assert (note.ConceptNameCodeSequence[0].CodeValue, get_rejected_uids(note)) == ("113037", result_uids)
    assert (note.PatientID, note.StudyInstanceUID) == (photograph.PatientID, photograph.StudyInstanceUID)
    assert list_dciodvfy_errors(next(batch_harness.archive.root.rglob("rejection.dcm")), tmp_path) == []
    _, withdrawal_notice = list_pdf_instances(faulty_pacs.list_instances())
    faulty_pacs.instances = {instance.SOPInstanceUID: instance for instance in (photograph, withdrawal_notice)}
    assert "sent 0 objects" in run_command("retry", "--unsent").output
    assert batch_harness.run_batch().counters.sent == 0
    assert "failed" in batch_harness.get_case_reasons()[FIRST_PATIENT]


def test_withdraw_after_photograph_is_deleted_still_sends_rejection_note(
    run_command, faulty_pacs, single_photograph_study
):
    run_command("run-once")
    del faulty_pacs.instances[single_photograph_study[0].SOPInstanceUID]

    run_command(*WITHDRAW_ARGUMENTS)

    assert len(list_rejection_notes(faulty_pacs)) == 1


@pytest.mark.usefixtures("single_photograph_study")
def test_reprocess_with_withdrawn_result_requires_accession(run_command, batch_harness, newer_bundle):
    run_command("run-once")
    run_command(*WITHDRAW_ARGUMENTS)

    assert "Analysed 0" in run_command(*REPROCESS_ARGUMENTS, bundle=newer_bundle).output
    assert "Analysed 1" in run_command("reprocess", "--accession", "A00001", bundle=newer_bundle).output

    with batch_harness.database.open_read_session() as session:
        actors = session.scalars(select(Event.actor).where(Event.action.in_(["withdrawn", "reopened"])))
        assert set(actors) == {"engineer"}


@pytest.mark.usefixtures("single_photograph_study")
def test_verify_with_damaged_file_names_it(run_command, batch_harness):
    run_command("run-once")
    assert run_command("verify").exit_code == 0
    next(batch_harness.archive.root.rglob("overlay.png")).write_bytes(b"corrupt")

    result = run_command("verify")

    assert result.exit_code == 1
    assert "overlay.png is damaged" in result.output


@pytest.mark.usefixtures("single_photograph_study")
def test_check_with_valid_site_retrieves_and_sends_nothing(run_command, faulty_pacs):
    result = run_command("check")

    assert result.exit_code == 0, result.output
    assert "Retrieved a photograph" in result.output
    assert not faulty_pacs.store_counts


def test_check_with_invalid_bundle_and_stopped_pacs_reports_each_remedy(run_command, faulty_pacs, tmp_path):
    faulty_pacs.__exit__()

    result = run_command("check", bundle=tmp_path)

    assert result.exit_code == 1
    model_line, pacs_line = (line for line in result.output.splitlines() if line.startswith("FAIL"))
    assert "is not a bundle" in model_line
    assert "Check that it is running" in pacs_line
