import re

import pytest
from pydicom import dcmread
from sqlalchemy import select

from storage.domain.dicom_entities import Eye
from storage.domain.triage import Reason
from storage.models.review import Review, Verdict
from tests.support.result_summaries import create_result_summary
from tests.support.review import FINDINGS_FLAG, REFER_VERDICT, ROUTINE_VERDICT, create_uniform_photograph


def get_content_values(container):
    """Return the text, number or code value of each item of an SR container, by concept meaning."""
    values = {}
    for item in container.ContentSequence:
        meaning = item.ConceptNameCodeSequence[0].CodeMeaning
        match item.ValueType:
            case "CONTAINER":
                values[meaning] = get_content_values(item)
            case "CODE":
                values[meaning] = item.ConceptCodeSequence[0].get("CodeValue")
            case "NUM":
                values[meaning] = item.MeasuredValueSequence[0].NumericValue
            case "TEXT":
                values[meaning] = item.TextValue
            case "IMAGE":
                values[meaning] = item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    return values


def list_printed_photograph_ids(client, case_id):
    """Return the photographs that the summary page prints for the right eye, the left eye and the unknown side."""
    sections = re.split("<section", client.get(f"/cases/{case_id}/summary").text)[1:4]
    return [[int(number) for number in re.findall(r"/photographs/(\d+)/", section)] for section in sections]


def test_verdict_on_english_scale_reaches_api_summary_and_report(create_review_harness, database_url):
    harness = create_review_harness('grading_scale = "english"', database_url=database_url)
    case_id = harness.add_case()
    client = harness.create_client("ann")
    fields = {"right_grade": "R3S", "right_laser_scars": "true", "right_visual_acuity": "0,3", "left_grade": "R1"}
    fields |= {"left_oedema": "true", "left_other_diseases": ["cataract"], "left_visual_acuity": " 6 / 7.5 "}

    client.submit_verdict(case_id, fields, outcome="early_recall", recall_months="3", sides="1L 2R")

    case = client.get(f"/api/cases/{case_id}").json()
    assert case["verdict"]["recall_months"] == 3
    assert [(eye["english_grade"], eye["visual_acuity"]) for eye in case["verdict"]["eyes"]] == [
        ("R3S", "logMAR 0.30"),
        ("R1", "6/7.5"),
    ]
    summary = client.get(f"/cases/{case_id}/summary").text
    assert all(text in summary for text in ("R3S M0 P1", "R1 M1 P0", "Cataract", "in 3 months"))
    assert "ICDR" not in summary
    assert list_printed_photograph_ids(client, case_id) == [[2], [1]]
    report = get_content_values(dcmread(harness.write_verdict_reports()[0]))
    assert report["recall interval"] == 3
    assert report["left eye"] == {
        "Finding Site": "81745001",
        "NHS DESP retinopathy grade": "R1",
        "maculopathy (M1)": "373066001",
        "glaucoma suspect": "373067005",
        "laser scars": "373067005",
        "other disease": "193570009",
        "Visual acuity": "6/7.5",
        "Source of Measurement": case["photographs"][0]["sop_uid"],
    }


def test_verdict_with_implausible_details_returns_422_with_message(review_harness):
    case_id = review_harness.add_case()
    client = review_harness.create_client("ann")
    for overrides, expected_message in (
        ({"left_visual_acuity": "69"}, "left eye's acuity"),
        ({"right_visual_acuity": "6/0"}, "right eye's acuity"),
        ({"recall_months": "0"}, "whole months"),
        ({"recall_months": "1y"}, "whole months"),
        ({"left_other_diseases": "retinal_detachment"}, "retinal detachment"),
        ({"sides": "1L"}, "right eye has no photograph"),
    ):
        response = client.submit_verdict(case_id, ROUTINE_VERDICT | overrides)
        assert (response.status_code, expected_message in response.text) == (422, True), overrides


def test_verdict_on_eye_with_only_corrupt_photograph_is_refused(review_harness):
    study = review_harness.create_study()
    corrupt, unknown_side = (create_uniform_photograph(study, eye) for eye in Eye)
    del corrupt.PixelData
    unknown_side.ImageLaterality = ""
    case_id = review_harness.insert_case(study, [(corrupt, {}), (unknown_side, {})], [FINDINGS_FLAG])
    client = review_harness.create_client("ann")

    for sides in ("", "2L"):
        assert "right eye has no photograph" in client.submit_verdict(case_id, ROUTINE_VERDICT, sides=sides).text
    client.submit_verdict(case_id, REFER_VERDICT, right_grade="ungradable")

    assert list_printed_photograph_ids(client, case_id) == [[], [], [2]]


