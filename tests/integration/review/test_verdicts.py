from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from storage.domain.dicom_entities import Eye
from storage.domain.triage import Reason
from storage.models.review import GradedEye, Review, Verdict
from storage.models.screening import Case, Event, Photograph
from storage.repositories.cases import update_case_triage
from tests.support.review import REFER_VERDICT, ROUTINE_VERDICT, extract_case_ids


def retriage_case(harness, case_id, *reasons):
    """Triage the case again, with a rule that returns one flag for each of `reasons`."""
    triage_flags = [reason.create_flag("A sentence.") for reason in reasons]
    with replace(harness.site.store, triage_rule=lambda _: triage_flags).begin_write() as unit:
        update_case_triage(unit, [unit.session.get_one(Case, case_id)])


def fetch_current_grades(harness):
    """Return (case ID, eye, referable) for each eye of each case's current verdict."""
    statement = select(Review.case_id, GradedEye.eye, GradedEye.referable).join_from(
        Review, GradedEye, GradedEye.verdict_id == Review.verdict_id
    )
    return harness.fetch_rows(statement.order_by(GradedEye.id))


@pytest.fixture
def second_reading_harness(create_review_harness):
    return create_review_harness("second_reading = true")


def test_migrations_on_empty_database_match_orm_models(create_review_harness, database_url):
    with create_review_harness(database_url=database_url).database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Verdict.metadata) == []


def test_verdict_dequeues_case_until_a_new_reason_appears(review_harness):
    case_id = review_harness.add_case()
    client = review_harness.create_client("ann")
    client.submit_verdict(case_id, REFER_VERDICT, left_grade="ungradable")
    retriage_case(review_harness, case_id, Reason.FINDINGS)

    assert client.get_queue_ids() == []
    assert fetch_current_grades(review_harness) == [(case_id, Eye.RIGHT, True), (case_id, Eye.LEFT, None)]
    assert review_harness.fetch_rows(select(Event.actor, Event.action, Event.case_id)) == [("ann", "reviewed", case_id)]
    retriage_case(review_harness, case_id, Reason.IDENTITY)
    assert client.get_queue_ids() == [case_id]


def test_amendment_requires_note_and_appends_to_history(review_harness):
    case_id = review_harness.add_case()
    ann, ben = map(review_harness.create_client, ("ann", "ben"))
    ann.submit_verdict(case_id, ROUTINE_VERDICT)

    amendment = REFER_VERDICT | {"replaced_verdict_id": 1}
    assert "why the verdict is amended" in ben.submit_verdict(case_id, amendment).text
    ben.submit_verdict(case_id, amendment, right_grade="mild", right_oedema="true", note="Exudates at the fovea.")

    case = ann.get(f"/api/cases/{case_id}").json()
    assert [(verdict["who"], verdict["reading"], verdict["outcome"]) for verdict in case["history"]] == [
        ("ann", "first", "routine_recall"),
        ("ben", "amendment", "refer"),
    ]
    assert case["verdict"] == case["history"][1]
    assert ann.get("/api/verdicts?after=1").json() == [case["verdict"]]
    assert fetch_current_grades(review_harness) == [(case_id, Eye.RIGHT, True), (case_id, Eye.LEFT, False)]


