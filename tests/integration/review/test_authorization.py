import re
import subprocess
import sys

import pytest
from fastapi import APIRouter
from sqlalchemy import select

from daemon.review.app import create_app
from daemon.review.routes import ROUTERS
from storage.models.auth import AuditLogEntry
from storage.models.review import Verdict
from tests.support.review import PASSWORD, ROLE_BY_USERNAME, ROUTINE_VERDICT, ReviewClient

PUBLIC_PATHS = {"/login", "/login/state"}
API_SEARCH_PATH = "/api/cases/search"
"""A read-only POST with a JSON body, which therefore takes no CSRF token."""
ANY_ROLE_PATHS = {"/", "/alive", "/logout", "/password"}
ROLE_BY_PATH_PREFIX = {"accounts": "administrator", "audit": "auditor", "arrivals": "photographer"}
PATH_PARAMETERS = {"number": 1, "case_id": 1, "photograph_id": 1, "size": "full", "key": "0", "name": "referrals"}
PROTECTED_ROUTES = [
    (method, route.path.format(**PATH_PARAMETERS))
    for router in ROUTERS
    for route in router.routes
    for method in route.methods
    if route.path not in PUBLIC_PATHS
]


def send_request(client, method, path):
    if path == API_SEARCH_PATH:
        return client.post(path, json={})
    return client.get(path) if method == "GET" else client.submit_form(path, term="Secret", **ROUTINE_VERDICT)


def test_protected_routes_without_login_return_401(review_harness):
    review_harness.add_case(name="Secret^Name")
    client = review_harness.create_client()

    assert len(PROTECTED_ROUTES) > 30
    for method, path in PROTECTED_ROUTES:
        response = send_request(client, method, path)
        assert (path, response.status_code) == (path, 401)
        assert "Secret" not in response.text
    assert client.get("/cases/1", headers={"accept": "text/html"}).headers["location"] == "/login?next=%2Fcases%2F1"
    assert {client.get(path).status_code for path in ("/docs", "/redoc", "/openapi.json")} == {404}


@pytest.mark.parametrize("username", ["ann", "adm", "aud", "pho"])
def test_protected_routes_without_required_role_return_403(review_harness, username):
    review_harness.add_case(name="Secret^Name")
    client = review_harness.create_client(username)

    for method, path in PROTECTED_ROUTES:
        if path not in ANY_ROLE_PATHS:
            response = send_request(client, method, path)
            is_allowed = ROLE_BY_PATH_PREFIX.get(path.split("/")[1], "reviewer") == ROLE_BY_USERNAME[username]
            assert response.status_code in ((200, 303, 404, 422) if is_allowed else (403,)), path
            assert is_allowed or "Secret" not in response.text
            assert response.headers["cache-control"] == "no-store"


def test_post_routes_without_csrf_token_of_same_session_return_403(review_harness):
    case_id = review_harness.add_case()
    client = review_harness.create_client("ann")
    other_session_token = review_harness.create_client("ann").get("/login/state").json()["csrf"]
    fields = {"revision": client.open_case(case_id), "name": "ann", "password": PASSWORD, **ROUTINE_VERDICT}

    for path in [
        "/login",
        *(path for method, path in PROTECTED_ROUTES if method == "POST" and path != API_SEARCH_PATH),
    ]:
        for csrf_field in ({}, {"csrf": other_session_token}):
            response = client.post(path, data=fields | csrf_field)
            assert (path, response.status_code, "out of date" in response.text) == (path, 403, True)
    assert review_harness.fetch_column(Verdict.id) == []


def test_api_token_until_revoked_authorizes_only_api_routes(review_harness):
    review_harness.add_case()
    administrator = review_harness.create_client("adm")
    response = administrator.submit_form("/accounts/tokens/add", name="recall")
    secret = re.search(r"shown again: ([\w-]+)", response.text)[1]
    api_client = review_harness.create_client(headers={"authorization": f"Bearer {secret}"})

    for method, path in PROTECTED_ROUTES:
        expected_status = 200 if path.startswith("/api/") else 401
        assert (path, send_request(api_client, method, path).status_code) == (path, expected_status)
    assert ("token:recall", 1) in review_harness.fetch_rows(select(AuditLogEntry.actor, AuditLogEntry.case_id))
    administrator.submit_form("/accounts/tokens/revoke", name="recall")
    assert api_client.get("/api/cases").status_code == 401


def test_audit_search_by_patient_lists_every_view_and_verdict(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    case_id = harness.add_case(name="Target^One")
    harness.add_case(name="Other^One")
    reviewer = harness.create_client("ann")
    reviewer.get("/queue")
    for _ in range(3):
        reviewer.get("/photographs/1/preview.jpg")
    reviewer.submit_verdict(case_id, ROUTINE_VERDICT)

    html = harness.create_client("aud").submit_form("/audit", patient="target").text

    actions = re.findall(r"<td>ann</td><td>testclient</td><td>(.*?)</td>", html)
    assert actions == ["gave verdict 1 (first reading)", "opened the case", "was sent photographs", "saw in the queue"]
    assert "Other" not in html
    assert ("aud", case_id) in harness.fetch_rows(select(AuditLogEntry.actor, AuditLogEntry.case_id))


def test_request_with_oversized_body_returns_413(review_harness):
    assert review_harness.create_client().log_in("ann", "x" * 200_000).status_code == 413


def test_create_app_with_extra_router_serves_it_without_login(review_harness):
    router = APIRouter()
    router.get("/healthz")(lambda: "ok")
    assert ReviewClient(create_app(review_harness.context, [router])).get("/healthz").json() == "ok"


def test_server_module_on_import_does_not_load_torch_openvino_or_ldap3():
    code = "import sys, daemon.review.server; print({'torch', 'openvino', 'ldap3'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
