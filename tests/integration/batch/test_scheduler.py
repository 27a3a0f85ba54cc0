import threading
from datetime import UTC, date, datetime, timedelta

import pytest
from apscheduler.executors.base import BaseExecutor
from apscheduler.schedulers.base import BaseScheduler
from pydicom import uid

from daemon.batch.retrieval import SourceRetriever
from daemon.commands.status_report import build_status_report, format_status_lines
from daemon.context import create_site_context
from daemon.delivery.confirmation import VERDICT_WITHHELD_MESSAGE
from daemon.monitoring.metrics import collect_metrics
from daemon.monitoring.run_summary import build_run_summary
from daemon.service.scheduler import BatchScheduler, run_scheduler
from storage.dicom.common import encode_dataset
from storage.domain.artifacts import ResultArtifact
from storage.domain.batch_runs import RunCounters
from storage.domain.dicom_entities import Eye, StudyQuery
from storage.repositories.batch_requests import enqueue_batch_request, list_pending_requests
from storage.repositories.batch_runs import finish_batch_run, start_batch_run
from storage.repositories.deliveries import enqueue_artifact
from tests.support.batch_harness import assert_results_stored_once
from tests.support.fake_pipeline import create_fake_pipeline
from tests.support.study_reports import list_pdf_instances

EPOCH = datetime(2100, 1, 1, tzinfo=UTC)
"""Hour 0 of the simulated clock. Deadlines are compared with the real clock, so they must lie in its future."""
EXPECTED_ATTEMPT_DELAYS_MINUTES = [0, 5, 15, 35, 75, 155, 315]


class QueueExecutor(BaseExecutor):
    """Collects the submitted jobs for the test thread to run."""

    def __init__(self):
        super().__init__()
        self.jobs = []

    def _do_submit_job(self, job, run_times):
        self.jobs.append(job)

    def run_next_job(self):
        job = self.jobs.pop(0)
        job.func(*job.args)
        self._run_job_success(job.id, [])


class ManualScheduler(BaseScheduler):
    """APScheduler's scheduling logic, without its thread."""

    def shutdown(self, wait=True):
        super().shutdown(wait)

    def wakeup(self):
        """Jobs are processed only by run_due_jobs."""

    def run_due_jobs(self, executor):
        self._process_jobs()
        while executor.jobs:
            executor.run_next_job()
            self._process_jobs()


class SimulatedService:
    def __init__(self, harness, hour, **schedule_values):
        harness.update_settings(schedule={"timezone": "UTC", **schedule_values})
        self.hour = hour
        self.finished_runs = []
        self._executor = QueueExecutor()
        self._job_scheduler = ManualScheduler(timezone=UTC, executors={"default": self._executor})
        context = create_site_context(harness.settings, harness.database, self.get_time)
        self._scheduler = BatchScheduler(
            context,
            self._job_scheduler,
            threading.Event(),
            self.finished_runs.append,
            create_pipeline=create_fake_pipeline,
        )
        self._scheduler.register_jobs()
        self._job_scheduler.start()

    def get_time(self, timezone=UTC):
        return (EPOCH + timedelta(minutes=round(self.hour * 60))).astimezone(timezone)

    def advance_to(self, *hours):
        """Run the due jobs at each of `hours`, and return the number of finished runs so far."""
        for self.hour in hours:
            self._scheduler.check_clock()
            self._job_scheduler.run_due_jobs(self._executor)
        return len(self.finished_runs)


@pytest.fixture
def start_service(batch_harness, monkeypatch):
    """Return a function that starts a SimulatedService, whose clock APScheduler reads too."""

    def start_at(hour, **schedule_values):
        service = SimulatedService(batch_harness, hour, **schedule_values)
        simulated_datetime = type("SimulatedDatetime", (datetime,), {"now": staticmethod(service.get_time)})
        monkeypatch.setattr("apscheduler.schedulers.base.datetime", simulated_datetime)
        return service

    return start_at


