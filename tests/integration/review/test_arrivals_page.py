import re
from datetime import UTC, date, datetime

import pytest
from sqlalchemy import select

from storage.domain.triage import Reason
from storage.models.auth import AuditLogEntry
from storage.models.screening import Photograph
from tests.support.result_summaries import create_result_summary

TODAY = date(2026, 3, 10)


@pytest.fixture
def harness(create_review_harness, database_url):
    harness = create_review_harness('[schedule]\ntimezone = "Asia/Tokyo"', database_url=database_url)
    harness.now = datetime(2026, 3, 9, 23, tzinfo=UTC)  # 08:00 on TODAY in Tokyo.
    return harness


def test_arrivals_page_lists_only_today_without_diagnosis_and_times_out(harness):
    harness.add_case(identifier="WRONG-CLOCK", study_date=date(2000, 1, 1))
    harness.update_row(1, Photograph, arrived_at=harness.now)
    harness.add_case(identifier="YESTERDAY", study_date=date(2026, 3, 9))
    diseased_summary = create_result_summary(flagged=True, reasons=[Reason.FINDINGS], referral_score=0.99)
    harness.add_case(summary=diseased_summary, identifier="SAME", study_date=TODAY)
    harness.add_case(None, identifier="SAME", study_date=TODAY)
    client = harness.create_client("pho")

    assert client.get("/").headers["location"] == "/arrivals"
    page_text = client.get("/arrivals").text
    healthy, diseased, other = re.findall(r"<article.*?</article>", re.sub(r"ACC\d+", "", page_text), re.DOTALL)
    assert healthy == diseased and "Both eyes complete." in healthy and "WRONG-CLOCK" in other

    url = f"/arrivals/studies?version={re.search(r'data-version=.([\d-]+)', page_text)[1]}"
    status_codes = []
    for minutes in (0, 10, 10):
        harness.advance_clock(minutes=minutes)
        status_codes.append(client.get(url, headers={"X-Background-Request": "1"}).status_code)
    assert status_codes == [204, 200, 401]
    audited_ids = harness.fetch_rows(select(AuditLogEntry.case_id).filter_by(action="saw in the arrivals"))
    assert sorted(audited_ids) == [(1,), (3,), (4,)]
