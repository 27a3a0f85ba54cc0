import re

from sqlalchemy import select
from typer.testing import CliRunner

from daemon.cli import app
from daemon.demo.runner import create_demo_account
from storage.models.auth import Account, AuditLogEntry
from storage.repositories.auth.api_tokens import find_token_name
from tests.support.review import PASSWORD

NEW_PASSWORD = "another long password"


def test_account_changes_by_administrator_apply_to_open_sessions(review_harness):
    administrator, ann, ben, cat = map(review_harness.create_client, ("adm", "ann", "ben", "cat"))
    administrator.submit_form("/accounts/disable", name="ann")
    administrator.submit_form("/accounts/roles", name="ben", roles=["auditor"])
    administrator.submit_form("/accounts/password", name="cat", password=NEW_PASSWORD)
    administrator.submit_form("/accounts/add", name="Dee", full_name="D", password=PASSWORD, roles=["reviewer"])

    assert [client.get("/queue").status_code for client in (ann, ben, cat)] == [401, 403, 401]
    assert "no access" in ann.log_in("ann").text
    assert cat.log_in("cat", NEW_PASSWORD).status_code == 303
    assert review_harness.create_client("dee").get("/queue").status_code == 200
    assert review_harness.fetch_column(Account.password_hash)[-1].startswith("$argon2id$")


def test_account_change_with_self_lockout_or_short_password_is_rejected(review_harness):
    administrator = review_harness.create_client("adm")
    assert administrator.submit_form("/accounts/disable", name="ADM").status_code == 422
    assert administrator.submit_form("/accounts/roles", name="adm").status_code == 422
    html = administrator.submit_form("/accounts/password", name="ann", password="short").text
    assert "needs at least 12 characters" in html and "Add a local account" in html


def test_password_change_without_current_password_is_rejected(review_harness):
    client = review_harness.create_client("ann")
    new_password_fields = {"new": NEW_PASSWORD, "again": NEW_PASSWORD}
    assert client.submit_form("/password", old="wrong", **new_password_fields).status_code == 422
    assert client.submit_form("/password", old=PASSWORD, **new_password_fields).status_code == 303
    assert [client.log_in("ann", password).status_code for password in (PASSWORD, NEW_PASSWORD)] == [401, 303]


def test_create_demo_account_called_twice_replaces_random_password(review_harness):
    passwords = [create_demo_account(review_harness.site).split()[-1] for _ in range(2)]
    assert [review_harness.create_client().log_in("demo", password).status_code for password in passwords] == [401, 303]


def test_account_and_token_commands_create_audited_credentials(review_harness, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "pat")

    def run_command(*arguments, stdin=None):
        return CliRunner().invoke(app, [*arguments, "--config", str(review_harness.config_path)], input=stdin)

    assert run_command("accounts", "add", "dee", "--role", "auditor", stdin=f"{PASSWORD}\n").exit_code == 0
    assert "The roles are: reviewer" in str(run_command("accounts", "roles", "dee", "--role", "boss").exception)
    assert re.search(r"dee +local +auditor", run_command("accounts", "list").output)
    assert review_harness.create_client("dee").get("/audit").status_code == 200
    secret = run_command("tokens", "add", "recall").output.strip()
    with review_harness.site.store.begin_read() as unit:
        assert find_token_name(unit, secret) == "recall"
    assert re.fullmatch(r"recall +created \d{4}-\d\d-\d\d\n", run_command("tokens", "list").output)
    audit_entries = review_harness.fetch_rows(select(AuditLogEntry.actor, AuditLogEntry.action))
    assert ("console:pat", "added account dee as auditor") in audit_entries


def test_full_name_change_by_administrator_applies_and_is_audited(review_harness):
    review_harness.create_client("adm").submit_form("/accounts/name", name="ann", full_name=" Dr  Ann Ó Sé ")

    assert "Dr Ann Ó Sé" in review_harness.create_client("ann").get("/queue").text
    expected_action = "changed the full name of ann from Reviewer ANN to Dr Ann Ó Sé"
    assert expected_action in review_harness.fetch_column(AuditLogEntry.action)


def test_add_account_form_when_rejected_keeps_values_except_password(review_harness):
    fields = {"name": "dee dee", "full_name": 'Dee "D"', "password": PASSWORD, "roles": ["auditor"]}
    html = review_harness.create_client("adm").submit_form("/accounts/add", **fields).text

    form_html = html.partition("Add a local account")[2]
    assert 'value="dee dee"' in form_html and 'value="Dee &#34;D&#34;"' in form_html
    assert re.findall(r'value="(\w+)" checked', form_html) == ["auditor"]
    assert PASSWORD not in html


def test_token_form_submitted_twice_or_reloaded_shows_same_token_to_that_session(review_harness):
    client = review_harness.create_client("adm")
    nonce = re.search(r'name="nonce" value="(\w+)"', client.get("/accounts").text)[1]
    pages = [client.submit_form("/accounts/tokens/add", name="recall", nonce=nonce) for _ in range(2)]
    pages.append(client.get(pages[0].url))

    (secret,) = {re.search(r"shown again: ([\w-]+)", page.text)[1] for page in pages}
    assert secret not in review_harness.create_client("adm").get(pages[0].url).text
    assert client.submit_form("/accounts/tokens/add", name="recall", nonce="other").status_code == 422
