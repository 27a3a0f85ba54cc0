"""Responses that dcm4chee and the cloud archives send, from a scripted server."""

import base64
import json
import threading
import time
from datetime import date, timedelta
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest
from pydantic import ValidationError
from pydicom import uid
from pynetdicom import acse
from pynetdicom.dsutils import encode

from daemon.errors import PacsRequestError, PacsTransientError, PacsUnavailableError, PacsUnsupportedError
from daemon.ingest.header import get_instance_reference
from daemon.network.oauth import OAuthTokenSource
from daemon.pacs import create_pacs_client
from daemon.pacs.dicomweb_client import DicomWebClient
from daemon.settings.pacs import PacsSettings
from storage.dicom.common import create_dataset
from storage.domain.dicom_entities import Eye, StudyQuery
from tests.support.batch_harness import build_dimse_section

JSON_TYPE = {"Content-Type": "application/dicom+json; charset=utf-8"}
NO_MATCHES = (204, {}, "")
XML_FAILURE = (
    '<NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM"><DicomAttribute tag="00081198" vr="SQ">'
    '<Item number="1"><DicomAttribute tag="00081197" vr="US"><Value number="1">{}</Value></DicomAttribute></Item>'
    "</DicomAttribute></NativeDicomModel>"
)


class ScriptedHandler(BaseHTTPRequestHandler):
    """Sends the server's `responses` of (status, headers, body) in turn, and then repeats the last."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        responses = self.server.responses
        status, headers, content = responses.pop(0) if len(responses) > 1 else responses[0]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content.encode())}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def create_client(server, request):
    def create_dicomweb_client(**overrides):
        client = DicomWebClient(PacsSettings(**{"name": "main", "url": server.url, "retries": 0} | overrides))
        request.addfinalizer(client.close)
        return client

    return create_dicomweb_client


@pytest.fixture
def oauth_section(server, tmp_path):
    secret_path = tmp_path / "secret"
    secret_path.write_text("sesame\n")
    return {"token_url": f"{server.url}/token", "client_id": "id", "client_secret": secret_path, "scope": "dicom"}


@pytest.fixture
def sleep_durations(monkeypatch):
    durations = []
    monkeypatch.setattr("time.sleep", durations.append)
    return durations


def build_stow_failure(http_status, failure_reason):
    item = create_dataset(FailureReason=failure_reason)
    return http_status, JSON_TYPE, create_dataset(FailedSOPSequence=[item]).to_json()


def build_token_response(token):
    return 200, {"Content-Type": "application/json"}, json.dumps({"access_token": token, "expires_in": 3600})


@pytest.mark.parametrize(
    "response",
    [
        (200, {}, ""),
        (202, JSON_TYPE, "{}"),
        build_stow_failure(409, 45070),
        build_stow_failure(409, 0xA770),
        (409, {"Content-Type": "application/dicom+xml"}, XML_FAILURE.format(273)),
    ],
)
def test_stow_stored_or_already_stored_succeeds(server, create_client, create_study_photographs, response):
    server.responses = [response]
    create_client().store_instance(create_study_photographs()[0])
    [request] = server.requests
    assert request.headers["Host"] == f"127.0.0.1:{server.server_port}"


@pytest.mark.parametrize(
    ("response", "expected_error", "expected_message"),
    [
        (build_stow_failure(202, 0xA900), PacsRequestError, "0xA900"),
        ((202, {"Content-Type": "application/dicom+xml"}, XML_FAILURE.format(272)), PacsRequestError, "0x0110"),
        (build_stow_failure(409, 0xA778), PacsRequestError, "another Patient ID"),
        (build_stow_failure(409, 0x0122), PacsUnsupportedError, "does not accept"),
        (build_stow_failure(409, 0xA700), PacsTransientError, "out of resources"),
        (build_stow_failure(409, 45071), PacsTransientError, "still processing"),
        ((409, {}, "Conflict"), PacsRequestError, "0x0110"),
        ((413, {}, ""), PacsRequestError, "request size limit"),
        ((424, {}, ""), PacsTransientError, "HTTP 424"),
    ],
)
def test_stow_failure_raises_error_with_cause(
    server, create_client, create_study_photographs, response, expected_error, expected_message
):
    server.responses = [response]
    with pytest.raises(expected_error, match=expected_message) as error_info:
        create_client().store_instance(create_study_photographs()[0])
    assert error_info.type is expected_error


def test_c_store_warning_or_duplicate_succeeds_and_lasting_refusals_do_not_open_breaker(
    faulty_pacs, create_batch_harness, create_study_photographs
):
    settings = create_batch_harness(build_dimse_section(faulty_pacs)).settings
    photograph = create_study_photographs()[0]
    photograph.SOPClassUID = photograph.file_meta.MediaStorageSOPClassUID = uid.SecondaryCaptureImageStorage
    with create_pacs_client(settings.pacs[0], settings) as client:
        for status in range(0xA771, 0xA77A):
            faulty_pacs.faults["store"] = lambda _, status=status: status
            with pytest.raises(PacsRequestError, match=f"{status:04X}") as error_info:
                client.store_instance(photograph)
            assert error_info.type is PacsRequestError
        for status in (0x0111, 0xB000, 0xB123, 0xA770):
            faulty_pacs.faults["store"] = lambda _, status=status: status
            client.store_instance(photograph)


def test_qido_malformed_attributes_keep_match(server, create_client):
    match = {
        "0020000d": {"vr": "UI", "Value": "1.2.3"},
        "00100020": {"Value": ["P1"]},
        "00100010": {"vr": "PN", "Value": [{"Alphabetic": "Yamada^Taro", "Ideographic": "山田^太郎"}]},
        "00080061": {"vr": "CS", "Value": ["SR", None, "OP"]},
        "00201208": {"vr": "IS", "Value": [""]},
        "00101030": {"vr": "DS", "Value": ["heavy"]},
        "00081030": None,
    }
    server.responses = [(200, JSON_TYPE, json.dumps([match])), NO_MATCHES]
    [study] = create_client().find_patient_studies("P1")
    assert (study.uid, study.patient.name) == ("1.2.3", "Yamada^Taro=山田^太郎")
    assert {request.headers["Host"] for request in server.requests} == {f"127.0.0.1:{server.server_port}"}


@pytest.mark.parametrize("uses_date", [False, True])
def test_retry_after_delays_next_request(server, create_client, sleep_durations, uses_date):
    retry_after = formatdate(time.time() + 40, usegmt=True) if uses_date else "40"
    server.responses = [(429, {"Retry-After": retry_after}, ""), NO_MATCHES]
    assert create_client(retries=1).find_patient_studies("1") == []
    assert 20 < max(sleep_durations) <= 40


def test_retry_after_beyond_timeout_sends_no_further_request(server, create_client):
    server.responses = [(503, {"Retry-After": "3600"}, "")]
    client = create_client(retries=2)
    for _ in range(2):
        with pytest.raises(PacsUnavailableError, match="Raise timeout"):
            client.find_patient_studies("1")
    assert len(server.requests) == 1


def test_token_file_replaced_during_batch_is_read_again(server, create_client, tmp_path):
    server.responses = [NO_MATCHES]
    client = create_client(token=tmp_path / "token")
    for token in ("first", "second"):
        (tmp_path / "token").write_text(token)
        client.find_patient_studies("1")
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer first", "Bearer second"]


def test_oauth_token_is_reused_and_replaced_after_401(server, create_client, oauth_section):
    server.responses = [build_token_response("a"), NO_MATCHES, (401, {}, ""), build_token_response("b"), NO_MATCHES]
    client = create_client(oauth=oauth_section)

    assert client.find_patient_studies("1") == client.find_patient_studies("2") == []

    basic = f"Basic {base64.b64encode(b'id:sesame').decode()}"
    authorizations = [request.headers["Authorization"] for request in server.requests]
    assert authorizations == [basic, "Bearer a", "Bearer a", basic, "Bearer b"]
    assert parse_qs(server.requests[0].body.decode()) == {"grant_type": ["client_credentials"], "scope": ["dicom"]}


def test_oauth_token_near_expiry_is_renewed(server, oauth_section):
    server.responses = [build_token_response("a"), build_token_response("b")]
    settings = PacsSettings(name="main", url=server.url, oauth=oauth_section).oauth
    token_source = OAuthTokenSource(settings, None, 10, clock=iter([0, 3000, 3500]).__next__)
    assert [token_source.get_token() for _ in range(3)] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ((401, {}, '{"error": "invalid_client"}'), "invalid_client.*client_secret"),
        ((200, {}, "<html>"), "token endpoint"),
        ((302, {"Location": "/other"}, ""), "token endpoint"),
        ((503, {}, ""), "HTTP 503"),
    ],
)
def test_oauth_token_refused_error_names_setting(server, create_client, oauth_section, response, expected_message):
    server.responses = [response]
    with pytest.raises(PacsUnavailableError, match=f"oauth.token_url.*{expected_message}"):
        create_client(oauth=oauth_section).find_patient_studies("1")
    assert [request.path for request in server.requests] == ["/token"]


def test_oauth_settings_unencrypted_remote_token_url_is_rejected(oauth_section):
    with pytest.raises(ValidationError, match="token_url must look like https"):
        PacsSettings(name="a", url="https://a.invalid", oauth=oauth_section | {"token_url": "http://b.invalid/token"})


def test_find_studies_cxxx_above_match_limit_splits_query(faulty_pacs, batch_harness, create_study_photographs):
    for index in range(6):
        study_date = date.today() - timedelta(index % 2)
        faulty_pacs.add_instances(create_study_photographs(study_date, [Eye.LEFT], StudyTime=f"1{index}3000"))
    faulty_pacs.faults["find"] = lambda query: 0xC000 if len(faulty_pacs.find_matching_instances(query)) > 2 else None
    query = StudyQuery(date.today() - timedelta(3))
    with create_pacs_client(batch_harness.settings.pacs[0], batch_harness.settings) as client:
        assert len(list(client.find_studies(query))) == 6
        faulty_pacs.faults["find"] = lambda _: 0xC000
        with pytest.raises(PacsRequestError, match="refused a search"):
            list(client.find_studies(query))


def test_find_studies_http_413_splits_query(server, create_client):
    match = create_dataset(StudyInstanceUID="1.2", StudyDate=f"{date.today():%Y%m%d}").to_json()
    server.responses = [(413, {}, ""), (200, JSON_TYPE, f"[{match}]"), NO_MATCHES]
    studies = create_client().find_studies(StudyQuery(date.today() - timedelta(3)))
    assert [study.uid for study in studies] == ["1.2"]


def test_c_find_malformed_unused_attribute_keeps_match(faulty_pacs, batch_harness, monkeypatch):
    match = create_dataset(StudyInstanceUID="1.2", PatientID="P1", Rows=1)
    # A US value of three bytes raises an exception when it is decoded.
    encoded_match = encode(match, False, True).replace(b"US\x02\x00\x01\x00", b"US\x03\x00abc")
    monkeypatch.setattr("pynetdicom.service_class.encode", lambda *_: encoded_match)
    faulty_pacs.add_instances([create_dataset(SOPInstanceUID="1.3", StudyInstanceUID="1.2", PatientID="P1")])
    with create_pacs_client(batch_harness.settings.pacs[0], batch_harness.settings) as client:
        assert [study.uid for study in client.find_patient_studies("P1")] == ["1.2"]


def test_c_get_scp_role_not_confirmed_retrieves_instance(
    faulty_pacs, batch_harness, single_photograph_study, monkeypatch
):
    """The acceptor takes the SCU role, but omits SCP/SCU Role Selection from its A-ASSOCIATE-AC."""
    negotiate_as_acceptor = acse.negotiate_as_acceptor
    monkeypatch.setattr(acse, "negotiate_as_acceptor", lambda *arguments: (negotiate_as_acceptor(*arguments)[0], []))
    with create_pacs_client(batch_harness.settings.pacs[0], batch_harness.settings) as client:
        content = client.retrieve_instance(get_instance_reference(single_photograph_study[0]))
    assert single_photograph_study[0].PixelData in content