def test_verdicts_submitted_concurrently_store_exactly_one(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    case_id = harness.add_case()
    clients = [harness.create_client(username) for username in ("ann", "ben", "cat")]
    revision = clients[0].open_case(case_id)
    harness.advance_clock(minutes=11)

    with ThreadPoolExecutor(len(clients)) as executor:
        responses = executor.map(
            lambda client: client.submit_verdict(case_id, REFER_VERDICT, revision, note="Concurrent."), clients
        )

    assert sorted(response.status_code for response in responses) == [200, 409, 409]
    assert len(harness.fetch_column(Verdict.id)) == 1


def test_verdict_after_new_photograph_or_patient_change_returns_409(review_harness):
    client = review_harness.create_client("ann")
    case_id = review_harness.add_case()
    revision = client.open_case(case_id)
    review_harness.add_case()  # Creates patient 2, and photographs 3 and 4.
    review_harness.update_row(3, Photograph, case_id=case_id)
    assert client.submit_verdict(case_id, ROUTINE_VERDICT, revision).status_code == 409

    revision = client.open_case(case_id)
    review_harness.update_row(case_id, patient_id=2)
    assert client.submit_verdict(case_id, ROUTINE_VERDICT, revision).status_code == 409
    assert client.submit_verdict(case_id, ROUTINE_VERDICT).status_code == 200


@pytest.mark.parametrize(
    ("verdict_fields", "expected_message"),
    [
        ({"right_grade": "none", "outcome": "refer"}, "Grade the left eye"),
        ({"right_grade": "none", "left_grade": "ungradable"}, "Choose an outcome"),
        (ROUTINE_VERDICT, "The left eye has no photograph"),
        (ROUTINE_VERDICT | {"left_grade": "ungradable"}, "why recall is routine"),
        (REFER_VERDICT | {"left_grade": "ungradable", "outcome": "retake"}, "why it is not referred"),
        (REFER_VERDICT | {"left_grade": "7"}, "left_grade"),
        (REFER_VERDICT | {"note": "x" * 1501}, "at most 1500"),
    ],
)
def test_verdict_with_invalid_fields_returns_422_with_message(review_harness, verdict_fields, expected_message):
    case_id = review_harness.add_case(eyes=[Eye.RIGHT])
    client = review_harness.create_client("ann")

    response = client.submit_verdict(case_id, verdict_fields)

    assert response.status_code == 422
    assert expected_message in response.text
    assert client.get_queue_ids() == [case_id]


def test_verdict_on_case_without_photographs_returns_422(review_harness):
    case_id = review_harness.add_case(eyes=[])
    response = review_harness.create_client("ann").submit_verdict(case_id, REFER_VERDICT, note="From memory.")
    assert response.status_code == 422
    assert "no photographs left" in response.text


def test_first_reading_is_hidden_from_second_reader(second_reading_harness):
    case_id = second_reading_harness.add_case()
    ann, ben = map(second_reading_harness.create_client, ("ann", "ben"))
    ann.submit_verdict(case_id, REFER_VERDICT, note="Sentinel")

    case_path = f"/cases/{case_id}"
    for path in (case_path, f"{case_path}/summary", f"/api{case_path}", "/api/verdicts", "/reports"):
        assert "Sentinel" not in ben.get(path).text
    assert 'id="history"' not in ben.get(case_path).text
    assert "tag refer" not in ben.get("/queue").text
    assert "Sentinel" in ann.get(case_path).text
    assert ann.get("/next").headers["location"] == "/queue"
    assert fetch_current_grades(second_reading_harness) == []
    assert second_reading_harness.fetch_column(Verdict.report_uid) == [None]


def test_matching_readings_finalize_case_only_from_different_reviewers(second_reading_harness):
    case_id = second_reading_harness.add_case()
    ann, ben = map(second_reading_harness.create_client, ("ann", "ben"))
    for verdict_fields in (ROUTINE_VERDICT, REFER_VERDICT, REFER_VERDICT):
        ann.submit_verdict(case_id, verdict_fields)
    assert extract_case_ids(ben.get("/queue?reading=second")) == [case_id]

    ben.submit_verdict(case_id, REFER_VERDICT, note="Another note.", left_segmentation_acceptable="false")

    assert ann.get_queue_ids() == []
    assert second_reading_harness.fetch_column(Verdict.report_due) == [False, False, True]


def test_differing_readings_require_arbitration_by_third_reviewer(second_reading_harness):
    case_id = second_reading_harness.add_case()
    ann, ben, cat = map(second_reading_harness.create_client, ("ann", "ben", "cat"))
    ann.submit_verdict(case_id, REFER_VERDICT)
    ben.submit_verdict(case_id, REFER_VERDICT, left_glaucoma_suspect="true")

    assert [reader.submit_verdict(case_id, ROUTINE_VERDICT).status_code for reader in (ann, ben)] == [409, 409]
    assert extract_case_ids(cat.get("/queue?reading=arbitration")) == [case_id]
    assert extract_case_ids(cat.get("/queue?reading=first")) == []
    cat.submit_verdict(case_id, ROUTINE_VERDICT)
    assert fetch_current_grades(second_reading_harness) == [(case_id, Eye.RIGHT, False), (case_id, Eye.LEFT, False)]


def test_first_reading_with_urgent_outcome_is_final(second_reading_harness):
    client = second_reading_harness.create_client("ann")
    client.submit_verdict(second_reading_harness.add_case(), REFER_VERDICT, outcome="urgent")
    assert client.get_queue_ids() == []
    assert second_reading_harness.fetch_column(Verdict.report_due) == [True]


def test_case_with_first_reading_stays_queued_when_triage_flags_clear(second_reading_harness):
    case_id = second_reading_harness.add_case()
    ann, ben = map(second_reading_harness.create_client, ("ann", "ben"))
    ann.submit_verdict(case_id, REFER_VERDICT)
    retriage_case(second_reading_harness, case_id)
    assert extract_case_ids(ben.get("/queue")) == [case_id]
    assert ben.get("/next").headers["location"] == f"/cases/{case_id}"
