from datetime import date, timedelta

import pytest

from storage.domain.triage import Reason
from storage.models.screening import Case
from storage.repositories.auth.accounts import set_disabled
from storage.repositories.review.claims import claim_case
from storage.repositories.review.queue import QueueFilter, list_next_case_ids
from tests.support.review import ROUTINE_VERDICT, extract_case_ids


@pytest.fixture
def harness(create_review_harness, database_url):
    """Return a review harness on each supported database."""
    return create_review_harness(database_url=database_url)


def test_queue_with_mixed_cases_orders_by_urgency_then_wait(harness):
    sample_id = harness.add_case(Reason.QUALITY_CONTROL)
    older_id = harness.add_case(Reason.UNGRADABLE)
    harness.advance_clock(hours=3)
    newer_id = harness.add_case(Reason.UNGRADABLE)
    urgent_id = harness.add_case(Reason.FINDINGS)
    unqueued_id = harness.add_case(None)
    client = harness.create_client("ann")

    assert extract_case_ids(client.get("/queue")) == [urgent_id, older_id, newer_id, sample_id]
    assert client.get_queue_ids() == [urgent_id, older_id, newer_id, sample_id]
    assert "3 h" in client.get("/queue").text
    assert extract_case_ids(client.get("/queue?reason=ungradable")) == [older_id, newer_id]
    assert client.get_queue_ids(reason="ungradable") == [older_id, newer_id]
    assert client.get_queue_ids(limit=2, offset=1) == [older_id, newer_id]
    next_url = client.get(f"/next?reason=ungradable&skipped={older_id}").headers["location"]
    assert next_url.startswith(f"/cases/{newer_id}?")
    assert client.get(f"/api/cases/{unqueued_id}").json()["status"].startswith("Automated, not reviewed")


def test_search_by_name_id_or_accession_finds_queued_and_unqueued_cases(harness):
    queued_id = harness.add_case(name="MÜLLER^Zoë", identifier="H-77")
    unqueued_id = harness.add_case(None, name="O'Neil^Zoë", study_date=date(2026, 5, 1))
    client = harness.create_client("ann")
    expected_ids_by_term = {
        "zoë müller": [queued_id],
        "o'neil,": [unqueued_id],
        "Zoë": [unqueued_id, queued_id],
        "h-77": [queued_id],
        "ACC002": [unqueued_id],
        "%": [],
        "_": [],
        "a\0b": [],
    }

    ids_by_term = {term: extract_case_ids(client.submit_form("/search", term=term)) for term in expected_ids_by_term}

    assert ids_by_term == expected_ids_by_term


def test_next_case_with_claimed_case_skips_it_until_claim_expires(harness):
    first_id = harness.add_case()
    second_id = harness.add_case()
    ann, ben = map(harness.create_client, ("ann", "ben"))
    ann.open_case(first_id)
    harness.advance_clock(minutes=6)
    ann.submit_form(f"/cases/{first_id}/claim")
    harness.advance_clock(minutes=6)

    assert ben.get("/next").headers["location"] == f"/cases/{second_id}"
    assert "Reviewer ANN has this case open" in ben.submit_verdict(first_id, ROUTINE_VERDICT).json()["detail"]
    harness.advance_clock(minutes=5)
    assert ben.get("/next").headers["location"] == f"/cases/{first_id}"
    assert ben.submit_verdict(first_id, ROUTINE_VERDICT).status_code == 200


def test_claim_on_leaving_case_is_released(review_harness):
    first_id = review_harness.add_case()
    second_id = review_harness.add_case()
    ann, ben = map(review_harness.create_client, ("ann", "ben"))
    for leave_case in (
        lambda: ann.open_case(review_harness.add_case(None)),
        lambda: ann.submit_form(f"/cases/{first_id}/release"),
        lambda: ann.submit_form("/logout"),
    ):
        ann.open_case(first_id)
        ann.get("/queue")  # As in a second tab.
        assert ben.get("/next").headers["location"] == f"/cases/{second_id}"
        leave_case()
        assert ben.get("/next").headers["location"] == f"/cases/{first_id}"
        ben.submit_form(f"/cases/{first_id}/release")


def test_next_case_before_either_page_loads_differs_between_reviewers(review_harness):
    case_urls = [f"/cases/{review_harness.add_case()}" for _ in range(2)]
    ann, ben = map(review_harness.create_client, ("ann", "ben"))
    assert [client.get("/next").headers["location"] for client in (ann, ben)] == case_urls

    with review_harness.site.store.begin_write() as unit:
        set_disabled(unit, "ann", disabled=True)
    assert ben.get("/next").headers["location"] == case_urls[0]


def test_claim_and_session_from_clock_that_was_ahead_are_void(review_harness):
    case_id = review_harness.add_case()
    review_harness.advance_clock(days=365)
    first_client = review_harness.create_client("ann")
    with review_harness.site.store.begin_write() as unit:
        claim_case(unit, unit.session.get_one(Case, case_id), "ann", timedelta(minutes=10))
    review_harness.advance_clock(days=-365)

    assert first_client.get("/api/cases").status_code == 401
    with review_harness.site.store.begin_write() as unit:
        assert list_next_case_ids(unit, "ben", QueueFilter()) == [case_id]
        claim_case(unit, unit.session.get_one(Case, case_id), "ben", timedelta(minutes=10))
