import pytest

from daemon.context import open_site
from daemon.errors import FundusdError, SettingsError
from daemon.service.lifecycle import run_post_batch_tasks


def build_mail_settings(port, security, extra_settings=""):
    return (
        f"[monitoring.mail]\nhost = '127.0.0.1'\nport = {port}\nsecurity = '{security}'\n"
        f"sender = 'f@example.org'\nto = ['a@example.org', 'b@example.org']\n{extra_settings}\n"
    )


@pytest.mark.parametrize("security", ["starttls", "tls"])
def test_mail_with_tls_requires_trusted_certificate_and_valid_password(
    sqlite_site, start_mail_server, security, tmp_path
):
    server = start_mail_server(security)
    login_settings = "user = 'fundusd'\npassword = '../password'\n"
    (tmp_path / "password").write_text("sesame\n")
    sqlite_site.configure(extra_settings=build_mail_settings(server.port, security, login_settings))
    with pytest.raises(FundusdError, match="cannot be trusted: self-signed certificate"):
        sqlite_site.run_command("summary", "--send")

    trusted_settings = build_mail_settings(server.port, security, login_settings + "ca = '../mail.pem'")
    sqlite_site.configure(extra_settings=trusted_settings).run_command("summary", "--send")

    message = server.handler.get_nowait()
    assert server.handler.empty()
    assert message["To"] == "a@example.org, b@example.org"
    assert "analysed 3 photographs" in message.get_content()
    (tmp_path / "password").write_text("wrong")
    with pytest.raises(FundusdError, match="535"):
        sqlite_site.run_command("summary", "--send")


def test_mail_settings_with_password_and_no_tls_are_rejected(create_empty_site):
    mail_settings = build_mail_settings(25, "none", "user = 'f'\npassword = 'file'")
    with pytest.raises(SettingsError, match="in the clear"):
        create_empty_site().configure(extra_settings=mail_settings).run_command("summary")


def test_webhook_after_mail_failure_is_called_and_error_omits_its_url(sqlite_site, webhook, start_mail_server):
    (sqlite_site.directory / "url").write_text(f"{webhook.url}/sesame")
    (sqlite_site.directory / "token").write_text("abc")
    webhook_settings = "[monitoring.webhook]\nsecret_url = 'url'\ntoken = 'token'"
    sqlite_site.configure(extra_settings=build_mail_settings(start_mail_server().port, "starttls", webhook_settings))
    webhook.status_code = 500
    with pytest.raises(FundusdError, match=r"(?s)not mailed.*answered 500") as error_info:
        sqlite_site.run_command("summary", "--send")
    headers, body = webhook.requests.get_nowait()
    assert headers["Authorization"] == "Bearer abc"
    assert (body["counts"]["analysed"], body["counts"]["skipped"], body["counts"]["queue"]) == (3, 1, 1)
    assert "sesame" not in str(error_info.value)


def test_notification_in_warnings_only_mode_is_sent_only_with_warning(create_empty_site, webhook, disk_usage):
    monitoring_settings = f"[monitoring]\nonly_when_wrong = true\nwebhook.url = '{webhook.url}'"
    with open_site(create_empty_site().configure(extra_settings=monitoring_settings).settings) as context:
        run_post_batch_tasks(context)
        assert webhook.requests.empty()
        disk_usage.free = 40e9
        run_post_batch_tasks(context)
    _, body = webhook.requests.get_nowait()
    assert body["warnings"] == ["The archive's disk is 96% full."]
