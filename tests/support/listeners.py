"""An SMTP server and a webhook receiver on the loopback interface, which record what they receive."""

import email
import email.policy
import json
import queue
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.orthanc import find_free_port

CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mail -addext subjectAltName=IP:127.0.0.1 "
    "-keyout mail.key -out mail.pem"
)


class Mailbox(queue.Queue):
    async def handle_DATA(self, server, session, envelope):
        self.put(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


def check_mail_password(_server, _session, _envelope, _mechanism, credentials):
    return AuthResult(success=credentials.password == b"sesame", handled=False)


@pytest.fixture
def start_mail_server(tmp_path, request):
    """With TLS, the server presents the certificate `tmp_path / "mail.pem"` and accepts the password "sesame"."""

    def start_server(security="none"):
        options = {}
        if security != "none":
            subprocess.run(CERTIFICATE_COMMAND.split(), cwd=tmp_path, check=True)
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(tmp_path / "mail.pem", tmp_path / "mail.key")
            options = {
                "ssl_context" if security == "tls" else "tls_context": context,
                "authenticator": check_mail_password,
                "auth_required": security == "starttls",
                "auth_require_tls": security == "starttls",
            }
        server = Controller(
            Mailbox(), "127.0.0.1", find_free_port(), ready_timeout=60, server_hostname="mail", **options
        )
        server.start()
        request.addfinalizer(server.stop)
        return server

    return start_server


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.put((self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.send_response(self.server.status_code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    """`requests` is a queue of (headers, JSON body), and `status_code` is the response."""
    with HTTPServer(("127.0.0.1", 0), _WebhookHandler) as server:
        server.requests = queue.Queue()
        server.status_code = 200
        server.url = f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()
