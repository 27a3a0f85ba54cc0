from datetime import UTC, date, datetime

import pytest

from storage.domain.follow_up import FollowUp, FollowUpStatus
from storage.domain.review import Outcome
from storage.domain.states import PhotographState
from storage.domain.triage import SIGHT_THREATENING_URGENCY, Reason
from storage.models.review import Verdict
from storage.models.screening import Photograph
from storage.repositories.review.follow_up import get_follow_up
from storage.repositories.review.queue import find_entry
from tests.support.review import REFER_VERDICT, RETAKE_VERDICT, ROUTINE_VERDICT


@pytest.fixture
def harness(create_review_harness):
    harness = create_review_harness('[schedule]\ntimezone = "Asia/Tokyo"')
    harness.now = datetime(2026, 3, 9, 23, tzinfo=UTC)  # 08:00 on 10 March in Tokyo.
    return harness


def read_follow_up(harness, case_id):
    with harness.site.store.begin_read() as unit:
        return get_follow_up(unit, find_entry(unit, case_id), harness.settings.follow_up_policy)


def test_get_follow_up_of_each_verdict_returns_outcome_and_due_date(harness):
    client = harness.create_client("ann")
    for verdict_fields, outcome, expected_date in (
        (ROUTINE_VERDICT, Outcome.ROUTINE_RECALL, date(2027, 3, 4)),
        (ROUTINE_VERDICT, Outcome.EARLY_RECALL, date(2026, 9, 4)),
        (RETAKE_VERDICT, Outcome.RETAKE, date(2026, 4, 7)),
        (REFER_VERDICT, Outcome.REFER, date(2026, 6, 9)),
        (REFER_VERDICT, Outcome.URGENT, date(2026, 3, 24)),
    ):
        case_id = harness.add_case()
        client.submit_verdict(case_id, verdict_fields, outcome=outcome.value)
        assert read_follow_up(harness, case_id) == FollowUp(FollowUpStatus.REVIEWED, outcome, expected_date)

    harness.update_row(2, Verdict, recall_months=3)
    assert read_follow_up(harness, 2).due_date == date(2026, 6, 4)


def test_get_follow_up_of_passed_case_counts_from_study_or_earlier_analysis_date(harness):
    for study_date, expected_date in (
        (date(2024, 2, 29), date(2025, 2, 28)),
        (None, date(2027, 3, 10)),
        (date(9999, 1, 1), date(2027, 3, 10)),
    ):
        follow_up = read_follow_up(harness, harness.add_case(None, study_date=study_date))
        assert follow_up == FollowUp(FollowUpStatus.AUTOMATED, Outcome.ROUTINE_RECALL, expected_date)


def test_get_follow_up_of_undecided_case_has_no_outcome(harness):
    analysing_id = harness.add_case(None)
    harness.update_row(1, Photograph, state=PhotographState.UNANALYSED)
    sight_threatening_id = harness.add_case()
    harness.update_row(sight_threatening_id, urgency=SIGHT_THREATENING_URGENCY)

    for case_id, status, expected_date in (
        (analysing_id, FollowUpStatus.IN_PROGRESS, None),
        (harness.add_case(None, eyes=()), FollowUpStatus.EXCLUDED, None),
        (sight_threatening_id, FollowUpStatus.AWAITING_REVIEW, date(2026, 3, 10)),
        (harness.add_case(), FollowUpStatus.AWAITING_REVIEW, date(2026, 3, 11)),
        (harness.add_case(Reason.UNGRADABLE), FollowUpStatus.AWAITING_REVIEW, date(2026, 3, 31)),
    ):
        assert read_follow_up(harness, case_id) == FollowUp(status, None, expected_date)


def test_get_follow_up_after_amendment_and_requeueing_retains_only_referral_and_its_date(harness):
    referred_id, routine_id = harness.add_case(), harness.add_case()
    client = harness.create_client("ann")
    client.submit_verdict(referred_id, REFER_VERDICT, outcome="urgent")
    client.submit_verdict(routine_id, ROUTINE_VERDICT)
    harness.advance_clock(days=5)
    amendment = harness.create_client("ann").submit_verdict(referred_id, REFER_VERDICT, outcome="urgent", note="Typo.")
    for case_id in (referred_id, routine_id):
        harness.update_row(case_id, urgency=0, queued_at=harness.now)

    assert amendment.status_code == 200
    expected = FollowUp(FollowUpStatus.AWAITING_REVIEW, Outcome.URGENT, date(2026, 3, 24))
    assert read_follow_up(harness, referred_id) == expected
    assert read_follow_up(harness, routine_id).outcome is None
