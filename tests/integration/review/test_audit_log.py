import html
import io
import re
from datetime import UTC, datetime

import openpyxl
from sqlalchemy import select

from storage.maintenance.erasure import erase_patient, find_case_records
from storage.models.auth import AuditLogEntry, LoginSession
from storage.models.screening import Case
from tests.support.review import PASSWORD, ROUTINE_VERDICT


def search_entries(client, **fields):
    """Return the account and the action of each listed entry."""
    page = client.submit_form("/audit", **fields)
    assert page.status_code == 200
    return re.findall(r"<td>([^<]*)</td><td>(?:testclient)?</td><td>([^<]+)</td>\n", page.text)


def test_audit_search_with_category_date_or_full_name_filters_entries(create_review_harness, database_url):
    harness = create_review_harness('[schedule]\ntimezone = "Asia/Tokyo"', database_url=database_url)
    harness.now = datetime(2026, 3, 9, 23, tzinfo=UTC)  # 08:00 on 10 March in Tokyo.
    case_id = harness.add_case(name="Target^One", identifier="007")
    harness.create_client("ann").submit_verdict(case_id, ROUTINE_VERDICT)
    harness.advance_clock(days=1)
    harness.create_client("ben").get(f"/api/cases/{case_id}")
    auditor = harness.create_client("aud")
    verdict_entry = ("ann", "gave verdict 1 (first reading)")

    assert search_entries(auditor, patient="target", category="verdicts") == [verdict_entry]
    assert search_entries(auditor, who="Reviewer BEN") == [("ben", "read through the API"), ("ben", "logged in")]
    assert search_entries(auditor, category="logins", **{"from": "2026-03-10", "until": "2026-03-10"}) == [
        ("ann", "logged in")
    ]
    assert search_entries(auditor, **{"from": "", "until": "2026-03-09"}) == []

    page = auditor.submit_form("/audit", patient="target", category="verdicts")
    export_url = html.unescape(re.search(r'href="(/audit/entries[^"]+)"', page.text)[1])
    _, *rows = openpyxl.load_workbook(io.BytesIO(auditor.get(export_url).content)).active.values
    assert rows == [
        (
            "2026-03-10 08:00:00+09:00",
            "Reviewer ANN",
            "ann",
            "testclient",
            verdict_entry[1],
            "Target, One",
            "007",
            "ACC001",
        )
    ]
    assert search_entries(auditor, patient="target", category="exports") == [("aud", "exported the audit log")]
    assert harness.create_client("aud").get(export_url).status_code == 422


def test_audit_log_after_revoked_token_lockout_and_erasure_has_each_once(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    harness.add_case()
    administrator = harness.create_client("adm")
    secret = re.search(r"shown again: ([\w-]+)", administrator.submit_form("/accounts/tokens/add", name="recall").text)[
        1
    ]
    administrator.submit_form("/accounts/tokens/revoke", name="recall")
    client = harness.create_client()
    for token in (secret, secret, "never-issued"):
        assert client.get("/api/cases", headers={"authorization": f"Bearer {token}"}).status_code == 401
    assert [client.log_in("ann", "wrong").status_code for _ in range(7)] == [401] * 5 + [429] * 2
    erase_patient(
        harness.database, find_case_records(harness.database, *harness.fetch_column(Case.id)), "Pat", "A request."
    )

    entries = search_entries(harness.create_client("aud"))
    for expected in (
        ("token:recall", "was refused for a revoked or unknown token"),
        ("token:(unknown)", "was refused for a revoked or unknown token"),
        ("ann", "tried to log in during a lockout"),
        ("console:pat", "erased a patient"),
    ):
        assert entries.count(expected) == 1, expected


def test_password_change_on_success_is_not_logged_as_login(review_harness):
    new_password = "another long password"
    review_harness.create_client("ann").submit_form("/password", old=PASSWORD, new=new_password, again=new_password)

    assert review_harness.fetch_column(AuditLogEntry.action) == ["logged in", "changed their password"]
    assert review_harness.fetch_rows(select(LoginSession.id)) == []
