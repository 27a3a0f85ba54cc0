"""HTTP responses that Orthanc's DICOMweb plugin cannot be configured to send."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydicom import uid

from daemon.errors import (
    FundusdError,
    PacsTransientError,
    PacsUnavailableError,
    PacsUnreachableError,
    PacsUnsupportedError,
)
from daemon.pacs.dicomweb_client import DicomWebClient
from daemon.settings.pacs import PacsSettings
from storage.domain.dicom_entities import InstanceReference
from tests.support.orthanc import find_free_port


class StubHandler(BaseHTTPRequestHandler):
    """Appends (headers, body) to the server's `requests`, and sends its `response` of (status, headers)."""

    def do_GET(self):
        self.server.requests.append((self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))))
        status, headers = self.server.response
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def https_server(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificates[1].values())
    with HTTPServer(("127.0.0.1", 0), StubHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.response = (204, {})
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture
def create_client(https_server, certificates, request):
    def create_dicomweb_client(**overrides):
        defaults = {"url": f"https://127.0.0.1:{https_server.server_port}/web", "ca": certificates[1]["certificate"]}
        client = DicomWebClient(PacsSettings(name="main", retries=0, **defaults | overrides))
        request.addfinalizer(client.close)
        return client

    return create_dicomweb_client


def test_dicomweb_client_untrusted_certificate_sends_no_token(https_server, create_client, certificates, tmp_path):
    token_path = tmp_path / "token"
    token_path.write_text("abc\n")

    for ca_path in (certificates[2]["certificate"], None):
        with pytest.raises(PacsUnavailableError, match="cannot be trusted"):
            create_client(token=token_path, ca=ca_path).find_patient_studies("1")
    assert create_client(token=token_path).find_patient_studies("1") == []

    assert [headers["Authorization"] for headers, _ in https_server.requests] == ["Bearer abc"]


@pytest.mark.parametrize(
    ("response", "expected_error", "expected_message"),
    [
        ((302, {"Location": "/other"}), PacsUnavailableError, "redirects"),
        ((403, {}), PacsUnavailableError, "Check its token"),
        ((503, {}), PacsTransientError, "HTTP 503"),
        ((200, {"Content-Length": 99}), PacsTransientError, "aborted"),
    ],
)
def test_find_patient_studies_http_failure_raises_without_patient_id(
    https_server, create_client, response, expected_error, expected_message
):
    https_server.response = response

    with pytest.raises(expected_error, match=expected_message) as exception_info:
        create_client().find_patient_studies("SECRET-ID")

    assert "SECRET-ID" not in str(exception_info.value)
    assert len(https_server.requests) == 1


def test_retrieve_instance_closed_port_raises_unreachable(create_client):
    client = create_client(url=f"https://127.0.0.1:{find_free_port()}/web")
    with pytest.raises(PacsUnreachableError, match="cannot be reached"):
        client.retrieve_instance(InstanceReference("1.2", "1.3", "1.4", ""))


def test_store_instance_compressed_syntax_refused_retries_uncompressed(https_server, create_client, make_study):
    https_server.response = (415, {})

    with pytest.raises(PacsUnsupportedError):
        create_client().store_instance(make_study()[0])

    assert [uid.JPEGBaseline8Bit.encode() in body for _, body in https_server.requests] == [True, False]


def test_has_instance_404_for_every_url_raises_instead_of_reporting_deletion(https_server, create_client):
    instance = InstanceReference("1.1", "1.2", "1.3", uid.OphthalmicPhotography8BitImageStorage)
    assert not create_client().has_instance(instance)
    https_server.response = (404, {})
    with pytest.raises(FundusdError, match="404"):
        create_client().has_instance(instance)
