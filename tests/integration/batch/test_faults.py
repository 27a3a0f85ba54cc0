"""After each injected fault is cleared, the next run delivers every result exactly once."""

import os
import random
import socket
from dataclasses import replace

import pytest
from pydicom import uid
from sqlalchemy import select

from daemon.batch import retrieval
from daemon.commands.status_report import build_status_report, format_status_lines
from daemon.compute.pipeline import create_pipeline
from daemon.context import create_site_context, open_site_exclusively
from storage.database.engine import Database
from storage.database.locks import acquire_daemon_lock
from storage.domain.dicom_entities import Eye
from storage.domain.states import MAX_RETRIEVAL_ATTEMPTS
from storage.errors import DatabaseLockedError
from storage.maintenance.verification import verify_archive
from storage.models.screening import File
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section
from tests.support.dicom import list_dciodvfy_errors
from tests.support.disk import run_on_small_disk
from tests.support.faulty import FaultyPacs
from tests.support.kills import CrashOnUnpickle, kill_repeatedly, run_batch_subprocess

FIRST_PATIENT = ("DEMO-001", "Demo^Patient1")


def get_archived_path(harness, name):
    with harness.database.open_read_session() as session:
        return harness.archive.root / session.scalars(select(File.path).filter_by(name=name)).one()


def get_status_messages(harness, state):
    return list(build_status_report(harness.context).why[state])


def get_status_lines(harness):
    return list(format_status_lines(build_status_report(harness.context)))


def test_run_with_unreachable_pacs_reports_it_once_and_recovers(create_batch_harness, create_study_photographs):
    with FaultyPacs() as stopped_pacs:
        harness = create_batch_harness(build_dimse_section(stopped_pacs))

    [error_message] = harness.run_batch().errors

    assert error_message.startswith(f'PACS "main" (DEMO at 127.0.0.1:{stopped_pacs.port}) cannot be reached')
    assert f"  {error_message}" in get_status_lines(harness)
    photographs = create_study_photographs(eyes=[Eye.LEFT])
    with FaultyPacs(photographs, stopped_pacs.port) as restarted_pacs:
        harness.assert_recovers(restarted_pacs.list_instances, photographs)


@pytest.mark.usefixtures("single_photograph_study")
def test_run_with_rejected_ae_title_reports_remedy(batch_harness, faulty_pacs):
    faulty_pacs.application_entity.require_calling_aet = ["SOMEONE"]

    [error_message] = batch_harness.run_batch().errors

    assert "rejected AE title FUNDUSD" in error_message
    assert "register" in error_message


def test_run_with_unresponsive_port_times_out(create_batch_harness, faulty_pacs):
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        harness = create_batch_harness(
            build_dimse_section(faulty_pacs, port=listening_socket.getsockname()[1], timeout=0.3)
        )
        [error_message] = harness.run_batch().errors

    assert "did not answer as a DICOM archive" in error_message


@pytest.mark.parametrize(
    ("service", "fault"),
    [
        ("find", "abort"),
        ("get", "abort"),
        ("get", "cut"),
        ("get", "drop"),
        ("get", 0xA702),
        ("store", "abort"),
        ("store", 0xA700),
        ("store", 0xC000),
    ],
)
def test_run_with_failed_request_leaves_work_pending(
    batch_harness, faulty_pacs, single_photograph_study, service, fault
):
    faulty_pacs.faults[service] = lambda _: fault

    run_state = batch_harness.run_batch()

    assert run_state.errors if service == "find" else get_status_messages(batch_harness, "waiting")
    assert batch_harness.count_photographs() == ({} if service == "find" else {"waiting": 1})
    faulty_pacs.clear_faults()
    batch_harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)


@pytest.mark.parametrize("service", ["find", "get", "store"])
def test_run_with_hanging_pacs_times_out_and_recovers(
    create_batch_harness, faulty_pacs, single_photograph_study, service
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs, timeout=0.5))
    faulty_pacs.faults[service] = lambda _: "hang"

    assert harness.run_batch().errors or get_status_messages(harness, "waiting")

    assert "delivered" not in harness.count_photographs()
    faulty_pacs.clear_faults()
    harness.update_settings(pacs=[build_dimse_section(faulty_pacs)])
    harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)


def test_retrieval_with_transient_failure_is_retried_in_same_run(
    create_batch_harness, faulty_pacs, single_photograph_study
):
    faults = iter(["abort"])
    faulty_pacs.faults["get"] = lambda _: next(faults, None)

    create_batch_harness(build_dimse_section(faulty_pacs, retries=1)).assert_recovers(
        faulty_pacs.list_instances, single_photograph_study
    )


