"""One patient's or one object's failure does not block the others."""

import threading
import time
from copy import deepcopy

import psycopg
import pytest

from daemon.batch import retrieval
from daemon.batch.crash_guard import CrashGuard
from daemon.batch.retrieval import SourceRetriever
from daemon.errors import PacsTransientError, PacsUnreachableError
from daemon.monitoring.run_summary import build_run_summary
from storage.archive import Archive
from storage.database.engine import Database
from storage.database.locks import acquire_daemon_lock
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye
from storage.domain.states import MAX_CRASH_COUNT, MIN_REPORTED_CRASH_COUNT
from storage.errors import DatabaseLockedError
from storage.maintenance.verification import verify_archive
from storage.models.screening import Photograph
from tests.support.batch_harness import assert_results_stored_once
from tests.support.simulated_site import SimulatedCrash

FIRST_PATIENT = ("DEMO-001", "Demo^Patient1")


def get_warnings(harness):
    return " ".join(build_run_summary(harness.context, harness.context.clock()).warnings)


def list_other_instances(pacs):
    return [instance for instance in pacs.list_instances() if instance.PatientID != FIRST_PATIENT[0]]


def test_run_patient_refused_with_a778_sends_later_patients_and_warns(
    batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.add_instances(create_study_photographs())
    faulty_pacs.add_instances(later_photographs := create_study_photographs(eyes=[Eye.LEFT]))
    faulty_pacs.faults["store"] = lambda dataset: 0xA778 if dataset.PatientID == FIRST_PATIENT[0] else None

    batch_harness.run_batch()

    assert_results_stored_once(list_other_instances(faulty_pacs), later_photographs)
    assert "not yet analysed or sent: 2" in get_warnings(batch_harness)


@pytest.mark.parametrize("error_type", [PacsTransientError, PacsUnreachableError])
def test_run_patient_whose_store_opens_circuit_breaker_is_sent_last(
    memory_harness, memory_pacs, create_study_photographs, monkeypatch, error_type
):
    def fail_first_patient(service, request):
        if service == "store" and request.PatientID == FIRST_PATIENT[0]:
            raise error_type("aborted")

    monkeypatch.setattr("daemon.pacs.client.MAX_FAILURE_SCORE", 1)
    memory_pacs.before_request = fail_first_patient
    memory_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT]))
    memory_harness.run_batch()
    memory_pacs.add_instances(later_photographs := create_study_photographs(eyes=[Eye.LEFT]))

    assert memory_harness.run_batch().errors == ["aborted"]

    assert_results_stored_once(list_other_instances(memory_pacs), later_photographs)


@pytest.mark.parametrize("is_transient", [False, True])
def test_run_object_that_kills_daemon_is_processed_last_queued_and_abandoned(
    memory_harness, memory_pacs, create_study_photographs, monkeypatch, is_transient
):
    memory_pacs.add_instances(poison_photographs := create_study_photographs(eyes=[Eye.LEFT]))
    memory_pacs.add_instances(other_photographs := create_study_photographs(eyes=[Eye.LEFT]))
    validate_source = retrieval.validate_source

    def crash_on_first_patient(dataset):
        if dataset.PatientID == FIRST_PATIENT[0]:
            raise SimulatedCrash
        return validate_source(dataset)

    def run_crashing_batches(run_count):
        for _ in range(run_count):
            with pytest.raises(SimulatedCrash):
                memory_harness.run_batch()

    monkeypatch.setattr(retrieval, "validate_source", crash_on_first_patient)
    run_crashing_batches(2)
    assert_results_stored_once(memory_pacs.list_instances(), other_photographs)
    run_crashing_batches(MIN_REPORTED_CRASH_COUNT - 1)
    assert "failed" in memory_harness.get_case_reasons()[FIRST_PATIENT]

    if is_transient:
        monkeypatch.setattr(retrieval, "validate_source", validate_source)
        memory_harness.assert_recovers(memory_pacs.list_instances, poison_photographs + other_photographs)
    else:
        run_crashing_batches(MAX_CRASH_COUNT - MIN_REPORTED_CRASH_COUNT - 1)
        assert memory_harness.run_batch().errors == []
        assert memory_harness.count_photographs() == {"delivered": 1, "failed": 1}
        assert "could not be analysed" in get_warnings(memory_harness)


def test_run_crash_just_after_result_is_recorded_leaves_no_crash_count(
    memory_harness, memory_pacs, create_study_photographs, monkeypatch
):
    def simulate_crash(*_):
        raise SimulatedCrash

    memory_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT]))
    monkeypatch.setattr(CrashGuard, "record_end", simulate_crash)

    with pytest.raises(SimulatedCrash):
        memory_harness.run_batch()

    with memory_harness.database.open_read_session() as session:
        assert session.get_one(Photograph, 1).crash_count == 0


@pytest.mark.parametrize("push_stage", ["retrieval", "write"])
def test_run_camera_pushes_photograph_being_retrieved_archives_one_intact_source(
    memory_harness, memory_pacs, create_study_photographs, monkeypatch, push_stage
):
    memory_pacs.add_instances(photographs := create_study_photographs(eyes=[Eye.LEFT]))
    pushed_copy = deepcopy(photographs[0])
    pushed_copy.ImageComments = "The camera's copy differs from the PACS's."
    push_thread = threading.Thread(
        target=SourceRetriever(memory_harness.context).store_pushed_instance, args=[encode_dataset(pushed_copy)]
    )
    write_file = Archive.write_file
    written_names = []

    def push_once(timeout_seconds):
        if push_thread.ident is None:
            push_thread.start()
            push_thread.join(timeout_seconds)

    def write_and_push(archive, photograph_id, name, content):
        written_names.append(name)
        archived_file = write_file(archive, photograph_id, name, content)
        push_once(0.3)  # The push must block until the checksum is recorded.
        return archived_file

    monkeypatch.setattr(Archive, "write_file", write_and_push)
    if push_stage == "retrieval":
        memory_pacs.before_request = lambda service, _: service == "get" and push_once(None)

    assert memory_harness.run_batch().errors == []
    push_thread.join()

    assert written_names.count("source.dcm") == 1
    assert verify_archive(memory_harness.database).errors == []
    assert_results_stored_once(memory_pacs.list_instances(), photographs)


@pytest.fixture
def two_machine_databases(postgres, tmp_path):
    """Yield an administrator's connection, and two machines' connections with an idle_session_timeout of 100 ms."""
    database_url = postgres.create_database()
    databases = [Database(tmp_path / machine, database_url) for machine in "ab"]
    with psycopg.connect(database_url.replace("+psycopg", ""), autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET idle_session_timeout = 100")
        yield connection, *databases
    for database in databases:
        database.close()


def test_daemon_lock_past_idle_session_timeout_is_still_held(two_machine_databases):
    _, first_database, second_database = two_machine_databases
    with acquire_daemon_lock(first_database):
        time.sleep(0.3)
        with pytest.raises(DatabaseLockedError), acquire_daemon_lock(second_database):
            pass


def test_daemon_lock_session_terminated_and_lock_taken_fences_first_daemon(two_machine_databases):
    connection, first_database, second_database = two_machine_databases
    with acquire_daemon_lock(first_database):
        connection.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_locks WHERE locktype = 'advisory'")
        with acquire_daemon_lock(second_database), pytest.raises(DatabaseLockedError):
            first_database.check_connection()
