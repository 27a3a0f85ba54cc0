import threading
from datetime import UTC, date, datetime, time, timedelta
from functools import partial

from pydicom.encaps import encapsulate

from daemon.batch.arrival_runner import ArrivalRunner
from daemon.batch.retrieval import SourceRetriever
from daemon.context import create_site_context
from daemon.errors import FundusdError
from daemon.monitoring.run_summary import build_run_summary
from daemon.service.arrivals import ArrivalPoller, ArrivalWorker, run_arrival_worker
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye
from storage.domain.states import MAX_RETRIEVAL_ATTEMPTS
from storage.repositories.arrivals import list_pending_arrivals
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section
from tests.support.fake_pipeline import create_fake_pipeline

ALL_DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]


def push_photographs(harness, photographs):
    for photograph in photographs:
        SourceRetriever(harness.context).store_pushed_instance(encode_dataset(photograph))


def create_test_pipeline(harness):
    return create_fake_pipeline(harness.settings.compute, harness.settings.triage, 1)


def analyse_arrivals(harness, context=None):
    """Analyse every pending arrival, and return their count."""
    worker = ArrivalWorker(context or harness.context)
    pipeline = create_test_pipeline(harness)
    return sum(iter(lambda: worker.analyse_next_photograph(pipeline), False))


def test_arrival_worker_with_pushed_study_analyses_and_delivers_without_batch(
    create_batch_harness, faulty_pacs, create_study_photographs, database_url
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url)
    old_photographs = create_study_photographs(date(2020, 1, 1), eyes=[Eye.LEFT])
    photographs = create_study_photographs(eyes=[Eye.LEFT])
    corrupt_photographs = create_study_photographs(eyes=[Eye.LEFT], PixelData=encapsulate([b"no JPEG."]))
    push_photographs(harness, [*old_photographs, *photographs, *photographs, *corrupt_photographs])

    assert [pending.id for pending in harness.read_repository(list_pending_arrivals, ["main"], 9)] == [2, 3, 1]
    assert analyse_arrivals(harness) == 3
    assert harness.create_runner().send_priority_deliveries().errors == []
    assert_results_stored_once(faulty_pacs.list_instances(), old_photographs + photographs)

    assert harness.run_batch().counters.analysed == 0
    summary_text = build_run_summary(harness.context, datetime.now(UTC)).text
    assert "analysed on arrival: 2; skipped 0; failed 1." in summary_text and "are queued: 1." in summary_text
    harness.run_batch()
    assert "on arrival" not in build_run_summary(harness.context, datetime.now(UTC)).text


def test_batch_during_arrival_analysis_leaves_that_photograph_to_the_worker(
    batch_harness, faulty_pacs, create_study_photographs
):
    photographs = create_study_photographs()
    push_photographs(batch_harness, photographs)
    pipeline = create_test_pipeline(batch_harness)
    process_jobs = pipeline.process_jobs
    batch_counts = []

    def run_batch_and_process(jobs):
        batch_counts.append(batch_harness.run_batch().counters.analysed)
        return process_jobs(jobs)

    pipeline.process_jobs = run_batch_and_process
    ArrivalWorker(batch_harness.context).analyse_next_photograph(pipeline)

    assert (batch_counts, analyse_arrivals(batch_harness)) == ([1], 0)
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)


def test_arrival_worker_with_damaged_source_leaves_it_to_batch(batch_harness, faulty_pacs, single_photograph_study):
    push_photographs(batch_harness, single_photograph_study)
    next(batch_harness.settings.archive.path.rglob("source.dcm")).write_bytes(b"damaged")

    assert analyse_arrivals(batch_harness) == 1
    batch_harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)


def test_run_arrival_worker_after_pipeline_failure_resumes(batch_harness, create_study_photographs, monkeypatch):
    monkeypatch.setattr("daemon.service.arrivals.RETRY_DELAY_SECONDS", 0)
    batch_harness.update_settings(listener={"cameras": ["CAMERA1"]})
    push_photographs(batch_harness, create_study_photographs(eyes=[Eye.LEFT]))
    errors = [FundusdError("The workers cannot analyse any image.")]
    job_started = threading.Event()

    def process_arrivals_only(pipeline_process, jobs):
        if jobs[0].key is None:
            return []  # The warm-up job.
        if errors:
            raise errors.pop()
        job_started.set()
        return pipeline_process(jobs)

    def create_failing_pipeline(*arguments):
        pipeline = create_fake_pipeline(*arguments)
        pipeline.process_jobs = partial(process_arrivals_only, pipeline.process_jobs)
        return pipeline

    with run_arrival_worker(batch_harness.context, create_failing_pipeline):
        assert job_started.wait(600)

    assert batch_harness.count_photographs() == {"waiting": 1}
    assert batch_harness.read_repository(list_pending_arrivals, ["main"], 9) == []


def test_arrival_poller_in_clinic_hours_retrieves_only_new_photographs_of_today(
    batch_harness, faulty_pacs, create_study_photographs
):
    batch_harness.update_settings(schedule={"timezone": "UTC"}, arrivals={"poll_seconds": 4, "clinic_days": ALL_DAYS})
    now = datetime.combine(date.today(), time(7, 59, 58), UTC)
    context = create_site_context(batch_harness.settings, batch_harness.database, lambda: now)
    poller = ArrivalPoller(context)
    right, left = create_study_photographs()
    faulty_pacs.add_instances([right, *create_study_photographs(date.today() - timedelta(1))])
    query_levels = []
    faulty_pacs.faults["find"] = lambda query: query_levels.append(query.QueryRetrieveLevel)

    def poll_after(seconds):
        """Return the number of photographs that the poll yields, or None if it is not due."""
        nonlocal now
        now += timedelta(seconds=seconds)
        query_levels.clear()
        if not poller.is_due():
            return None
        poller.poll_pacs(ArrivalRunner(context))
        return analyse_arrivals(batch_harness, context)

    assert [poll_after(1), poll_after(1), poll_after(3)] == [None, 1, None]
    faulty_pacs.add_instances([left])
    faulty_pacs.faults["get"] = lambda _: 0xC000
    assert [poll_after(4) for _ in range(MAX_RETRIEVAL_ATTEMPTS)] == [0] * MAX_RETRIEVAL_ATTEMPTS
    del faulty_pacs.faults["get"]
    assert [poll_after(4), poll_after(600), poll_after(4)] == [1, 0, 0]
    assert set(query_levels) == {"STUDY"}
    assert faulty_pacs.retrieval_counts[right.SOPInstanceUID] == 1

    faulty_pacs.faults["find"] = lambda _: 0xC000
    assert [poll_after(4), poll_after(4), poll_after(60), poll_after(10 * 3600)] == [0, None, 0, None]