def test_retrieval_that_always_aborts_is_queued_for_review_and_blocks_no_other(
    batch_harness, faulty_pacs, create_study_photographs
):
    aborting, other = photographs = create_study_photographs()
    faulty_pacs.add_instances(photographs)
    faulty_pacs.faults["get"] = lambda request: "abort" if request.SOPInstanceUID == aborting.SOPInstanceUID else None

    batch_harness.run_batch()
    assert_results_stored_once(faulty_pacs.list_instances(), [other])
    for _ in range(MAX_RETRIEVAL_ATTEMPTS - 1):
        assert batch_harness.count_photographs() == {"delivered": 1, "waiting": 1}
        run_state = batch_harness.run_batch()

    assert (batch_harness.count_photographs(), run_state.counters.failed) == ({"delivered": 1, "failed": 1}, 1)
    assert "failed" in batch_harness.get_case_reasons()[FIRST_PATIENT]
    faulty_pacs.clear_faults()
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)
    assert "failed" not in batch_harness.get_case_reasons()[FIRST_PATIENT]


def test_run_with_six_consecutive_aborts_stops_using_pacs(batch_harness, faulty_pacs, create_study_photographs):
    faulty_pacs.add_instances(photograph for _ in range(4) for photograph in create_study_photographs())
    faulty_pacs.faults["get"] = lambda _: "abort"

    assert "aborted" in batch_harness.run_batch().errors[0]
    assert len(faulty_pacs.retrieval_counts) == 6
    assert batch_harness.count_photographs() == {"waiting": 8}


def test_confirmation_of_discarded_instances_resends_same_uids(batch_harness, faulty_pacs, single_photograph_study):
    discarded_uids = set()
    faulty_pacs.faults["store"] = lambda dataset: discarded_uids.add(dataset.SOPInstanceUID) or "drop"
    batch_harness.run_batch()
    faulty_pacs.clear_faults()

    batch_harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)

    assert faulty_pacs.store_counts.keys() == discarded_uids


@pytest.mark.parametrize("is_unsent", [False, True])
@pytest.mark.usefixtures("single_photograph_study")
def test_run_with_deleted_study_does_not_recreate_it_and_queues_case(batch_harness, faulty_pacs, is_unsent):
    if is_unsent:
        faulty_pacs.faults["store"] = lambda _: 0xA700
    batch_harness.run_batch()
    faulty_pacs.clear_faults()
    faulty_pacs.instances.clear()

    run_state = batch_harness.run_batch()

    assert (run_state.errors, run_state.counters.failed) == ([], 1)
    assert (batch_harness.run_batch().counters.sent, faulty_pacs.list_instances()) == (0, [])
    assert "failed" in batch_harness.get_case_reasons()[FIRST_PATIENT]
    assert "wrong patient" in get_status_messages(batch_harness, "failed")[0]


def test_run_with_worker_crash_fails_only_that_photograph(
    batch_harness, faulty_pacs, create_study_photographs, quick_bundle, monkeypatch
):
    crashing, other = photographs = create_study_photographs()
    faulty_pacs.add_instances(photographs)
    validate_source = retrieval.validate_source

    def inject_crash(dataset):
        source = validate_source(dataset)
        return replace(source, image=CrashOnUnpickle()) if dataset.SOPInstanceUID == crashing.SOPInstanceUID else source

    monkeypatch.setattr(retrieval, "validate_source", inject_crash)
    batch_harness.update_settings(compute={"bundle": quick_bundle, "workers": 1})

    assert batch_harness.create_runner(create_pipeline=create_pipeline).run().errors == []

    assert batch_harness.count_photographs() == {"delivered": 1, "failed": 1}
    assert "crashed" in get_status_messages(batch_harness, "failed")[0]
    assert "failed" in batch_harness.get_case_reasons()[FIRST_PATIENT]
    assert_results_stored_once(faulty_pacs.list_instances(), [other])