def test_summary_page_with_two_fields_prints_both(review_harness):
    case_id = review_harness.add_case(eyes=(Eye.RIGHT, Eye.LEFT, Eye.RIGHT))
    client = review_harness.create_client("ann")
    client.submit_verdict(case_id, REFER_VERDICT)
    assert list_printed_photograph_ids(client, case_id) == [[1, 3], [2]]


def test_verdict_sent_twice_is_stored_once(review_harness):
    case_id = review_harness.add_case()
    client = review_harness.create_client("ann")
    revision = client.open_case(case_id)

    responses = [
        client.submit_verdict(case_id, REFER_VERDICT, sent, note="Note.") for sent in (revision, revision, None)
    ]

    assert [response.status_code for response in responses] == [200, 200, 200]
    assert review_harness.fetch_column(Verdict.id) == [1]


def test_arbitration_without_confirmation_is_not_replaced(create_review_harness):
    harness = create_review_harness("second_reading = true")
    case_id = harness.add_case()
    ann, ben, cat = map(harness.create_client, ("ann", "ben", "cat"))
    for client, verdict_fields in ((ann, ROUTINE_VERDICT), (ben, REFER_VERDICT), (cat, REFER_VERDICT)):
        client.submit_verdict(case_id, verdict_fields)

    response = ann.submit_verdict(case_id, ROUTINE_VERDICT, note="I disagree.", replaced_verdict_id=2)

    assert (response.status_code, harness.fetch_column(Review.verdict_id)) == (409, [3])
    assert "Reviewer CAT gave the verdict “Refer”" in response.json()["detail"]


def test_agreeing_readings_keep_what_only_the_first_recorded(create_review_harness):
    harness = create_review_harness("second_reading = true")
    case_id = harness.add_case()
    ann, ben = map(harness.create_client, ("ann", "ben"))
    ann.submit_verdict(case_id, REFER_VERDICT, note="Pregnant.", left_other_diseases="cataract")
    for _ in range(2):
        assert ben.submit_verdict(case_id, REFER_VERDICT).status_code == 200

    [verdict] = ben.get("/api/verdicts").json()
    assert verdict["note"] == "First reader, Reviewer ANN: Pregnant."
    assert verdict["eyes"][1]["other_diseases"] == ["cataract"]
    assert all("Pregnant." in ben.get(path).text for path in ("/reports/referrals.csv", f"/cases/{case_id}/summary"))
    assert get_content_values(dcmread(harness.write_verdict_reports()[0]))["Comment"] == verdict["note"]


@pytest.mark.parametrize(
    ("reason", "overrides", "expected_final"),
    [(None, {}, True), (None, {"left_grade": "mild"}, False), (Reason.FINDINGS, {}, False)],
)
def test_second_reading_of_no_negatives_covers_positives(create_review_harness, reason, overrides, expected_final):
    harness = create_review_harness("second_reading = true\nsecond_reading_negative_share = 0")
    harness.create_client("ann").submit_verdict(harness.add_case(reason), ROUTINE_VERDICT | overrides)
    assert harness.fetch_rows(select(Verdict.report_due)) == [(expected_final,)]


def test_hidden_model_is_revealed_only_to_reviewer_who_has_saved(create_review_harness):
    harness = create_review_harness("hide_model_until_saved = true\nsecond_reading = true")
    retinopathy = {"grade": 2, "probabilities": (0, 0.1, 0.9, 0, 0)}
    scores = {"glaucoma": 0.37, "ungradable": 0}
    case_id = harness.add_case(
        summary=create_result_summary(referral_score=0.83, retinopathy=retinopathy, scores=scores)
    )
    ann, ben = map(harness.create_client, ("ann", "ben"))
    model_texts = ["A sentence.", "tag findings", "83%", "37%", "ICDR moderate", '"fovea": {']

    def list_shown_texts(client):
        pages = client.get(f"/cases/{case_id}").text + client.get("/queue").text
        return [text for text in model_texts if text in pages]

    assert list_shown_texts(ann) == []
    assert "Model: R ICDR moderate, referable 83%" in ann.submit_verdict(case_id, REFER_VERDICT).json()["saved"]
    assert (list_shown_texts(ann), list_shown_texts(ben)) == (model_texts, [])


def test_measurement_table_with_no_cup_shows_no_ratio(review_harness):
    summary = create_result_summary(measurements={"cup_to_disc": {"value": 0, "low": 0, "high": 0}})
    page = review_harness.create_client("ann").get(f"/cases/{review_harness.add_case(summary=summary)}").text
    assert ">no cup <" in page
