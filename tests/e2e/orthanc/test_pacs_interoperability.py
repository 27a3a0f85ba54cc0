"""Batch runs against Orthanc and DCMTK's dcmqrscp."""

import io
import shutil
import socket
import subprocess
from datetime import date, timedelta
from types import SimpleNamespace

import pydicom
import pytest
from pydicom import uid
from tenacity import Retrying, stop_after_delay, wait_fixed

from daemon.errors import PacsUnavailableError
from daemon.pacs import create_pacs_client
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye, StudyQuery
from storage.repositories.statistics import count_files_by_delivery_state
from tests.support.batch_harness import build_dimse_section, filter_results
from tests.support.orthanc import find_free_port

DCMQRSCP_CONFIG = """NetworkTCPPort = {port}
MaxPDUSize = 16384
MaxAssociations = 16
HostTable BEGIN
fundusd = (FUNDUSD, localhost, {listener_port})
HostTable END
VendorTable BEGIN
VendorTable END
AETable BEGIN
QR {storage_directory} RW (200, 1024mb) ANY
AETable END
"""


@pytest.fixture
def dcmqrscp(tmp_path):
    if not shutil.which("dcmqrscp"):
        pytest.skip("dcmqrscp is not installed (Debian: dcmtk)")
    server = SimpleNamespace(port=find_free_port(), listener_port=find_free_port(), storage_directory=tmp_path / "qr")
    server.storage_directory.mkdir()
    (tmp_path / "qr.cfg").write_text(DCMQRSCP_CONFIG.format(**vars(server)))
    with subprocess.Popen(["dcmqrscp", "--config", tmp_path / "qr.cfg"]) as process:
        try:
            retry_policy = Retrying(stop=stop_after_delay(60), wait=wait_fixed(0.05))
            retry_policy(socket.create_connection, ("127.0.0.1", server.port)).close()
            yield server
        finally:
            process.kill()


def build_dicomweb_section(orthanc, **overrides):
    return {"name": "main", "url": f"http://127.0.0.1:{orthanc.http_port}/dicom-web", "retries": 0, **overrides}


def get_transfer_syntaxes(datasets):
    return {dataset.file_meta.TransferSyntaxUID for dataset in datasets}


def read_archived_sources(harness):
    return [pydicom.dcmread(path) for path in harness.archive.root.rglob("source.dcm")]


def assert_no_undelivered_files(harness):
    with harness.context.store.begin_read() as unit:
        assert not any(count_files_by_delivery_state(unit).values())


def assert_one_case_without_identity_flag(harness):
    assert ["identity" in reasons for reasons in harness.get_case_reasons().values()] == [False]


def test_orthanc_c_move_with_commitment_preserves_compression(
    start_orthanc, create_batch_harness, create_study_photographs
):
    listener_port = find_free_port()
    orthanc = start_orthanc(DicomModalities={"fundusd": ["FUNDUSD", "127.0.0.1", listener_port]})
    photographs = create_study_photographs(PatientName="山田^太郎")
    orthanc.upload_instances(photographs)
    pacs_section = build_dimse_section(orthanc, ae_title="ORTHANC", retrieve="move", confirm="commitment")
    harness = create_batch_harness(pacs_section, listener={"port": listener_port})

    harness.assert_recovers(orthanc.list_instances, photographs)

    assert_no_undelivered_files(harness)
    assert get_transfer_syntaxes(read_archived_sources(harness)) == {uid.JPEGBaseline8Bit}
    result_syntaxes = get_transfer_syntaxes(filter_results(orthanc.list_instances()))
    assert {uid.JPEGLSLossless, uid.RLELossless} <= result_syntaxes
    assert_one_case_without_identity_flag(harness)


def test_orthanc_unregistered_ae_title_error_advises_registration(start_orthanc, create_batch_harness):
    orthanc = start_orthanc(DicomModalities={}, DicomAlwaysAllowEcho=True, DicomAlwaysAllowStore=True)

    [error_message] = create_batch_harness(build_dimse_section(orthanc, ae_title="ORTHANC")).run_batch().errors

    assert "AE title FUNDUSD registered" in error_message


def test_orthanc_discards_instance_commitment_detects_it(
    start_orthanc, create_batch_harness, create_study_photographs, tmp_path
):
    listener_port = find_free_port()
    script_path = tmp_path / "discard.lua"
    script_path.write_text(
        f'function ReceivedInstanceFilter(d) return d.Modality ~= "SR" or not io.open("{script_path}") end'
    )
    modalities = {"fundusd": ["FUNDUSD", "127.0.0.1", listener_port]}
    orthanc = start_orthanc(DicomModalities=modalities, LuaScripts=[str(script_path)])
    photographs = create_study_photographs(eyes=[Eye.LEFT])
    orthanc.upload_instances(photographs)
    pacs_section = build_dimse_section(orthanc, ae_title="ORTHANC", confirm="commitment")
    harness = create_batch_harness(pacs_section, listener={"port": listener_port})

    harness.run_batch()

    assert harness.count_photographs() == {"waiting": 1}
    script_path.unlink()
    harness.assert_recovers(orthanc.list_instances, photographs)