@pytest.mark.parametrize(("fault", "run_count"), [("unsupported", 1), (0xA900, 1), ("abort", 3), ("drop", 3)])
@pytest.mark.usefixtures("dicom_tools")
def test_delivery_with_seg_rejected_sends_overlay_instead(
    batch_harness, faulty_pacs, single_photograph_study, tmp_path, fault, run_count
):
    if fault == "unsupported":
        faulty_pacs.application_entity.remove_supported_context(uid.SegmentationStorage)
        faulty_pacs.__exit__()
        faulty_pacs.__enter__()
    faulty_pacs.faults["store"] = lambda dataset: fault if dataset.Modality == "SEG" else None

    for _ in range(run_count):
        batch_harness.run_batch()

    assert batch_harness.count_photographs() == {"delivered": 1}
    assert_results_stored_once(faulty_pacs.list_instances(), single_photograph_study, {"SR", "OT"})
    assert any("2 SEG" in line and "Secondary Capture" in line for line in get_status_lines(batch_harness))
    assert (batch_harness.run_batch().counters.sent, batch_harness.count_photographs()) == (0, {"delivered": 1})
    if fault == "unsupported":
        assert list_dciodvfy_errors(get_archived_path(batch_harness, "overlay.dcm"), tmp_path) == []


def test_run_with_disk_full_at_each_step_stops_and_loses_nothing(
    create_batch_harness, faulty_pacs, single_photograph_study, database_url, tmp_path
):
    def run_with_increasing_free_space():
        harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url)
        filler_path = tmp_path / "filler"
        with pytest.raises(OSError, match="No space"):
            filler_path.write_bytes(bytes(10**7))
        error_messages = []
        while run_errors := harness.run_batch().errors:
            error_messages += run_errors
            assert list(harness.archive.root.rglob("*.partial")) == []
            assert verify_archive(harness.database).errors == []
            os.truncate(filler_path, filler_path.stat().st_size - 60_000)
        filler_path.unlink()
        harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)
        harness.database.close()
        return error_messages

    error_messages = run_on_small_disk(tmp_path, run_with_increasing_free_space)

    assert error_messages
    assert [text for text in error_messages if "No space left" not in text and "disk is full" not in text] == []


def test_run_with_database_stopped_midway_loses_nothing(
    create_batch_harness, faulty_pacs, single_photograph_study, postgres
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=postgres.create_database())
    actions = iter([postgres.stop])
    faulty_pacs.faults["store"] = lambda _: next(actions, lambda: None)()
    with acquire_daemon_lock(harness.database):
        try:
            [error_message] = harness.run_batch().errors
        finally:
            postgres.start()

        assert "The database" in error_message
        harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)


def test_run_with_damaged_result_and_missing_source_regenerates_both(
    create_batch_harness, faulty_pacs, single_photograph_study, database_url
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url)
    faulty_pacs.faults["store"] = lambda dataset: 0xA700 if dataset.Modality == "SR" else None
    harness.run_batch()
    faulty_pacs.clear_faults()
    get_archived_path(harness, "report.dcm").write_bytes(b"corrupt")
    get_archived_path(harness, "source.dcm").unlink()

    source_error, report_error = verify_archive(harness.database).errors

    assert "source.dcm is missing" in source_error
    assert "report.dcm is damaged" in report_error
    harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)
    assert set(faulty_pacs.store_counts.values()) == {1}


def test_open_site_exclusively_while_locked_raises(create_batch_harness, faulty_pacs, database_url):
    settings = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url).settings

    with (
        open_site_exclusively(settings),
        pytest.raises(DatabaseLockedError, match="Another"),
        open_site_exclusively(settings),
    ):
        pass
    with open_site_exclusively(settings):
        pass


def test_daemon_lock_from_another_machine_is_refused_and_fences_first_after_restart(batch_harness, postgres, tmp_path):
    database_url = postgres.create_database()
    first_database, second_database = (Database(tmp_path / machine, database_url) for machine in "ab")
    first_context = create_site_context(batch_harness.settings, first_database)
    with acquire_daemon_lock(first_database):
        with pytest.raises(DatabaseLockedError, match="another machine"), acquire_daemon_lock(second_database):
            pass
        postgres.stop()
        postgres.start()

        with acquire_daemon_lock(second_database), pytest.raises(DatabaseLockedError):
            build_status_report(first_context)

        assert build_status_report(first_context).queue == 0
    first_database.close()
    second_database.close()


def test_run_killed_at_random_times_loses_and_duplicates_nothing(
    create_batch_harness, faulty_pacs, create_study_photographs, database_url
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url)
    faulty_pacs.add_instances(first_photographs := create_study_photographs())
    harness.run_batch()
    faulty_pacs.add_instances(timed_photographs := create_study_photographs())
    _, cpu_seconds = run_batch_subprocess(harness)
    faulty_pacs.add_instances(interrupted_photographs := create_study_photographs() + create_study_photographs())

    kill_counts = kill_repeatedly(harness, random.Random(6), cpu_seconds, 4)

    assert kill_counts
    harness.assert_recovers(faulty_pacs.list_instances, first_photographs + timed_photographs + interrupted_photographs)
