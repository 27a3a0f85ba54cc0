from tests.support.review import ROUTINE_VERDICT, extract_case_ids


def test_api_with_unknown_or_invalid_parameter_returns_422_and_no_patient(review_harness):
    review_harness.add_case(name="Secret^Name")
    client = review_harness.create_client("ann")
    paths = (
        "/api/cases?patient=P1",
        "/api/cases?shw=all",
        "/api/cases?reason=findings&reason=cupping",
        "/api/cases?changed_since=2026-03-04T08:00:00",
        "/api/cases?changed_since=0001-01-01T00:00:00%2B12:00",
        "/api/cases/1?limit=1",
        "/api/verdicts?case=1",
    )
    bodies = ({"patient_id": "P1"}, {"patient": " "}, {"patient": None}, {"patient": 12345}, {"accession": "A\x00"})
    responses = [*map(client.get, paths), *(client.post("/api/cases/search", json=body) for body in bodies)]
    responses.append(client.post("/api/cases/search?limit=1", json={}))

    for response in responses:
        assert (response.status_code, "Secret" in response.text) == (422, False), response.request
    assert "/api/cases/search" in responses[0].json()["detail"] and "P1" not in responses[0].text


def test_api_search_with_criteria_returns_only_matching_cases(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    queued_id, passed_id = harness.add_case(identifier="P1"), harness.add_case(None, identifier="P1")
    other_id = harness.add_case(identifier="P10")
    client = harness.create_client("ann")
    client.submit_verdict(other_id, ROUTINE_VERDICT)

    def search_case_ids(**criteria):
        body = client.post("/api/cases/search", json=criteria).json()
        assert body["total"] == len(body["cases"])
        return [case["id"] for case in body["cases"]]

    assert search_case_ids(patient="P1") == [passed_id, queued_id]
    assert search_case_ids(patient="P1", show="queue") == [queued_id]
    assert search_case_ids(patient="P1", issuer="OTHER") == search_case_ids(patient="P1", accession="ACC003") == []
    assert search_case_ids(accession="ACC003") == [other_id]

    harness.advance_clock(minutes=1)
    client.submit_verdict(queued_id, ROUTINE_VERDICT)
    changed_at = client.get(f"/api/cases/{queued_id}").json()["changed_at"]
    assert search_case_ids(changed_since=changed_at) == [queued_id]
    assert client.get_queue_ids(show="all", changed_since=changed_at) == [queued_id]
    assert client.get(f"/api/cases/{passed_id}").json()["follow_up"] == {
        "status": "automated",
        "outcome": "routine_recall",
        "action": "Routine rescreening",
        "due_date": "2027-03-04",
    }


def test_search_page_with_variant_spelling_finds_only_that_patient(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    terms_by_patient = {
        ("Müller^Jürgen", "943 476 5919"): ("Muller", "JÜRGEN müller", "9434765919", "943-476-5919", "acc001"),
        ("GARCÍA-LÓPEZ^ANA", "ab12"): ("garcia", "Garcia Lopez", "garcia-lopez, ana", "AB 12"),
        ("O'Brien^Seán", "3"): ("O\u2019Brien", "O\u02bcBrien", "obrien sean"),
        ("Łęcka^Søren", "4"): ("lecka soren",),
        ("ИВАНОВ^Пётр", "5"): ("иванов",),
        ("Yamada^Tarou=山田^太郎", "6"): ("山田",),
    }
    case_ids = [harness.add_case(eyes=(), name=name, identifier=identifier) for name, identifier in terms_by_patient]
    client = harness.create_client("ann")

    for case_id, terms in zip(case_ids, terms_by_patient.values(), strict=True):
        for term in terms:
            assert extract_case_ids(client.submit_form("/search", term=term)) == [case_id], term
    for term in ("%", "_", "-", "943"):
        assert extract_case_ids(client.submit_form("/search", term=term)) == [], term
