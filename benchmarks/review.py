"""Measures the latency from saving a verdict to rendering the next case, with 100,000 cases and a batch running.

    python -m benchmarks.review PHOTOGRAPH.jpg

Each reviewed case has two copies of the photograph, which should have 12 megapixels. Requires Chromium and Orthanc.
The queue, search and report pages are also timed, from the request to the load event.
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from sqlalchemy import insert

from daemon.batch.runner import BatchRunner
from daemon.context import create_site_context
from daemon.demo.synthetic_studies import create_ophthalmic_photograph
from daemon.review.server import run_review_site
from storage.domain.artifacts import ArtifactName
from storage.domain.coverage import VerdictCoverage
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import ResultSummary
from storage.domain.review import Grade, Outcome, Reading
from storage.domain.states import PhotographState
from storage.domain.triage import Reason
from storage.models.review import GradedEye, Review, Verdict
from storage.models.screening import Case, Patient, Photograph, Result
from tests.support.browser import (
    CHROMIUM_PATH,
    open_logged_in_page,
    press_and_wait_for_navigation,
    wait_until_case_rendered,
)
from tests.support.orthanc import Orthanc
from tests.support.result_summaries import create_result_summary
from tests.support.review import ReviewHarness
from tests.support.site import run_fundusd

CASE_COUNT = 100_000
QUEUED_FRACTION = 0.2
TIMED_CASE_COUNT = 12
BATCH_PHOTOGRAPH_COUNT = 80
READING_SECONDS = 4
PAGE_LOAD_COUNT = 5


def populate_database(harness, case_count=CASE_COUNT):
    """Insert `case_count` cases. The first QUEUED_FRACTION of them are queued, and the others have a verdict."""
    case_ids = range(1, case_count + 1)
    queued_count = round(QUEUED_FRACTION * case_count)
    reviewed_ids = case_ids[queued_count:]
    triage_flags = [Reason.UNCERTAINTY.create_flag("The model is unsure of the lesions.")]
    photograph_values = {
        "study_uid": "1",
        "series_uid": "1",
        "sop_class": "1",
        "pacs": "main",
        "state": PhotographState.DELIVERED,
    }
    result_values = {"bundle": "b", "summary": create_result_summary()}
    verdict_values = {
        "reviewer_name": "ben",
        "full_name": "Ben",
        "reading": Reading.FIRST,
        "outcome": Outcome.ROUTINE_RECALL,
        "note": "",
        "reasons": "",
        "report_due": False,
    }
    eye_values = dict.fromkeys(("oedema", "glaucoma_suspect", "referable", "model_referable"), False)

    def get_timestamp(case_id):
        return harness.now - timedelta(minutes=5 * case_id)

    def build_case_row(case_id):
        row = {
            "patient_id": case_id,
            "triage_flags": triage_flags,
            "study_uid": f"1.{case_id}",
            "study_date": get_timestamp(case_id).date(),
            "accession": f"B{case_id}",
            "description": "",
        }
        if case_id <= queued_count:
            row |= {"urgency": 100 + case_id % 99, "queued_at": get_timestamp(case_id)}
        return row

    rows_by_model = {
        Patient: [
            {"issuer": "B", "identifier": f"B{case_id}", "name": f"Bulk^{case_id}", "birth_date": ""}
            for case_id in case_ids
        ],
        Case: list(map(build_case_row, case_ids)),
        Photograph: [
            {"case_id": case_id, "eye": eye, "sop_uid": f"1.{case_id}.{eye}", **photograph_values}
            for case_id in case_ids
            for eye in Eye
        ],
        Result: [
            {"photograph_id": photograph_id, "created_at": get_timestamp(photograph_id // 2), **result_values}
            for photograph_id in range(1, 2 * case_count + 1)
        ],
        Verdict: [
            {"id": case_id, "case_id": case_id, "created_at": get_timestamp(case_id), **verdict_values}
            | {"coverage": VerdictCoverage(case_id, ())}
            for case_id in reviewed_ids
        ],
        GradedEye: [
            {"verdict_id": case_id, "eye": eye, "grade": Grade.NONE, **eye_values}
            for case_id in reviewed_ids
            for eye in Eye
        ],
        Review: [{"case_id": case_id, "verdict_id": case_id} for case_id in reviewed_ids],
    }
    with harness.database.begin_transaction() as session:
        for model, rows in rows_by_model.items():
            session.execute(insert(model), rows)


def insert_timed_cases(harness, jpeg_path, output_directory):
    """Yield the IDs of new cases with the maximum urgency, so that no case from the batch precedes them."""
    run_fundusd("analyze", jpeg_path, "--out", output_directory, check=True)
    result_files = {path.name: path.read_bytes() for path in output_directory.glob("*/*")}
    summary = ResultSummary.model_validate_json(result_files[ArtifactName.SUMMARY])
    for _ in range(TIMED_CASE_COUNT + 1):
        study = harness.create_study()
        photographs = [(create_ophthalmic_photograph(jpeg_path.read_bytes(), study, eye), result_files) for eye in Eye]
        yield harness.insert_case(study, photographs, [Reason.FINDINGS.create_flag("Lesions.", 1)], summary)


@contextmanager
def run_background_batch(context):
    """Run a batch on a thread of this process, as the service does. Yield its counters after its first result."""
    runner = BatchRunner(context)
    thread = threading.Thread(target=runner.run)
    thread.start()
    try:
        while thread.is_alive() and not runner.run_state.counters.analysed:
            thread.join(0.5)
        yield runner.run_state.counters
        assert thread.is_alive(), "The batch ended early: fix its error, or increase BATCH_PHOTOGRAPH_COUNT."
    finally:
        runner.run_state.stop_event.set()
        thread.join()


def read_cpu_seconds(browser):
    """Return the CPU time of this process, which runs the server and the batch, and that of Chromium."""
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return np.array([time.process_time(), sum(process["cpuTime"] for process in processes)])


def measure_navigation(page, key, expected_case_id):
    """Return the milliseconds from the key press to the rendered case: wall-clock, server CPU and browser CPU."""
    time.sleep(READING_SECONDS)
    start_cpu_seconds = read_cpu_seconds(page.context.browser)
    start_time_ms = page.evaluate("Date.now()")
    press_and_wait_for_navigation(page, key)
    wait_until_case_rendered(page)
    cpu_seconds = read_cpu_seconds(page.context.browser) - start_cpu_seconds
    assert page.url.endswith(f"/cases/{expected_case_id}")
    assert page.locator(".pane[data-drawn]").count() == len(Eye)
    return int(page.locator("#case").get_attribute("data-ready")) - start_time_ms, *(1000 * cpu_seconds)


def print_case_latencies(page, case_ids):
    print(f"first case, from the queue: {measure_navigation(page, 'n', case_ids[0])[0]} ms")
    durations = []
    for case_id in case_ids[1:]:
        page.keyboard.type("0l0a")
        durations.append(measure_navigation(page, "Enter", case_id))
    wall_ms, server_ms, browser_ms = np.median(durations, axis=0)
    print(f"next case: median {wall_ms:.0f} ms, slowest {max(durations)[0]} ms, of {len(durations)}")
    print(f"  CPU time: {server_ms:.0f} ms in the server process, {browser_ms:.0f} ms in Chromium")


def print_page_latencies(page):
    def submit_search():
        page.get_by_role("searchbox").fill("bulk 777")
        press_and_wait_for_navigation(page)

    loaders = {"queue": lambda: page.goto("/queue"), "search": submit_search, "reports": lambda: page.goto("/reports")}
    for name, load_page in loaders.items():
        durations = []
        for _ in range(PAGE_LOAD_COUNT):
            load_page()
            assert page.locator("tbody tr").count()
            durations.append(page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart"))
        print(f"{name}: median {np.median(durations):.0f} ms, slowest {max(durations):.0f} ms, of {len(durations)}")


def main(jpeg_path, scratch_directory):
    with Orthanc(scratch_directory / "orthanc") as orthanc, sync_playwright() as playwright:
        harness = ReviewHarness(scratch_directory / "site", pacs_address=(orthanc.port, "ORTHANC"))
        populate_database(harness)
        case_ids = list(insert_timed_cases(harness, jpeg_path, scratch_directory / "results"))
        studies = (harness.create_study(study_date=date.today()) for _ in range(BATCH_PHOTOGRAPH_COUNT))
        orthanc.upload_instances(
            create_ophthalmic_photograph(jpeg_path.read_bytes(), study, Eye.LEFT) for study in studies
        )
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH)
        context = create_site_context(harness.settings, harness.database)
        with run_review_site(context) as url, run_background_batch(context) as counters:
            page = open_logged_in_page(browser, url, "ann", viewport_size=(1920, 1000))
            print_case_latencies(page, case_ids)
            print_page_latencies(page)
            print(f"The batch analysed {counters.analysed} photographs meanwhile.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path)
    with tempfile.TemporaryDirectory() as directory_name:
        main(parser.parse_args().photograph, Path(directory_name))
