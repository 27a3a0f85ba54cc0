"""Every client applies the same TLS policy."""

import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from daemon.errors import FundusdError, SettingsError
from daemon.monitoring.notifications import send_run_summary
from daemon.network.tls import create_client_context
from daemon.pacs.dicomweb_client import DicomWebClient
from daemon.review.auth.ldap import authenticate_ldap_user
from daemon.settings.monitoring import MonitoringSettings
from daemon.settings.pacs import PacsSettings
from daemon.settings.review import LdapSettings

SUMMARY = SimpleNamespace(title="title", text="text", host="host", warnings=[], lines=[], counts={})
NEW_CERTIFICATE = "req -x509 -config /dev/null -newkey ed25519 -nodes"
IS_CA = "-addext basicConstraints=critical,CA:TRUE"
OPENSSL_COMMANDS = (
    f"{NEW_CERTIFICATE} -subj /CN=root {IS_CA} -keyout root.key -out root.pem",
    f"{NEW_CERTIFICATE} -subj /CN=other {IS_CA} -keyout other.key -out other.pem",
    f"{NEW_CERTIFICATE} -subj /CN=issuer {IS_CA} -CA root.pem -CAkey root.key -keyout issuer.key -out issuer.pem",
    f"{NEW_CERTIFICATE} -subj /CN=server -addext subjectAltName=IP:127.0.0.1 -CA issuer.pem -CAkey issuer.key "
    "-keyout server.key -out server.pem",
    "x509 -in root.pem -outform der -out root.cer",
)


class HandshakeHandler(socketserver.BaseRequestHandler):
    """Completes the TLS handshake, records it, and closes the connection."""

    def handle(self):
        with suppress(OSError), self.server.context.wrap_socket(self.request, server_side=True):
            self.server.handshake_completed.set()


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    """No certificate has a keyUsage extension."""
    directory = tmp_path_factory.mktemp("certificates")
    for command in OPENSSL_COMMANDS:
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)
    (directory / "chain.pem").write_text(
        (directory / "server.pem").read_text() + (directory / "issuer.pem").read_text()
    )
    return directory


@pytest.fixture
def server(certificate_directory, monkeypatch):
    monkeypatch.setattr("daemon.monitoring.notifications.RETRY_POLICY.sleep", lambda _: None)
    with socketserver.TCPServer(("127.0.0.1", 0), HandshakeHandler) as server:
        server.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.context.load_cert_chain(certificate_directory / "chain.pem", certificate_directory / "server.key")
        server.handshake_completed = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get_client_error(protocol, host, port, ca_path):
    """Connect with the client of `protocol`, and return its error message."""
    if protocol == "mail":
        mail = {"host": host, "port": port, "security": "tls", "ca": ca_path, "sender": "a@b", "to": ["c@d"]}
        return send_run_summary(SUMMARY, MonitoringSettings(mail=mail))[0]
    if protocol == "webhook":
        webhook = {"url": f"https://{host}:{port}", "ca": ca_path}
        return send_run_summary(SUMMARY, MonitoringSettings(webhook=webhook))[0]
    with pytest.raises(FundusdError) as error_info:
        if protocol == "ldap":
            settings = LdapSettings(
                url=f"ldaps://{host}:{port}", base="o=a", reviewer_group="b", ca_certificate=ca_path
            )
            authenticate_ldap_user(settings, "name", "password")
        else:
            with DicomWebClient(PacsSettings(name="a", url=f"https://{host}:{port}", ca=ca_path, retries=0)) as client:
                client.find_patient_studies("1")
    return str(error_info.value)


@pytest.mark.parametrize("protocol", ["dicomweb", "ldap", "mail", "webhook"])
class TestClients:
    @pytest.mark.parametrize("ca_name", ["root.pem", "root.cer", "issuer.pem"])
    def test_client_ca_without_key_usage_completes_handshake(self, server, certificate_directory, protocol, ca_name):
        message = get_client_error(protocol, *server.server_address, certificate_directory / ca_name)
        assert server.handshake_completed.wait(10)
        assert "cannot be trusted" not in message

    @pytest.mark.parametrize(
        ("host", "ca_name", "expected_remedy"),
        [("127.0.0.1", "other.pem", "authority that issued it"), ("localhost", "root.pem", "Use a host name")],
    )
    def test_client_unverified_certificate_reports_remedy(
        self, server, certificate_directory, protocol, host, ca_name, expected_remedy
    ):
        message = get_client_error(protocol, host, server.server_address[1], certificate_directory / ca_name)
        assert expected_remedy in message
        assert not server.handshake_completed.is_set()


@pytest.mark.parametrize("ca_name", ["missing.pem", "root.key"])
def test_create_client_context_unusable_ca_file_names_file(certificate_directory, ca_name):
    with pytest.raises(SettingsError, match=f"{ca_name} cannot be used for TLS"):
        create_client_context(certificate_directory / ca_name)