def record_run(harness, start_time, *, is_finished=True):
    run_id = harness.write_repository(start_batch_run, start_time)
    if is_finished:
        harness.write_repository(finish_batch_run, run_id, start_time, RunCounters())


def enqueue_verdict_report(harness, dataset):
    """Enqueue `dataset` on photograph 1 in the role of a verdict report, and return its UID."""
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    archived_file = harness.archive.write_file(1, "verdict.dcm", encode_dataset(dataset))
    artifact = ResultArtifact("verdict.dcm", archived_file, dataset.SOPInstanceUID)
    harness.write_repository(enqueue_artifact, 1, artifact, "reviewer")
    return dataset.SOPInstanceUID


def test_scheduler_on_new_site_waits_for_first_fire_time_then_runs_daily(start_service):
    service = start_service(12)

    assert service.advance_to(12, 24.9) == 0
    assert service.advance_to(25, 25.1, 36) == 1
    assert service.advance_to(49) == 2


def test_scheduler_after_missed_fire_times_runs_once_at_start(batch_harness, start_service):
    record_run(batch_harness, EPOCH - timedelta(7))

    assert start_service(12).advance_to(12, 13) == 1


def test_scheduler_after_missed_fire_time_in_clinic_hours_waits_for_window(batch_harness, start_service):
    record_run(batch_harness, EPOCH - timedelta(7))
    service = start_service(12, stop_at="07:30")

    assert service.advance_to(12, 23) == 0
    assert service.advance_to(30) == 1


@pytest.mark.parametrize(("is_finished", "expected_run_count"), [(True, 0), (False, 1)])
def test_scheduler_at_start_repeats_only_killed_run(batch_harness, start_service, is_finished, expected_run_count):
    record_run(batch_harness, EPOCH + timedelta(hours=1), is_finished=is_finished)

    assert start_service(2).advance_to(2, 3) == expected_run_count


def test_scheduled_run_with_error_is_retried_with_exponential_backoff(faulty_pacs, start_service):
    service = start_service(0)
    attempt_minutes = []
    faulty_pacs.faults["find"] = lambda _: attempt_minutes.append(round(service.hour * 60)) or 0xC000

    service.advance_to(*(minute / 60 for minute in range(60, 720, 5)))

    assert sorted(set(attempt_minutes)) == [60 + delay for delay in EXPECTED_ATTEMPT_DELAYS_MINUTES]
    assert len(service.finished_runs) == 1


def test_retry_after_later_scheduled_run_is_dropped(faulty_pacs, start_service):
    service = start_service(0.5, cron="0,3 1 * * *")
    faulty_pacs.faults["find"] = lambda _: 0xC000
    service.advance_to(1)
    faulty_pacs.clear_faults()

    assert service.advance_to(63 / 60) == 2
    assert service.advance_to(65 / 60, 2) == 2


def test_request_with_error_is_retried_with_exponential_backoff(batch_harness, faulty_pacs, start_service):
    batch_harness.write_repository(enqueue_batch_request, StudyQuery(accession="A00001"))
    service = start_service(2)
    attempt_minutes = []
    faulty_pacs.faults["find"] = lambda _: attempt_minutes.append(round(service.hour * 60)) or 0xC000

    service.advance_to(*(minute / 60 for minute in range(120, 780, 5)))

    # Cxxx may mean too many matches, so each attempt also sends one narrower query.
    assert attempt_minutes == [120 + delay for delay in (*EXPECTED_ATTEMPT_DELAYS_MINUTES, 635) for _ in range(2)]


