import threading
from collections import defaultdict

import pytest

from daemon.delivery import send_queue
from daemon.errors import PacsUnreachableError
from storage.repositories.deliveries import list_refused_photograph_ids
from tests.support.batch_harness import assert_results_stored_once, filter_results
from tests.support.memory_pacs import MEMORY_PACS_SECTION


@pytest.fixture
def backlog(create_batch_harness, memory_pacs, create_study_photographs, monkeypatch):
    """Return a harness with three associations, and the photographs of three studies whose results are all due."""
    monkeypatch.setattr(send_queue, "MIN_CONCURRENT_BACKLOG", 4)
    harness = create_batch_harness(MEMORY_PACS_SECTION | {"associations": 3})
    memory_pacs.add_instances(photographs := [image for _ in range(3) for image in create_study_photographs()])
    with monkeypatch.context() as patch:
        patch.setattr(send_queue.PacsSender, "submit_photographs", lambda *_: None)
        harness.run_batch()
    assert not filter_results(memory_pacs.list_instances())
    return harness, photographs


def test_run_with_backlog_sends_studies_in_parallel_and_verifies_each_on_its_own_connection(backlog, memory_pacs):
    harness, photographs = backlog
    all_connections_storing = threading.Barrier(3, timeout=120)
    services_by_study = defaultdict(lambda: defaultdict(list))

    def record_request(service, request):
        services = services_by_study[request.get("StudyInstanceUID")][threading.current_thread()]
        if service == "store" and request.Modality != "DOC" and "store" not in services:
            all_connections_storing.wait()
        services.append(service)

    memory_pacs.before_request = record_request
    runner = harness.create_runner()
    with send_queue.PacsSender(harness.settings.pacs[0], harness.context, runner.run_state) as sender:
        sender.submit_photographs(range(1, 7))

    assert runner.run_state.errors == []
    assert_results_stored_once(memory_pacs.list_instances(), photographs)
    for photograph in photographs:
        (services,) = services_by_study[photograph.StudyInstanceUID].values()
        assert services[0] == "find"


@pytest.mark.parametrize("refused_service", ["find", "store"])
def test_run_with_further_associations_refused_sends_everything_on_one(backlog, memory_pacs, refused_service):
    harness, photographs = backlog
    refused_threads = set()

    def refuse_concurrent_senders(service, _):
        if service == refused_service and send_concurrently.is_running:
            refused_threads.add(threading.current_thread())
            raise PacsUnreachableError("The association limit is reached.")

    original_method = send_queue.PacsSender._send_concurrently

    def send_concurrently(*arguments):
        send_concurrently.is_running = True
        original_method(*arguments)
        send_concurrently.is_running = False

    send_concurrently.is_running = False
    memory_pacs.before_request = refuse_concurrent_senders
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(send_queue.PacsSender, "_send_concurrently", send_concurrently)
        assert harness.run_batch().errors == []

    assert refused_threads
    assert_results_stored_once(memory_pacs.list_instances(), photographs)


def test_run_with_outage_during_backlog_reports_it_and_next_run_recovers(backlog, memory_pacs):
    harness, photographs = backlog
    memory_pacs.after_store = lambda _: setattr(memory_pacs, "is_down", True)

    assert "cannot be reached" in harness.run_batch().errors[0]

    assert not harness.read_repository(list_refused_photograph_ids)
    memory_pacs.is_down = False
    memory_pacs.after_store = lambda _: None
    harness.assert_recovers(memory_pacs.list_instances, photographs)


def test_run_with_patient_corrected_during_backlog_sends_under_new_patient_only(backlog, memory_pacs):
    harness, photographs = backlog
    for photograph in photographs[2:4]:
        photograph.PatientID = "CORRECTED"
    memory_pacs.add_instances(photographs[2:4])
    run_state = harness.create_runner().run_state

    with send_queue.PacsSender(harness.settings.pacs[0], harness.context, run_state) as sender:
        sender.submit_photographs(range(1, 7))

    assert_results_stored_once(memory_pacs.list_instances(), photographs)