def test_orthanc_dicomweb_with_password_delivers_and_applies_patient_correction(
    start_dicomweb_orthanc, create_batch_harness, create_study_photographs, tmp_path
):
    orthanc = start_dicomweb_orthanc(AuthenticationEnabled=True, RegisteredUsers={"fundusd": "right"})
    orthanc.http.auth = ("fundusd", "right")
    photographs = create_study_photographs()
    orthanc.upload_instances(photographs)
    password_path = tmp_path / "password"
    password_path.write_text("wrong")
    harness = create_batch_harness(build_dicomweb_section(orthanc, user="fundusd", password=password_path))
    assert "denied access (HTTP 401)" in harness.run_batch().errors[0]
    password_path.write_text("right\n")

    harness.assert_recovers(orthanc.list_instances, photographs)
    sources = sorted(read_archived_sources(harness), key=lambda source: source.ImageLaterality, reverse=True)
    assert [source.PixelData for source in sources] == [
        pydicom.dcmread(io.BytesIO(encode_dataset(photograph))).PixelData for photograph in photographs
    ]
    orthanc.modify_study(photographs[0].StudyInstanceUID, PatientName="Demo^Corrected")

    # Only the study's PDF, which prints the name, is issued again, with a rejection note for the earlier one.
    assert harness.run_batch().counters.sent == 2
    assert list(harness.get_case_reasons()) == [("DEMO-001", "Demo^Corrected")]
    assert harness.run_batch().counters.sent == 0
    with harness.context.store.begin_read() as unit:
        file_counts = count_files_by_delivery_state(unit)
    assert {state: count for state, count in file_counts.items() if count} == {"withdrawn": 1}


def test_orthanc_match_limit_both_protocols_find_every_study(
    start_dicomweb_orthanc, create_batch_harness, create_study_photographs
):
    orthanc = start_dicomweb_orthanc(LimitFindResults=3, LimitFindInstances=3)
    photographs = [
        create_study_photographs(date.today() - timedelta(index % 2), [Eye.LEFT], StudyTime=f"{8 + index:02}1500")[0]
        for index in range(9)
    ]
    orthanc.upload_instances(photographs)
    harness = create_batch_harness(build_dimse_section(orthanc, "dimse", "ORTHANC"), build_dicomweb_section(orthanc))

    for pacs_settings in harness.settings.pacs:
        with create_pacs_client(pacs_settings, harness.settings) as client:
            study_uids = sorted(study.uid for study in client.find_studies(StudyQuery(date.today() - timedelta(7))))
        assert study_uids == sorted(photograph.StudyInstanceUID for photograph in photographs), pacs_settings


def test_orthanc_one_uid_under_two_patients_sends_no_result(
    start_orthanc, create_batch_harness, create_study_photographs
):
    orthanc = start_orthanc()
    [original] = create_study_photographs(eyes=[Eye.LEFT])
    uids = {keyword: original.get(keyword) for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")}
    orthanc.upload_instances([original, *create_study_photographs(eyes=[Eye.LEFT], **uids)])
    harness = create_batch_harness(build_dimse_section(orthanc, ae_title="ORTHANC"))

    harness.run_batch()

    assert harness.count_photographs() == {"failed": 1}
    assert {"failed", "identity"} <= set().union(*harness.get_case_reasons().values())
    assert filter_results(orthanc.list_instances()) == []


def test_orthanc_tls_connects_only_with_verified_certificate(
    start_orthanc, create_batch_harness, create_study_photographs, certificates
):
    listener_port = find_free_port()
    local_pem, pacs_pem, untrusted_pem = certificates
    orthanc = start_orthanc(
        DicomTlsEnabled=True,
        DicomTlsCertificate=str(pacs_pem["certificate"]),
        DicomTlsPrivateKey=str(pacs_pem["key"]),
        DicomTlsTrustedCertificates=str(local_pem["certificate"]),
        DicomModalities={
            "fundusd": {"AET": "FUNDUSD", "Host": "127.0.0.1", "Port": listener_port, "UseDicomTls": True}
        },
    )
    photographs = create_study_photographs(eyes=[Eye.LEFT])
    orthanc.upload_instances(photographs)
    tls_keys = {"tls": True, "ca": pacs_pem["certificate"], **local_pem}
    pacs_section = build_dimse_section(orthanc, ae_title="ORTHANC", retrieve="move", **tls_keys)
    harness = create_batch_harness(pacs_section, listener={"port": listener_port, **tls_keys})

    harness.assert_recovers(orthanc.list_instances, photographs)

    for overrides, expected_message in (
        ({"ca": untrusted_pem["certificate"]}, "cannot be trusted"),
        ({"host": "localhost"}, "mismatch"),
    ):
        harness.update_settings(pacs=[pacs_section | overrides])
        with (
            create_pacs_client(harness.settings.pacs[0], harness.settings) as client,
            pytest.raises(PacsUnavailableError, match=expected_message),
        ):
            client.find_patient_studies("1")


@pytest.mark.parametrize("retrieve", ["get", "move"])
def test_dcmqrscp_accepts_only_uncompressed_syntaxes_results_are_decompressed(
    dcmqrscp, create_batch_harness, create_study_photographs, tmp_path, retrieve
):
    [photograph] = create_study_photographs(eyes=[Eye.LEFT])
    photograph.decompress(generate_instance_uid=False)
    photograph_path = tmp_path / "photograph.dcm"
    photograph_path.write_bytes(encode_dataset(photograph))
    # The absolute path selects DCMTK's program, not the script of the same name that pynetdicom installs.
    subprocess.run(
        ["/usr/bin/storescu", "-R", "-aec", "QR", "127.0.0.1", str(dcmqrscp.port), photograph_path], check=True
    )
    pacs_section = build_dimse_section(dcmqrscp, ae_title="QR", retrieve=retrieve)
    harness = create_batch_harness(pacs_section, listener={"port": dcmqrscp.listener_port})

    def list_stored_instances():
        return [pydicom.dcmread(path) for path in dcmqrscp.storage_directory.glob("*.dcm")]

    harness.assert_recovers(list_stored_instances, [photograph])

    assert harness.run_batch().counters.sent == 0
    assert get_transfer_syntaxes(list_stored_instances()) == {uid.ExplicitVRLittleEndian}
    assert_one_case_without_identity_flag(harness)