def test_request_with_outage_beyond_seven_attempts_stays_pending_and_completes(
    batch_harness, faulty_pacs, create_study_photographs, start_service
):
    faulty_pacs.add_instances(photographs := create_study_photographs(date(2020, 1, 1), [Eye.LEFT]))
    batch_harness.write_repository(enqueue_batch_request, StudyQuery(date(2020, 1, 1)))
    service = start_service(0, cron="0 1 1 6 *")
    faulty_pacs.faults["find"] = lambda _: 0xC000

    service.advance_to(*range(0, 54, 6))
    [request] = build_status_report(batch_harness.context).requests
    assert (request.state, request.attempts) == ("pending", 9)
    assert "Request 1 is not done" in build_run_summary(batch_harness.context, service.get_time()).text
    faulty_pacs.clear_faults()
    service.advance_to(60)

    assert_results_stored_once(faulty_pacs.list_instances(), photographs)
    assert batch_harness.read_repository(list_pending_requests) == []


@pytest.mark.parametrize("is_restarted", [False, True])
def test_scheduler_after_clock_is_set_back_a_year_runs_daily_and_warns(batch_harness, start_service, is_restarted):
    service = start_service(0)
    assert service.advance_to(1, 8760 + 2) == 2
    if is_restarted:
        service = start_service(12)
    service.finished_runs.clear()

    assert service.advance_to(12) == 1
    assert "clock was set back" in build_run_summary(batch_harness.context, service.get_time()).text
    assert service.advance_to(24.9) == 1
    assert service.advance_to(25, 49) == 3
    assert "clock was set back" not in build_run_summary(batch_harness.context, service.get_time()).text


def test_collect_metrics_with_last_run_in_future_reports_overdue_batch(batch_harness):
    record_run(batch_harness, EPOCH)
    record_run(batch_harness, EPOCH + timedelta(365))
    now = EPOCH + timedelta(3)

    assert collect_metrics(batch_harness.context, now, now).overdue_seconds > 24 * 3600


def test_requests_in_clinic_hours_run_accession_and_defer_backfill(
    batch_harness, faulty_pacs, create_study_photographs, start_service
):
    requested_study = create_study_photographs(date(2020, 1, 1), [Eye.LEFT])
    backfill_study = create_study_photographs(date(2020, 1, 1), [Eye.LEFT])
    faulty_pacs.add_instances(requested_study + backfill_study)
    service = start_service(12, stop_at="07:30")
    batch_harness.write_repository(enqueue_batch_request, StudyQuery(date(2020, 1, 1), date(2020, 1, 2)))
    batch_harness.write_repository(enqueue_batch_request, StudyQuery(accession=requested_study[0].AccessionNumber))

    service.advance_to(12)
    assert_results_stored_once(faulty_pacs.list_instances(), requested_study)
    service.advance_to(25.1)

    assert_results_stored_once(faulty_pacs.list_instances(), requested_study + backfill_study)
    assert batch_harness.read_repository(list_pending_requests) == []


def test_priority_delivery_on_failed_photograph_is_sent_once_and_keeps_state(
    batch_harness, faulty_pacs, create_study_photographs, start_service
):
    corrupt_photograph, report = create_study_photographs()
    del corrupt_photograph.PixelData
    faulty_pacs.add_instances([corrupt_photograph])
    batch_harness.run_batch()
    for _ in range(2):
        report_uid = enqueue_verdict_report(batch_harness, report)

    start_service(12, stop_at="07:30").advance_to(12, 12.1)

    [document] = list_pdf_instances(faulty_pacs.list_instances())
    assert faulty_pacs.store_counts == {report_uid: 1, document.SOPInstanceUID: 1}
    assert batch_harness.count_photographs() == {"failed": 1}


def test_priority_delivery_after_transient_refusal_is_retried_within_minutes(
    batch_harness, faulty_pacs, create_study_photographs, start_service
):
    faulty_pacs.add_instances(create_study_photographs())
    batch_harness.run_batch()
    report_uid = enqueue_verdict_report(batch_harness, create_study_photographs()[0])
    faulty_pacs.faults["store"] = lambda _: 0xA700
    service = start_service(12, stop_at="07:30")
    service.advance_to(12, 12.01)
    faulty_pacs.clear_faults()
    assert report_uid not in faulty_pacs.instances

    service.advance_to(12.1)

    assert faulty_pacs.store_counts[report_uid] == 1


