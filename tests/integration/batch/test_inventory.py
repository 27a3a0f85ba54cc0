"""Studies that a query by date does not find."""

from datetime import date, timedelta

import pytest
from pydicom import uid

from daemon.batch.runner import BatchRunner
from daemon.context import create_site_context
from daemon.errors import PacsRequestError
from storage.clock import get_utc_now
from storage.domain.dicom_entities import Eye
from storage.repositories.search_cursors import set_last_search_date
from tests.support.fake_pipeline import create_fake_pipeline
from tests.support.memory_pacs import MEMORY_PACS_SECTION

TODAY = date.today()
OPTIONAL_KEYWORDS = {"ModalitiesInStudy", "NumberOfStudyRelatedInstances"}


@pytest.fixture(params=["conformant", "without_optional_keys", "silent_limit"])
def varied_pacs(memory_pacs, request):
    if request.param == "without_optional_keys":
        memory_pacs.unindexed_keywords = OPTIONAL_KEYWORDS
    if request.param == "silent_limit":
        memory_pacs.max_matches = 4
    return memory_pacs


def test_run_after_first_screens_late_misdated_undated_and_sc_studies_but_not_baseline(
    memory_harness, varied_pacs, create_study_photographs
):
    for age_days in (30, 400, 401):
        varied_pacs.add_instances(create_study_photographs(TODAY - timedelta(age_days), [Eye.LEFT]))
    assert memory_harness.run_batch().errors == []
    late_photographs = [
        *create_study_photographs(TODAY - timedelta(90), [Eye.LEFT]),
        *create_study_photographs(date(2000, 1, 1), [Eye.LEFT]),
        *create_study_photographs(eyes=[Eye.LEFT], StudyDate=""),
        *create_study_photographs(
            TODAY - timedelta(8), [Eye.LEFT], Modality="SC", SOPClassUID=uid.SecondaryCaptureImageStorage
        ),
    ]
    varied_pacs.add_instances(late_photographs)

    memory_harness.assert_recovers(varied_pacs.list_instances, late_photographs)


@pytest.mark.parametrize("is_baseline", [False, True])
def test_run_old_study_gains_photograph_screens_both_eyes(
    memory_harness, varied_pacs, create_study_photographs, is_baseline
):
    right, left = create_study_photographs(TODAY - timedelta(10))
    if not is_baseline:
        memory_harness.run_batch()
    varied_pacs.add_instances([right])
    assert memory_harness.run_batch().counters.analysed == (not is_baseline)
    varied_pacs.add_instances([left])

    memory_harness.assert_recovers(varied_pacs.list_instances, [right, left])


def test_run_baseline_study_gains_report_stays_unscreened(memory_harness, memory_pacs, create_study_photographs):
    photograph, report = create_study_photographs(TODAY - timedelta(10))
    report.Modality = "SR"
    report.SeriesInstanceUID = uid.generate_uid()
    memory_pacs.add_instances([photograph])
    memory_harness.run_batch()
    memory_pacs.add_instances([report])

    memory_harness.assert_recovers(memory_pacs.list_instances, [])


def test_run_unchanged_studies_lists_instances_of_only_a_rotating_sample(
    memory_harness, memory_pacs, create_study_photographs, monkeypatch
):
    monkeypatch.setattr("daemon.batch.inventory.MAX_ROTATED_STUDIES", 2)
    for _ in range(6):
        memory_pacs.add_instances(create_study_photographs(date(2020, 1, 1), [Eye.LEFT]))

    for _ in range(3):
        memory_harness.run_batch()

    listed_study_uids = [keys["StudyInstanceUID"] for level, keys in memory_pacs.queries if level == "SERIES"]
    assert len(listed_study_uids) == len(set(listed_study_uids)) == 6


def test_run_instance_query_of_late_study_fails_reports_error_and_next_run_screens_it(
    memory_harness, memory_pacs, create_study_photographs
):
    def refuse_instance_query(_, keys):
        if "SOPInstanceUID" in keys:
            raise PacsRequestError("refused")

    memory_harness.run_batch()
    memory_pacs.add_instances(photographs := create_study_photographs(date(2020, 1, 1), [Eye.LEFT]))
    memory_pacs.before_request = refuse_instance_query
    assert memory_harness.run_batch().errors == ["refused"]
    memory_pacs.before_request = lambda *_: None

    memory_harness.assert_recovers(memory_pacs.list_instances, photographs)


def test_run_first_listing_refused_does_not_screen_whole_archive_later(
    memory_harness, memory_pacs, create_study_photographs
):
    def refuse_query(*_):
        raise PacsRequestError("refused")

    memory_pacs.add_instances(create_study_photographs(date(2020, 1, 1), [Eye.LEFT]))
    memory_pacs.before_request = refuse_query
    assert memory_harness.run_batch().errors == ["refused"]
    memory_pacs.before_request = lambda *_: None

    memory_harness.assert_recovers(memory_pacs.list_instances, [])


def test_run_with_clock_a_year_behind_screens_new_study_but_not_baseline(
    memory_harness, memory_pacs, create_study_photographs
):
    memory_pacs.add_instances(create_study_photographs(TODAY - timedelta(30), [Eye.LEFT]))
    memory_harness.run_batch()
    memory_pacs.add_instances(new_photographs := create_study_photographs(eyes=[Eye.LEFT]))
    context = create_site_context(
        memory_harness.settings, memory_harness.database, lambda: get_utc_now() - timedelta(365)
    )

    assert BatchRunner(context, create_pipeline=create_fake_pipeline).run().counters.analysed == 1

    memory_harness.assert_recovers(memory_pacs.list_instances, new_photographs)


def test_run_without_full_listing_and_cursor_in_future_queries_only_window(
    create_batch_harness, memory_pacs, create_study_photographs
):
    harness = create_batch_harness(MEMORY_PACS_SECTION | {"full_listing": False})
    harness.write_repository(set_last_search_date, "main", TODAY + timedelta(365))
    memory_pacs.add_instances(photographs := create_study_photographs(TODAY - timedelta(3), [Eye.LEFT]))

    harness.assert_recovers(memory_pacs.list_instances, photographs)

    assert not any(keys.get("ModalitiesInStudy") for _, keys in memory_pacs.queries)
