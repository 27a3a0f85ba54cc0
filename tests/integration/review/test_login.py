import pytest
from sqlalchemy import select

from storage.models.auth import Account, AuditLogEntry
from tests.support.review import ROLE_BY_USERNAME


def test_session_after_idle_timeout_or_twelve_hours_expires(review_harness):
    idle_client = review_harness.create_client("ann")
    active_client = review_harness.create_client("ben")
    review_harness.advance_clock(minutes=14)
    assert active_client.submit_form("/alive").status_code == 204
    assert idle_client.get("/login/state").json()["name"] == "ann"
    review_harness.advance_clock(minutes=2)
    assert (idle_client.get("/queue").status_code, active_client.get("/queue").status_code) == (401, 200)

    status_codes = []
    for _ in range(51):
        review_harness.advance_clock(minutes=14)
        status_codes.append(active_client.submit_form("/alive").status_code)
    assert status_codes == [204] * 50 + [401]


def test_session_cookie_is_rotated_on_login_and_invalidated_on_logout(review_harness):
    client = review_harness.create_client()
    client.get("/login")
    anonymous_cookie = client.cookies["fundusd"]
    set_cookie_header = client.log_in("Ann ").headers["set-cookie"].lower()
    same_session_client = review_harness.create_client(cookies={"fundusd": client.cookies["fundusd"]})

    assert client.cookies["fundusd"] != anonymous_cookie
    assert "httponly" in set_cookie_header and "samesite=strict" in set_cookie_header
    assert same_session_client.get("/queue").status_code == 200
    client.submit_form("/logout")
    assert same_session_client.get("/queue").status_code == 401


def test_login_after_five_failures_locks_username_for_fifteen_minutes(review_harness):
    client = review_harness.create_client()
    assert [client.log_in("ann", "wrong").status_code for _ in range(6)] == [401] * 5 + [429]
    assert client.log_in("ann").status_code == 429
    assert client.log_in("ben").status_code == 303
    review_harness.advance_clock(minutes=16)
    assert client.log_in("ann").status_code == 303


def test_login_after_thirty_failures_from_one_address_blocks_that_address(review_harness):
    client = review_harness.create_client()
    for username in [*ROLE_BY_USERNAME][:5] * 5:
        client.log_in(username, "wrong")
    review_harness.update_row(1, Account, name="sixth")
    review_harness.update_row(2, Account, name="seventh")
    assert [client.log_in("sixth", "wrong").status_code for _ in range(5)] == [401] * 5

    assert client.log_in("seventh").status_code == 429
    assert review_harness.create_client(client=("192.0.2.9", 1)).log_in("seventh").status_code == 303


def test_login_with_password_in_username_field_does_not_store_it(review_harness):
    assert "wrong" in review_harness.create_client().log_in("mysecretpassword", "").text
    audit_entries = review_harness.fetch_rows(select(AuditLogEntry.actor, AuditLogEntry.action))
    assert audit_entries == [("(unknown)", "failed to log in")]


@pytest.mark.parametrize("external_url", ["//example.org", "https://example.org", "/\\example.org"])
def test_login_with_external_next_url_redirects_to_root(review_harness, external_url):
    assert review_harness.create_client().log_in("ann", next=external_url).headers["location"] == "/"
    assert review_harness.create_client().log_in("ann", next="/cases/7").headers["location"] == "/cases/7"
