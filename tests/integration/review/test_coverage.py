"""What reopens a case that has been read, and what does not."""

from dataclasses import replace
from datetime import timedelta

import pytest
from pydicom.uid import generate_uid
from sqlalchemy import select

from storage.domain.dicom_entities import Eye, InstanceReference
from storage.domain.states import SkipReason
from storage.domain.triage import SIGHT_THREATENING_URGENCY, Reason, TriageFlag
from storage.models.review import Verdict
from storage.models.screening import Case, Photograph
from storage.repositories.cases import update_case_triage
from storage.repositories.corrections import apply_patient_corrections
from storage.repositories.photographs import mark_failed, mark_skipped, register_instances, reset_for_analysis
from storage.repositories.results import record_result
from storage.repositories.review.statistics import count_waiting_cases_by_age
from storage.repositories.withdrawal import withdraw_photographs, withdraw_superseded_result
from tests.support.result_summaries import create_result_summary
from tests.support.review import REFER_VERDICT, RETAKE_VERDICT, ROUTINE_VERDICT

FLAG_AT_91 = Reason.FINDINGS.create_flag("The chance is put at 91%.", 0.91)
FLAG_AT_92 = Reason.FINDINGS.create_flag("Reworded: 92%.", 0.92)


def register_photograph(unit):
    case = unit.session.get_one(Case, 1)
    register_instances(unit, "main", case.study, [InstanceReference(case.study_uid, "1.2", generate_uid(), "")])
    return case.photographs[-1].id


def add_retake(unit):
    record_result(unit, register_photograph(unit), "test", create_result_summary(predicted_laterality="R"), [])


def record_reanalysis(unit, *flags):
    reset_for_analysis(unit, 1, "operator", "")
    record_result(unit, 1, "new", create_result_summary(triage_flags=flags), [])


def correct_patient(unit):
    study = unit.session.get_one(Case, 1).study
    corrected_study = replace(study, patient=replace(study.patient, birth_date="19700101"))
    apply_patient_corrections(unit, {1: corrected_study, 2: corrected_study})


def change_header_side(unit, eye=Eye.LEFT):
    photograph = unit.session.get_one(Photograph, 1)
    photograph.eye = eye
    update_case_triage(unit, [photograph.case])


def withdraw_first_result(unit):
    photograph = unit.session.get_one(Photograph, 1)
    withdraw_superseded_result(unit, 1, photograph.latest_result.id, "operator", "")
    update_case_triage(unit, [photograph.case])


def apply_change(harness, change):
    with harness.site.store.begin_write() as unit:
        change(unit)


def get_reopening_messages(client):
    flags = client.get("/api/cases/1").json()["concerns"]
    return [flag["sentence"] for flag in flags if flag["reason"] == "reopened"]


@pytest.fixture
def client(review_harness):
    """Return a reviewer's client on a site with one case, whose photographs are flagged."""
    review_harness.add_case(summary=create_result_summary(triage_flags=[FLAG_AT_91]))
    return review_harness.create_client("ann")


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (add_retake, "was added"),
        (lambda unit: mark_failed(unit, register_photograph(unit), "Corrupt."), "was added"),
        (lambda unit: mark_skipped(unit, register_photograph(unit), "Grey."), "was added"),
        (lambda unit: record_reanalysis(unit, FLAG_AT_91, Reason.CUPPING.create_flag("")), "reason"),
        (lambda unit: record_reanalysis(unit, TriageFlag(Reason.FINDINGS, "", SIGHT_THREATENING_URGENCY)), "reason"),
        (correct_patient, "patient's details"),
        (change_header_side, "side"),
        (withdraw_first_result, "withdrawn"),
        (lambda unit: withdraw_photographs(unit, [1], "operator", ""), "withdrawn"),
    ],
)
def test_reviewed_case_with_uncovered_change_is_reopened(review_harness, client, change, expected_message):
    client.submit_verdict(1, RETAKE_VERDICT)

    apply_change(review_harness, change)

    assert client.get_queue_ids(reason="reopened") == [1]
    assert expected_message in get_reopening_messages(client)[0]
    client.submit_verdict(1, RETAKE_VERDICT)
    apply_change(review_harness, lambda unit: update_case_triage(unit, [unit.session.get_one(Case, 1)]))
    assert (client.get_queue_ids(), review_harness.fetch_column(Verdict.id)) == ([], [1, 2])


