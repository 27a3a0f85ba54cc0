"""An object above the file size limit fails with that cause on each PACS path, and the others are analysed."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydicom import uid

from daemon.demo.synthetic_studies import encode_jpeg
from daemon.errors import PacsRequestError, UnreadableError
from daemon.ingest import parsing
from daemon.pacs.dicomweb_client import DicomWebClient
from daemon.settings.pacs import PacsSettings
from storage.domain.dicom_entities import InstanceReference
from storage.domain.states import PhotographState
from storage.repositories.statistics import count_status_messages
from tests.support.encodings import RETINA, create_photograph

MULTIPART_TYPE = 'multipart/related; type="application/dicom"; boundary="b:1"'
PART = b"--b:1\r\nContent-Type: application/dicom\r\n\r\n%s\r\n"


@pytest.fixture(autouse=True)
def lower_limit(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_FILE_BYTES", 2_000_000)


def retrieve_from_stub(content_type, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with DicomWebClient(
            PacsSettings(name="main", retries=0, url=f"http://127.0.0.1:{server.server_port}")
        ) as client:
            return client.retrieve_instance(InstanceReference("1.1", "1.2", "1.3", ""))


@pytest.mark.parametrize(
    ("content_type", "template"),
    [
        (MULTIPART_TYPE, PART + b"--b:1--\r\n"),
        (MULTIPART_TYPE, b"\r\n" + PART + b"--b:1--"),
        ("application/dicom", b"%s"),
    ],
)
def test_retrieve_instance_wado_rs_returns_file_without_parsing_it(content_type, template):
    content = b"any\r\n\r\nbytes\r\n"
    assert retrieve_from_stub(content_type, template % content) == content


@pytest.mark.parametrize(
    ("content_type", "body", "expected_error", "expected_message"),
    [
        (MULTIPART_TYPE, PART % bytes(3_000_000), UnreadableError, "limit of 2 MB"),
        (MULTIPART_TYPE, PART % b"truncated", PacsRequestError, "malformed"),
        (MULTIPART_TYPE, PART % b"one" + PART % b"two" + b"--b:1--", UnreadableError, "different instances"),
        ("text/html", b"<html>", PacsRequestError, "malformed"),
    ],
    ids=["oversized", "truncated", "two instances", "not DICOM"],
)
def test_retrieve_instance_invalid_wado_rs_response_raises(content_type, body, expected_error, expected_message):
    with pytest.raises(expected_error, match=expected_message):
        retrieve_from_stub(content_type, body)


def test_run_c_get_of_oversized_instance_fails_only_that_photograph(batch_harness, faulty_pacs):
    oversized = create_photograph([bytes(3 * 1500 * 1500)], uid.ExplicitVRLittleEndian, (1500, 1500))
    faulty_pacs.add_instances([oversized, create_photograph([encode_jpeg(RETINA)])])

    assert batch_harness.run_batch().errors == []

    assert batch_harness.count_photographs() == {"delivered": 1, "failed": 1}
    assert "limit of 2 MB" in str(batch_harness.read_repository(count_status_messages, PhotographState.FAILED))
    assert len(list(batch_harness.archive.root.rglob("source.dcm"))) == 1
