"""One study, from a camera's push to the PACS and the record system, through the real service and model."""

import base64
import os
import signal
import subprocess
from contextlib import closing, contextmanager
from datetime import date

import httpx
from playwright.sync_api import expect
from pynetdicom import AE
from sqlalchemy import select
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from daemon.demo.synthetic_studies import (
    blur_image,
    create_ophthalmic_photograph,
    create_study,
    encode_jpeg,
    load_retina_image,
    paint_lesions,
)
from storage.dicom.encapsulated_pdf import extract_pdf
from storage.domain.dicom_entities import Eye
from storage.domain.study_report import MessageState
from storage.models.reporting import ReportMessage
from tests.support.browser import (
    navigate_to_case,
    open_logged_in_page,
    press_and_wait_for_navigation,
    wait_until_case_rendered,
)
from tests.support.orthanc import find_free_port
from tests.support.record_system import get_observation_values, validate_hl7_message
from tests.support.review import ReviewHarness
from tests.support.site import BIN_DIRECTORY
from tests.support.study_reports import list_pdf_instances, list_rejected_uids, read_pdf_text

TIMEOUT_SECONDS = 300


def wait_until(predicate):
    retry_condition = retry_if_result(lambda result: not result)
    Retrying(retry=retry_condition, stop=stop_after_delay(TIMEOUT_SECONDS), wait=wait_fixed(0.5))(predicate)


@contextmanager
def run_service_until_killed(harness):
    """Run `fundusd serve`. On exit, send SIGKILL to it and its workers."""
    command = [BIN_DIRECTORY / "fundusd", "serve", "--config", harness.config_path]
    with subprocess.Popen(command, start_new_session=True) as process:

        def is_listening():
            assert process.poll() is None
            try:
                return httpx.get(f"{harness.settings.review.url}/login", trust_env=False).is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_listening)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def push_photograph(port, photograph):
    camera = AE("CAMERA1")
    camera.add_requested_context(photograph.SOPClassUID, photograph.file_meta.TransferSyntaxUID)
    association = camera.associate("127.0.0.1", port, ae_title="FUNDUSD")
    assert association.send_c_store(photograph).Status == 0
    association.release()


def test_pushed_study_with_retake_verdict_and_amendment_is_reported_once_across_kill(
    browser, start_orthanc, record_system, tmp_path, request
):
    orthanc = start_orthanc()
    listener_port = find_free_port()
    sections = (
        f"[listener]\nhost = '127.0.0.1'\nport = {listener_port}\ncameras = ['CAMERA1']\n"
        f"[hl7]\nhost = '127.0.0.1'\nport = {record_system.ports['hl7']}\n[fhir]\nurl = '{record_system.fhir_url}'\n"
    )
    harness = ReviewHarness(tmp_path / "site", sections, pacs_address=(orthanc.port, "ORTHANC"))
    request.addfinalizer(harness.database.close)
    study = create_study(1, "Patient", date.today())
    blurred, retake, right = (
        create_ophthalmic_photograph(encode_jpeg(pixels), study, eye)
        for eye, pixels in (
            (Eye.LEFT, blur_image(load_retina_image(Eye.LEFT))),
            (Eye.LEFT, load_retina_image(Eye.LEFT)),
            (Eye.RIGHT, paint_lesions(load_retina_image(Eye.RIGHT))),
        )
    )
    orthanc.upload_instances([blurred, retake, right])

    def count_messages(*conditions):
        return len(harness.fetch_rows(select(ReportMessage.id).where(*conditions)))

    def wait_until_acknowledged(version_count):
        wait_until(lambda: count_messages(ReportMessage.state == MessageState.ACKNOWLEDGED) == 2 * version_count)

    with run_service_until_killed(harness):
        with closing(open_logged_in_page(browser, harness.settings.review.url, "pho").context) as context:
            advice = context.pages[0].locator(".advice")
            for photograph, expected_text in (
                (blurred, "Retake the left eye"),
                (retake, "Photograph the right eye."),
                (right, "Both eyes complete."),
            ):
                push_photograph(listener_port, photograph)
                expect(advice).to_contain_text(expected_text)
        wait_until_acknowledged(1)

        with closing(open_logged_in_page(browser, harness.settings.review.url, "ann").context) as context:
            page = context.pages[0]
            navigate_to_case(page)
            case_url = page.url
            page.keyboard.type("r2l0f")
            press_and_wait_for_navigation(page)
            wait_until_acknowledged(2)

            record_system.inject_faults(hl7=[["MSA|AR|"]] * 20, fhir=[503] * 20)
            page.goto(case_url)
            wait_until_case_rendered(page)
            page.keyboard.type("r3m!cOedema at the fovea | see today")
            press_and_wait_for_navigation(page, "Control+Enter")
        wait_until(lambda: count_messages(ReportMessage.failure_count > 0) == 2)
    assert record_system.list_statuses() == (["P", "F"], ["preliminary", "final"])
    record_system.inject_faults(hl7=[], fhir=[])
    with run_service_until_killed(harness):
        wait_until_acknowledged(3)

    instances = orthanc.list_instances()
    preliminary, final, corrected = list_pdf_instances(instances)
    assert list_rejected_uids(instances) == sorted([preliminary.SOPInstanceUID, final.SOPInstanceUID])
    assert "retinopathy; left eye: no referable disease detected." in read_pdf_text(preliminary)
    assert "Right eye: moderate non-proliferative retinopathy; left eye: no retinopathy." in read_pdf_text(final)
    for expected_text in (right.PatientID, "severe non-proliferative retinopathy, macular oedema", "urgently", "ANN"):
        assert expected_text in read_pdf_text(corrected)
    assert record_system.list_statuses() == (["P", "F", "C"], ["preliminary", "final", "corrected"])
    validate_hl7_message(record_system.list_hl7_texts()[-1])
    message = record_system.list_hl7_messages()[-1]
    assert message["PID.F3.R1.C1"] == right.PatientID
    assert get_observation_values(message, "48767-8") == {"": "Oedema at the fovea | see today"}
    (report,) = record_system.search_reports()
    for attachment in (str(message.segments("OBX")[-1][5]).split("^")[-1], report["presentedForm"][0]["data"]):
        assert base64.b64decode(attachment) == extract_pdf(corrected)