def test_reviewed_case_with_nothing_new_stays_settled(review_harness, client):
    client.submit_verdict(1, REFER_VERDICT, right_segmentation_acceptable="false")
    for change in (
        lambda unit: mark_skipped(unit, register_photograph(unit), "Duplicate.", SkipReason.DUPLICATE),
        lambda unit: mark_skipped(unit, register_photograph(unit), "OCT.", SkipReason.NOT_PHOTOGRAPH),
        lambda unit: record_reanalysis(unit, FLAG_AT_92),
        withdraw_first_result,  # The verdict rejected its outlines.
    ):
        apply_change(review_harness, change)
        assert client.get_queue_ids() == []


def test_reviewed_case_after_retry_of_skipped_photographs_stays_settled(review_harness):
    def skip_all(unit):
        for photograph_id in (1, 2):
            reset_for_analysis(unit, photograph_id, "operator", "")
        for photograph_id in (1, 2):
            mark_skipped(unit, photograph_id, "Grey.")

    review_harness.add_case(None, eyes=[])
    apply_change(review_harness, lambda unit: [register_photograph(unit) for _ in range(2)])
    apply_change(review_harness, skip_all)
    client = review_harness.create_client("ann")
    assert client.get_queue_ids(reason="not_screened") == [1]
    client.submit_verdict(1, RETAKE_VERDICT)

    apply_change(review_harness, skip_all)

    assert client.get_queue_ids() == []


def test_corrected_side_reopens_case_only_if_header_later_contradicts_it(review_harness, client):
    client.submit_verdict(1, REFER_VERDICT, sides="1L 2R")
    assert [photograph["eye"] for photograph in client.get("/api/cases/1").json()["photographs"]] == ["L", "R"]
    assert client.get_queue_ids() == []
    apply_change(review_harness, change_header_side)
    assert client.get_queue_ids() == []

    review_harness.update_row(2, Photograph, eye=None)
    client.submit_verdict(1, REFER_VERDICT, note="Confirmed.")
    review_harness.update_row(2, Photograph, eye=Eye.LEFT)
    apply_change(review_harness, change_header_side)
    assert client.get_queue_ids() == [1]


def test_pending_reading_after_retake_is_void(create_review_harness):
    harness = create_review_harness("second_reading = true")
    harness.add_case(None)
    ann, ben = map(harness.create_client, ("ann", "ben"))
    ann.submit_verdict(1, ROUTINE_VERDICT)

    apply_change(harness, add_retake)
    ben.submit_verdict(1, ROUTINE_VERDICT)
    assert ann.get_queue_ids() == [1]
    ann.submit_verdict(1, ROUTINE_VERDICT)

    assert harness.fetch_rows(select(Verdict.reading, Verdict.report_due).order_by(Verdict.id)) == [
        ("first", False),
        ("first", False),
        ("second", True),
    ]


def test_first_reading_of_unflagged_case_with_referral_ranks_with_findings(create_review_harness):
    harness = create_review_harness("second_reading = true")
    ungradable_id = harness.add_case(Reason.UNGRADABLE)
    case_id = harness.add_case(None)
    client = harness.create_client("ann")

    client.submit_verdict(case_id, REFER_VERDICT)

    assert client.get_queue_ids() == [case_id, ungradable_id]
    with harness.site.store.begin_read() as unit:
        assert count_waiting_cases_by_age(unit, [harness.now - timedelta(1)]) == {0: 2}
