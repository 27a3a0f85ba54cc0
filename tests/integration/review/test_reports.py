import csv
import html
import io
import re
from datetime import UTC, date, datetime, timedelta

import openpyxl

from storage.domain.triage import Reason
from storage.models.auth import Account
from storage.models.batch import BatchRun
from tests.support.result_summaries import create_result_summary
from tests.support.review import REFER_VERDICT, RETAKE_VERDICT, ROUTINE_VERDICT


def fetch_report_rows(client, report_name, days=30):
    """Return the rows of a CSV report, without its header."""
    text = client.get(f"/reports/{report_name}.csv?days={days}").content.decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text)))[1:]


def test_reports_with_amended_verdict_count_only_current_verdicts(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    flagged_summary = create_result_summary(reasons=[Reason.FINDINGS])
    true_positive_id, false_positive_id = (harness.add_case(summary=flagged_summary, camera="North") for _ in range(2))
    false_negative_id, true_negative_id = (harness.add_case(Reason.QUALITY_CONTROL, camera="South") for _ in range(2))
    ungradable_id = harness.add_case(Reason.UNGRADABLE, summary=create_result_summary(gradable=False), camera="South")
    harness.add_case(camera="North")
    harness.advance_clock(days=4)
    harness.add_case(camera="North")
    with harness.database.begin_transaction() as session:
        session.add(
            BatchRun(
                started_at=harness.now, ended_at=harness.now, analysed=14, flagged=6, errors=["The PACS was down."]
            )
        )
    client = harness.create_client("ann")
    client.submit_verdict(
        true_positive_id,
        REFER_VERDICT,
        left_grade="proliferative",
        outcome="urgent",
        left_segmentation_acceptable="true",
    )
    for case_id in (false_positive_id, false_negative_id, true_negative_id):
        client.submit_verdict(case_id, ROUTINE_VERDICT)
    client.submit_verdict(false_negative_id, REFER_VERDICT, note="Looked again.")
    client.submit_verdict(ungradable_id, RETAKE_VERDICT)

    counts_by_report = {
        report_name: [int(row[1]) for row in fetch_report_rows(client, report_name)]
        for report_name in ("backlog", "outcomes", "agreement", "segmentation", "batches")
    }
    assert counts_by_report == {
        "backlog": [1, 0, 1, 0, 0],
        "outcomes": [2, 0, 1, 1, 1],
        "agreement": [2, 3, 1, 2, 2],
        "segmentation": [1, 0, 9],
        "batches": [14],
    }
    assert fetch_report_rows(client, "cameras") == [["South", "6", "2", "33.3"], ["North", "8", "0", "0.0"]]
    assert fetch_report_rows(client, "cameras", days=1) == [["North", "2", "0", "0.0"]]
    assert [(row[1], row[4]) for row in fetch_report_rows(client, "referrals")] == [
        ("ID-001", "Urgent"),
        ("ID-005", "Retake"),
        ("ID-003", "Refer"),
    ]
    assert [row[1] for row in fetch_report_rows(client, "misses")] == ["ID-003"]
    page_text = html.unescape(client.get("/reports").text)
    for expected in ("5 of 8 (62%) gradable eyes", "kappa is 0.25", "disease in 1 of 2 (50%)", "The PACS was down."):
        assert expected in page_text


def test_pages_and_csv_with_markup_in_name_and_note_escape_it(review_harness):
    name = "-SUM(1)</script><b>^X"
    note = '@A1,"two"\n<img src=x>'
    review_harness.add_case(None, name=name, identifier="+1")
    case_id = review_harness.add_case(name=name, identifier="+1")
    client = review_harness.create_client("ann")
    responses = [client.get("/queue"), client.submit_form("/search", term="</script><b>")]
    client.submit_verdict(case_id, REFER_VERDICT, note=note)
    responses += map(client.get, (f"/cases/{case_id}", f"/cases/{case_id}/summary", "/reports"))
    responses.append(review_harness.create_client("aud").get("/audit"))

    for response in responses:
        assert "&lt;/script&gt;&lt;b&gt;" in response.text
        assert "</script><b>" not in response.text and "<img src=x>" not in response.text
    [row] = fetch_report_rows(client, "referrals")
    assert (row[0], row[1], row[7]) == ("'-SUM(1)</script><b>, X", "'+1", f"'{note}")


def test_xlsx_export_with_numeric_looking_ids_stores_text_cells(review_harness):
    identifiers = ["0012345", "12E3", "=1+1", "{=A1}", "1-2"]
    client = review_harness.create_client("ann")
    for identifier in identifiers:
        client.submit_verdict(review_harness.add_case(identifier=identifier), REFER_VERDICT)

    sheet = openpyxl.load_workbook(io.BytesIO(client.get("/reports/referrals.xlsx").content)).active
    assert [(cell.value, cell.data_type) for cell in sheet["B"]] == [(text, "s") for text in ["ID", *identifiers[::-1]]]
    sheet = openpyxl.load_workbook(io.BytesIO(client.get("/reports/outcomes.xlsx").content)).active
    assert ("Refer", len(identifiers)) in sheet.values


def test_recall_export_with_read_and_unread_cases_lists_each_outcome(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    harness.now = datetime(2026, 3, 10, 12, tzinfo=UTC)
    harness.add_case(None, study_date=date(2020, 1, 1))
    old_referred_id = harness.add_case(study_date=date(2020, 1, 1))
    harness.add_case(None)
    harness.add_case()
    client = harness.create_client("ann")
    client.submit_verdict(old_referred_id, REFER_VERDICT)

    assert [(row[1], *row[6:8], row[9]) for row in fetch_report_rows(client, "recall")] == [
        ("ID-004", "Awaiting review", "", "2026-03-11"),
        ("ID-003", "Automated, not reviewed", "Routine recall", "2027-03-04"),
        ("ID-002", "Reviewed", "Refer", "2026-06-09"),
    ]
    assert fetch_report_rows(client, "recall", days=36500)[-1][9] == "2021-01-01"


def test_graders_report_with_arbitration_compares_blind_readings_with_final(create_review_harness, database_url):
    harness = create_review_harness("second_reading = true", database_url=database_url)
    agreed_id, arbitrated_id, urgent_id, pending_id = (harness.add_case() for _ in range(4))
    ann, ben, cat = map(harness.create_client, ("ann", "ben", "cat"))
    for client, case_id, verdict_fields in (
        (ann, agreed_id, ROUTINE_VERDICT),
        (ben, agreed_id, ROUTINE_VERDICT),
        (ann, arbitrated_id, ROUTINE_VERDICT),
        (ben, arbitrated_id, REFER_VERDICT | {"left_grade": "moderate"}),
        (cat, arbitrated_id, REFER_VERDICT),
        (ann, urgent_id, REFER_VERDICT | {"outcome": "urgent"}),
        (ann, pending_id, ROUTINE_VERDICT),
        (ben, pending_id, REFER_VERDICT),
    ):
        assert client.submit_verdict(case_id, verdict_fields).status_code == 200
    harness.update_row(3, Account, roles=["lead", "reviewer"])

    expected_rows = [
        ["Reviewer ANN", "ann", "2", "1 of 2 (50%)", "0 of 1 (0%)", "3 of 3 (100%)", "2 of 4 (50%)"],
        ["Reviewer BEN", "ben", "2", "2 of 2 (100%)", "1 of 1 (100%)", "2 of 3 (67%)", "3 of 4 (75%)"],
    ]
    assert fetch_report_rows(cat, "graders") == expected_rows
    assert fetch_report_rows(ben, "graders") == expected_rows[1:]


def test_reports_page_with_many_batches_charts_all_and_states_truncation(review_harness):
    review_harness.now = datetime(2026, 3, 11, 12, tzinfo=UTC)
    with review_harness.database.begin_transaction() as session:
        for days in (*range(9), 60):
            session.add(BatchRun(started_at=review_harness.now - timedelta(days), analysed=10, flagged=3, failed=1))
    client = review_harness.create_client("ann")

    page_text = client.get("/reports").text
    assert "the last 7 of 9 batches" in page_text
    assert page_text.count("Not flagged 7, Flagged 3, Skipped 0, Failed 1</title>") == 9
    weekly_counts = re.findall(r"<title>([\w ]+): Not flagged (\d+)", client.get("/reports?days=365").text)
    assert (weekly_counts[:2], weekly_counts[-2:]) == (
        [("5 Jan 2026", "7"), ("12 Jan 2026", "0")],
        [("2 Mar 2026", "42"), ("9 Mar 2026", "21")],
    )
