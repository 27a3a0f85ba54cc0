"""Times the interfaces other than `analyze`, for `benchmarks.speed`."""

import time
from contextlib import contextmanager
from statistics import median

from playwright.sync_api import sync_playwright

import fundusd
from benchmarks.review import populate_database
from benchmarks.workloads import measure_command, write_jpegs
from daemon.context import create_site_context
from daemon.demo.synthetic_studies import create_ophthalmic_photograph
from daemon.results.builder import build_result
from daemon.review.server import run_review_site
from storage.domain.dicom_entities import Eye
from storage.domain.triage import Reason, TriageThresholds
from tests.support.browser import CHROMIUM_PATH, open_logged_in_page, wait_until_case_rendered
from tests.support.review import ReviewHarness

REPETITION_COUNT = 3


def measure_validate_seconds(jpegs, photograph_count, scratch_directory):
    """Return the seconds for each photograph, including start-up."""
    paths = write_jpegs(jpegs, photograph_count, scratch_directory / "input")
    grades_path = scratch_directory / "grades.csv"
    grades_path.write_text("image,grade\n" + "".join(f"{path.name},{index % 4}\n" for index, path in enumerate(paths)))
    usage = measure_command("validate", paths[0].parent, "--grades", grades_path, "--out", scratch_directory / "output")
    return usage.wall_seconds / photograph_count


def measure_python_api_seconds(jpeg_bytes, scratch_directory):
    """Return the time of a call once the model is loaded."""
    (path,) = write_jpegs([jpeg_bytes], 1, scratch_directory / "input")
    fundusd.analyze(path)
    start_time = time.perf_counter()
    fundusd.analyze(path)
    return time.perf_counter() - start_time


@contextmanager
def open_review_page(harness):
    with (
        sync_playwright() as playwright,
        run_review_site(create_site_context(harness.settings, harness.database)) as url,
    ):
        yield open_logged_in_page(playwright.chromium.launch(executable_path=CHROMIUM_PATH), url, "ann")


def measure_case_rendering_ms(page, case_ids):
    """Return the median time from requesting a case that was not prefetched until it is rendered."""
    durations = []
    for case_id in case_ids:
        start_time_ms = page.evaluate("Date.now()")
        page.goto(f"/cases/{case_id}")
        wait_until_case_rendered(page)
        durations.append(int(page.locator("#case").get_attribute("data-ready")) - start_time_ms)
    return median(durations)


def measure_page_seconds(page, path):
    durations = []
    for _ in range(REPETITION_COUNT):
        assert page.goto(path).ok
        durations.append(page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart"))
    return median(durations) / 1000


def insert_analysed_case(harness, jpeg_bytes, analysis):
    study = harness.create_study()
    sources = [create_ophthalmic_photograph(jpeg_bytes, study, eye) for eye in Eye]
    result = build_result(sources[0], analysis, TriageThresholds(0.5))
    files = {file.name: file.content for file in result.files}
    flags = [Reason.FINDINGS.create_flag("Lesions.", 1)]
    return harness.insert_case(study, [(source, files) for source in sources], flags, result.summary)


def measure_site_seconds(jpeg_bytes, analysis, case_count, scratch_directory):
    """Return the seconds of `export` and of each review page by name, on a database of `case_count` cases."""
    harness = ReviewHarness(scratch_directory / "site")
    populate_database(harness, case_count)
    export = measure_command("export", "--config", harness.config_path, "--out", scratch_directory / "export")
    case_ids = [insert_analysed_case(harness, jpeg_bytes, analysis) for _ in range(REPETITION_COUNT)]
    with open_review_page(harness) as page:
        return {
            "`export`": export.wall_seconds,
            "queue page": measure_page_seconds(page, "/queue"),
            "reports page": measure_page_seconds(page, "/reports"),
            "case page, with no prefetching": measure_case_rendering_ms(page, case_ids) / 1000,
        }
