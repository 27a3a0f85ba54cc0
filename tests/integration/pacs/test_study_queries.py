"""C-FIND against a PACS that limits its number of matches."""

from datetime import date, timedelta

import pytest
from pynetdicom import Association

from daemon.pacs import create_pacs_client
from daemon.pacs.client import TruncatedResponseError
from storage.domain.dicom_entities import Eye, StudyQuery
from storage.repositories.search_cursors import find_last_search_date, set_last_search_date
from tests.support.batch_harness import build_dimse_section

TODAY = date.today()


def find_study_uids(harness, look_back_days=1):
    with create_pacs_client(harness.settings.pacs[0], harness.settings) as client:
        return sorted(study.uid for study in client.find_studies(StudyQuery(TODAY - timedelta(look_back_days))))


def list_stored_study_uids(pacs):
    return sorted(instance.StudyInstanceUID for instance in pacs.list_instances())


@pytest.mark.parametrize("truncates_silently", [False, True])
def test_find_studies_truncated_response_splits_by_date_then_time(
    create_batch_harness, faulty_pacs, create_study_photographs, truncates_silently
):
    faulty_pacs.max_matches = 3
    faulty_pacs.truncates_silently = truncates_silently
    for age_days in (-1, 2, 5):
        faulty_pacs.add_instances(create_study_photographs(TODAY - timedelta(age_days), [Eye.LEFT]))
    for study_time in ("000000", "0830", "120000", "120000.5", "140000", "235959.9"):
        faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT], StudyTime=study_time))
    harness = create_batch_harness(build_dimse_section(faulty_pacs))

    assert find_study_uids(harness, look_back_days=7) == list_stored_study_uids(faulty_pacs)


def test_find_studies_empty_study_time_splits_by_patient_id(batch_harness, faulty_pacs, create_study_photographs):
    faulty_pacs.max_matches = 2
    for patient_id in ("7", "71", "72", "B3"):
        faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT], StudyTime="", PatientID=patient_id))

    assert find_study_uids(batch_harness) == list_stored_study_uids(faulty_pacs)


def test_run_batch_unsplittable_query_reports_error_and_keeps_search_cursor(
    batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.max_matches = 1
    faulty_pacs.ignored_keywords = {"PatientID"}
    photographs = [create_study_photographs(eyes=[Eye.LEFT], StudyTime="")[0] for _ in range(2)]
    faulty_pacs.add_instances(photographs)
    with batch_harness.context.store.begin_write() as unit:
        set_last_search_date(unit, "main", TODAY - timedelta(3))

    with pytest.raises(TruncatedResponseError):
        find_study_uids(batch_harness)
    assert "truncated its response" in batch_harness.run_batch().errors[0]

    assert batch_harness.count_photographs() == {"delivered": 1}
    with batch_harness.context.store.begin_read() as unit:
        assert find_last_search_date(unit, "main") == TODAY - timedelta(3)
    faulty_pacs.clear_faults()
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)


def test_run_batch_result_series_exceed_match_limit_finds_late_photograph(
    batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.max_matches = 3
    right, left = create_study_photographs()
    faulty_pacs.add_instances([right])
    batch_harness.run_batch()
    faulty_pacs.add_instances([left])

    batch_harness.assert_recovers(faulty_pacs.list_instances, [right, left])


@pytest.mark.parametrize("truncates_silently", [False, True])
def test_find_studies_accession_key_ignored_and_response_truncated_returns_only_that_study(
    batch_harness, faulty_pacs, create_study_photographs, truncates_silently
):
    faulty_pacs.max_matches = 3
    faulty_pacs.truncates_silently = truncates_silently
    faulty_pacs.ignored_keywords = {"AccessionNumber"}
    for age_days in range(5):
        faulty_pacs.add_instances(
            create_study_photographs(TODAY - timedelta(age_days), [Eye.LEFT], PatientID=f"{age_days}")
        )

    with create_pacs_client(batch_harness.settings.pacs[0], batch_harness.settings) as client:
        assert [study.accession for study in client.find_studies(StudyQuery(accession="A00005"))] == ["A00005"]


def test_find_studies_response_exceeds_client_limit_cancels_and_splits(
    batch_harness, faulty_pacs, create_study_photographs, monkeypatch
):
    for module_name in ("client", "dimse_client"):
        monkeypatch.setattr(f"daemon.pacs.{module_name}.MAX_MATCHES_PER_QUERY", 3)
    for age_days in range(6):
        faulty_pacs.add_instances(create_study_photographs(TODAY - timedelta(age_days), [Eye.LEFT]))

    assert find_study_uids(batch_harness, look_back_days=7) == list_stored_study_uids(faulty_pacs)


def test_find_patient_studies_prefix_or_wildcard_matches_only_exact_id(
    batch_harness, faulty_pacs, create_study_photographs
):
    prior_photographs = create_study_photographs(date(2001, 2, 3), PatientID="12")
    faulty_pacs.add_instances([*prior_photographs, *create_study_photographs(PatientID="123")])

    with create_pacs_client(batch_harness.settings.pacs[0], batch_harness.settings) as client:
        assert [study.uid for study in client.find_patient_studies("12")] == [prior_photographs[0].StudyInstanceUID]
        assert client.find_patient_studies("12*") == client.find_patient_studies("") == []


def test_find_studies_reactor_polls_during_request_loses_no_match(
    batch_harness, faulty_pacs, create_study_photographs, monkeypatch
):
    faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT]))
    wrap_find_responses = Association._wrap_find_responses

    def poll_before_reading_responses(association, *args):
        # Wait until a response is queued, then make the reactor's non-blocking read.
        association.dimse.msg_queue.queue.appendleft(association.dimse.msg_queue.get())
        association.dimse.get_msg(block=False)
        return wrap_find_responses(association, *args)

    monkeypatch.setattr(Association, "_wrap_find_responses", poll_before_reading_responses)

    assert find_study_uids(batch_harness) == list_stored_study_uids(faulty_pacs)
