"""`fundusd check` covers each configured server. The model's check is tested with the batch commands."""

import pytest

from daemon.service import preflight
from tests.support.orthanc import find_free_port


@pytest.fixture
def run_checks(batch_harness, monkeypatch):
    """Return a function that adds settings sections, and returns the first result of each subject."""
    monkeypatch.setattr(preflight, "_check_model", lambda _: iter(()))
    monkeypatch.setattr("daemon.compute.dask_executor.CONNECT_TIMEOUT_SECONDS", 0.1)

    def run_with_sections(**sections):
        batch_harness.update_settings(**{"review": {"port": find_free_port()}} | sections)
        return {result.subject: result for result in reversed(list(preflight.run_checks(batch_harness.settings)))}

    return run_with_sections


def build_mail_section(port):
    return {"host": "127.0.0.1", "port": port, "security": "none", "sender": "a@example.org", "to": ["b@example.org"]}


def test_check_running_mail_server_and_webhook_pass_and_receive_nothing(run_checks, start_mail_server, webhook):
    mail_server = start_mail_server()
    results = run_checks(monitoring={"mail": build_mail_section(mail_server.port), "webhook": {"url": webhook.url}})
    assert [results[subject].status for subject in ("mail", "webhook", "review site")] == ["ok"] * 3
    assert mail_server.handler.empty()
    assert webhook.requests.empty()


def test_check_stopped_servers_and_missing_certificate_each_fail(run_checks, tmp_path):
    port = find_free_port()
    ldap_section = {"url": f"ldap://127.0.0.1:{port}", "base": "o=a", "reviewer_group": "cn=b"}
    results = run_checks(
        compute={"scheduler": f"tcp://127.0.0.1:{port}"},
        review={"ldap": ldap_section, "certificate": tmp_path / "a.pem", "key": tmp_path / "a.key"},
        monitoring={"mail": build_mail_section(port), "webhook": {"url": f"http://127.0.0.1:{port}/secret"}},
    )
    failed_subjects = {subject for subject, result in results.items() if result.status == "FAIL"}
    assert failed_subjects - {"disk"} == {"Dask cluster", "review site", "LDAP", "mail", "webhook"}
    assert "secret" not in results["webhook"].message