def test_verdict_report_with_all_photographs_deleted_is_withheld(batch_harness, faulty_pacs, create_study_photographs):
    faulty_pacs.add_instances(create_study_photographs())
    batch_harness.run_batch()
    enqueue_verdict_report(batch_harness, create_study_photographs()[0])
    faulty_pacs.instances.clear()

    assert batch_harness.create_runner().send_priority_deliveries().errors == [VERDICT_WITHHELD_MESSAGE]

    assert faulty_pacs.list_instances() == []
    assert "failed" in batch_harness.get_case_reasons()["DEMO-001", "Demo^Patient1"]
    assert any(
        "objects were withheld" in line for line in format_status_lines(build_status_report(batch_harness.context))
    )


@pytest.mark.parametrize("is_unsent", [False, True])
def test_verdict_report_with_one_photograph_deleted_is_sent_without_its_result(
    batch_harness, faulty_pacs, create_study_photographs, is_unsent
):
    faulty_pacs.add_instances(photographs := create_study_photographs())
    if is_unsent:
        faulty_pacs.faults["store"] = lambda _: 0xA700
    batch_harness.run_batch()
    faulty_pacs.clear_faults()
    report_uid = enqueue_verdict_report(batch_harness, create_study_photographs()[0])
    faulty_pacs.instances.clear()
    faulty_pacs.add_instances(photographs[1:])

    batch_harness.run_batch()

    assert faulty_pacs.instances.pop(report_uid)
    assert_results_stored_once(faulty_pacs.list_instances(), photographs[1:])


def test_verdict_report_with_pushed_photograph_is_sent_after_listed_one_is_deleted(
    batch_harness, faulty_pacs, create_study_photographs
):
    pushed_photograph, listed_photograph = create_study_photographs()
    SourceRetriever(batch_harness.context).store_pushed_instance(encode_dataset(pushed_photograph))
    faulty_pacs.add_instances([listed_photograph])
    batch_harness.run_batch()
    report_uid = enqueue_verdict_report(batch_harness, create_study_photographs()[0])
    faulty_pacs.instances.clear()

    assert batch_harness.create_runner().send_priority_deliveries().errors == []

    assert list(faulty_pacs.instances) == [report_uid]


def test_run_scheduler_with_real_clock_fires_and_reports_stall(batch_harness, faulty_pacs, single_photograph_study):
    batch_harness.update_settings(schedule={"cron": "* * * * * *"})
    stop_event = threading.Event()
    stalled_seconds = []

    with run_scheduler(
        batch_harness.context, stop_event, lambda _: stop_event.set(), create_pipeline=create_fake_pipeline
    ) as scheduler:
        faulty_pacs.faults["get"] = lambda _: stalled_seconds.append(scheduler.get_stalled_seconds())
        assert stop_event.wait(600)

    assert stalled_seconds[0] > 0
    assert scheduler.get_stalled_seconds() == 0
    assert_results_stored_once(faulty_pacs.list_instances(), single_photograph_study)


@pytest.mark.usefixtures("single_photograph_study")
def test_run_scheduler_stopped_during_run_waits_for_it_without_deadlock(batch_harness, faulty_pacs):
    batch_harness.update_settings(schedule={"cron": "* * * * * *"})
    stop_event = threading.Event()
    retrieval_started = threading.Event()

    def block_until_stopped(_):
        retrieval_started.set()
        stop_event.wait(600)

    faulty_pacs.faults["get"] = block_until_stopped
    with run_scheduler(batch_harness.context, stop_event, lambda _: None, create_pipeline=create_fake_pipeline):
        assert retrieval_started.wait(600)

    last_run = build_status_report(batch_harness.context).last_night
    assert last_run.ended is not None
    assert "was stopped" in last_run.faults[0]
