"""Send a run summary or an alert by email and to a webhook."""

import smtplib
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

import httpx
from pydantic import HttpUrl
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from daemon.errors import FundusdError
from daemon.monitoring.run_summary import RunSummary
from daemon.network.tls import create_client_context, describe_tls_error
from daemon.settings.monitoring import MailSettings, MonitoringSettings, WebhookSettings

TIMEOUT_SECONDS = 20
MIN_SMTP_ERROR_CODE = 400
DEFAULT_PORT_BY_MAIL_SECURITY = {"starttls": 587, "tls": 465, "none": 25}
RETRY_POLICY = Retrying(
    retry=retry_if_exception_type(
        (ConnectionError, TimeoutError, smtplib.SMTPServerDisconnected, httpx.TransportError)
    ),
    stop=stop_after_attempt(3),
    wait=wait_exponential(0.5),
    reraise=True,
)


def send_run_summary(summary: RunSummary, monitoring_settings: MonitoringSettings) -> list[str]:
    return send_notification(summary, monitoring_settings, "summary")


def send_notification(summary: RunSummary, monitoring_settings: MonitoringSettings, label: str) -> list[str]:
    """Send `summary` through each configured channel. Return an error message, naming `label`, for each that failed."""
    error_messages = []
    if mail_settings := monitoring_settings.mail:
        try:
            RETRY_POLICY(_send_email, summary, mail_settings)
        except (OSError, UnicodeError, FundusdError) as error:
            cause = _describe_error(error)
            error_messages.append(
                f"The {label} was not mailed through {mail_settings.host}. Check monitoring.mail. {cause}"
            )
    if webhook_settings := monitoring_settings.webhook:
        try:
            RETRY_POLICY(_post_to_webhook, summary, webhook_settings)
        except (OSError, FundusdError, httpx.ConnectError, httpx.TimeoutException) as error:
            cause = _describe_error(error)
            error_messages.append(f"The {label} did not reach the webhook. Check monitoring.webhook. {cause}")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            # The messages of these exceptions quote the URL or the token, so only the type is reported.
            error_messages.append(
                f"The {label} did not reach the webhook. Check its URL and token. {type(error).__name__}."
            )
    return error_messages


def check_mail_server(mail_settings: MailSettings) -> None:
    """Log in and have the sender and each recipient accepted, without sending a message."""
    try:
        with _open_smtp_session(mail_settings, socket.gethostname()) as smtp_client:
            smtp_client.ehlo_or_helo_if_needed()
            replies = {f"sender {mail_settings.sender}": smtp_client.mail(mail_settings.sender)}
            replies |= {f"recipient {address}": smtp_client.rcpt(address) for address in mail_settings.to}
    except (OSError, UnicodeError) as error:
        raise FundusdError(
            f"{mail_settings.host} cannot be used. Check monitoring.mail. {_describe_error(error)}"
        ) from error
    for subject, (reply_code, _) in replies.items():
        if reply_code >= MIN_SMTP_ERROR_CODE:
            raise FundusdError(f"{mail_settings.host} refused the {subject} ({reply_code}). Check monitoring.mail.")


def check_webhook_server(webhook_settings: WebhookSettings) -> None:
    """Read the secrets, connect and verify the certificate, without sending a request."""
    if webhook_settings.token:
        webhook_settings.token.read_secret()
    try:
        url = HttpUrl(_get_webhook_url(webhook_settings))
    except ValueError:  # The cause quotes the URL.
        raise FundusdError("The file at monitoring.webhook.secret_url does not hold an http or https URL.") from None
    host = (url.host or "").strip("[]")
    try:
        with socket.create_connection((host, url.port), TIMEOUT_SECONDS) as connection:
            if url.scheme == "https":
                create_client_context(webhook_settings.ca).wrap_socket(connection, server_hostname=host).close()
    except OSError as error:
        raise FundusdError(f"It cannot be reached. Check monitoring.webhook. {_describe_error(error)}") from error


def _describe_error(error: Exception) -> str:
    tls_description = describe_tls_error(error)
    return f"The server {tls_description}" if tls_description else str(error)


def _send_email(summary: RunSummary, mail_settings: MailSettings) -> None:
    message = EmailMessage()
    message["From"] = mail_settings.sender
    message["To"] = ", ".join(mail_settings.to)
    message["Subject"] = summary.title
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=summary.host)
    message.set_content(summary.text)
    with _open_smtp_session(mail_settings, summary.host) as smtp_client:
        if refused_recipients := smtp_client.send_message(message):
            raise FundusdError(f"The server refused these recipients: {', '.join(refused_recipients)}.")


@contextmanager
def _open_smtp_session(mail_settings: MailSettings, local_host: str) -> Iterator[smtplib.SMTP]:
    port = mail_settings.port or DEFAULT_PORT_BY_MAIL_SECURITY[mail_settings.security]
    tls_context = create_client_context(mail_settings.ca)
    with (
        smtplib.SMTP_SSL(mail_settings.host, port, local_host, timeout=TIMEOUT_SECONDS, context=tls_context)
        if mail_settings.security == "tls"
        else smtplib.SMTP(mail_settings.host, port, local_host, TIMEOUT_SECONDS)
    ) as smtp_client:
        if mail_settings.security == "starttls":
            smtp_client.starttls(context=tls_context)
        if mail_settings.user and mail_settings.password:
            smtp_client.login(mail_settings.user, mail_settings.password.read_secret())
        yield smtp_client


def _get_webhook_url(webhook_settings: WebhookSettings) -> str:
    return webhook_settings.secret_url.read_secret() if webhook_settings.secret_url else str(webhook_settings.url)


def _post_to_webhook(summary: RunSummary, webhook_settings: WebhookSettings) -> None:
    token = webhook_settings.token
    response = httpx.post(
        _get_webhook_url(webhook_settings),
        json={
            "title": summary.title,
            "text": summary.text,
            "host": summary.host,
            "warnings": summary.warnings,
            "lines": summary.lines,
            "counts": summary.counts,
        },
        headers={"Authorization": f"Bearer {token.read_secret()}"} if token else {},
        verify=create_client_context(webhook_settings.ca),
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    )
    if not response.is_success:
        raise FundusdError(f"The server answered {response.status_code}.")
