"""Study reports as HL7 messages and FHIR resources, sent to receivers that are not ours."""

import base64
from datetime import UTC, datetime, timedelta

import pytest

from daemon.batch.runner import BatchRunner
from daemon.commands.batch_operations import requeue_unsent_instances, withdraw_study
from daemon.commands.status_report import build_status_report
from daemon.context import create_site_context
from daemon.monitoring.run_summary import build_run_summary
from daemon.record_system.sender import create_receiver_clients
from storage.dicom.encapsulated_pdf import extract_pdf
from storage.domain.dicom_entities import StudyQuery
from storage.domain.review import Grade, Outcome
from storage.maintenance.erasure import erase_patient, find_patient_records
from tests.support.batch_harness import build_dimse_section
from tests.support.orthanc import find_free_port
from tests.support.record_system import get_observation_values, validate_hl7_message
from tests.support.study_reports import create_grading, list_pdf_instances, submit_grading

PATIENT_SYSTEM = "urn:oid:2.999.1"


@pytest.fixture
def harness(create_batch_harness, faulty_pacs, record_system, single_photograph_study):
    return create_batch_harness(build_dimse_section(faulty_pacs), **record_system.sections)


def update_reports(harness, **delay):
    """Run the service's report job as if `delay` had passed, and return its errors."""
    context = create_site_context(harness.settings, harness.database, lambda: datetime.now(UTC) + timedelta(**delay))
    return BatchRunner(context).update_reports().errors


def test_messages_verdict_and_amendment_are_valid_and_sent_once(
    create_batch_harness, faulty_pacs, create_study_photographs, record_system, database_url
):
    harness = create_batch_harness(
        build_dimse_section(faulty_pacs), database_url=database_url, **record_system.sections
    )
    photographs = create_study_photographs(SpecificCharacterSet="ISO_IR 192", PatientName="Mü|ller&Co^Zo~é=山田^太郎")
    faulty_pacs.add_instances(photographs)
    note = "Was 6|9 ^ now ~6/12 & \\F\\ é\r\nOBX|9|injected\x1c"
    assert harness.run_batch().errors == []
    for grading in (create_grading(), create_grading(Grade.SEVERE, Outcome.URGENT, note)):
        submit_grading(harness, grading)
        assert update_reports(harness) == []
    assert harness.run_batch().errors == []

    assert record_system.list_statuses() == (["P", "F", "C"], ["preliminary", "final", "corrected"])
    validate_hl7_message(record_system.list_hl7_texts()[-1])
    messages = record_system.list_hl7_messages()
    assert len({message["MSH.F10"] for message in messages}) == 3
    assert len({message["OBR.F3.R1.C1"] for message in messages}) == 1
    preliminary, _, corrected = messages
    assert get_observation_values(preliminary, "71491-5") == {}
    assert corrected["PID.F3.R1.C1"] == photographs[0].PatientID
    assert [corrected[f"PID.F5.{path}"] for path in ("R1.C1", "R1.C2", "R2.C1")] == ["Mü|ller&Co", "Zo~é", "山田"]
    assert get_observation_values(corrected, "71491-5") == {"R": "LA18646-2"}
    assert get_observation_values(corrected, "71490-7") == {"L": "LA18643-9"}
    assert get_observation_values(corrected, "48767-8") == {"": "Was 6|9 ^ now ~6/12 & \\F\\ é\rOBX|9|injected"}
    assert corrected["OBX.F8"] == "AA"
    pdf = extract_pdf(list_pdf_instances(faulty_pacs.list_instances())[-1])
    assert base64.b64decode(str(corrected.segments("OBX")[-1][5]).split("^")[-1]) == pdf

    (report,) = record_system.search_reports()
    assert base64.b64decode(report["presentedForm"][0]["data"]) == pdf
    assert report["subject"]["identifier"]["value"] == photographs[0].PatientID
    observation = next(item for item in report["contained"] if item["code"]["coding"][0]["code"] == "71491-5")
    assert observation["valueCodeableConcept"]["coding"] == [{"system": "http://loinc.org", "code": "LA18646-2"}]
    assert observation["bodySite"]["text"] == "Right eye structure"

    records = find_patient_records(harness.database, photographs[0].PatientID, None, None)
    erase_patient(harness.database, records, "test", "request")
    with harness.database.engine.connect() as connection:
        for table_name in ("study_reports", "report_messages"):
            assert connection.exec_driver_sql(f"SELECT count(*) FROM {table_name}").scalar() == 0
    assert list(harness.archive.root.rglob("study-report*")) == []


def test_fhir_server_invalid_report_is_refused(record_system):
    """The other tests rely on the server to validate what it stores."""
    resource = {"resourceType": "DiagnosticReport", "status": "final", "code": {"text": "x"}, "issued": "yesterday"}
    assert record_system.http.post(f"{record_system.fhir_url}/DiagnosticReport", json=resource).status_code == 400


def test_messages_refused_do_not_block_others_and_are_retried(
    harness, faulty_pacs, create_study_photographs, record_system
):
    faulty_pacs.add_instances(create_study_photographs())
    record_system.inject_faults(hl7=[["MSA|AE||Patient1 is unknown", "ERR|||204^Unknown key^HL70357|E"]], fhir=[422])
    hl7_error, fhir_error = harness.run_batch().errors
    assert "refused a report (AE, error 204)" in hl7_error
    assert "Patient1" not in hl7_error
    assert "HTTP 422" in fhir_error
    assert any(hl7_error in note for note in build_status_report(harness.context).notes)
    assert any("record system" in warning for warning in build_run_summary(harness.context, datetime.now(UTC)).warnings)
    assert record_system.list_statuses() == (["P"], ["preliminary"])

    assert update_reports(harness, minutes=-1) == []
    assert len(record_system.list_hl7_texts()) == 1
    assert update_reports(harness, minutes=1) == []
    assert len({message["PID.F3.R1.C1"] for message in record_system.list_hl7_messages()}) == 2
    assert len(record_system.search_reports()) == 2


def test_messages_outage_until_after_verdict_sends_only_latest_version(harness, record_system):
    port = find_free_port()
    harness.update_settings(hl7={"host": "127.0.0.1", "port": port}, fhir={"url": f"http://127.0.0.1:{port}"})
    assert ["cannot be reached" in error for error in harness.run_batch().errors] == [True, True]
    submit_grading(harness, create_grading())
    harness.update_settings(**record_system.sections)
    assert update_reports(harness, minutes=1) == []
    assert record_system.list_statuses() == (["F"], ["final"])


def test_messages_lost_acknowledgement_repeats_identical_message(harness, record_system):
    duplicate_response = ["MSA|AR|", "ERR|||205^Duplicate key identifier^HL70357|E"]
    record_system.inject_faults(hl7=["close", ["MSA|AA|another message"], "close", duplicate_response], fhir=["close"])
    assert len(harness.run_batch().errors) == 2
    assert "no valid acknowledgement" in update_reports(harness, hours=1)[0]
    assert "before it acknowledged" in update_reports(harness, hours=2)[0]
    assert update_reports(harness, hours=3) == update_reports(harness, hours=4) == []
    first_text, second_text = record_system.list_hl7_texts()
    assert first_text == second_text
    assert (len(record_system.list_fhir_updates()), len(record_system.search_reports())) == (2, 1)


def test_messages_patient_moved_are_retracted_and_sent_under_new_patient(
    harness, faulty_pacs, record_system, single_photograph_study
):
    previous_id = single_photograph_study[0].PatientID
    harness.run_batch()
    submit_grading(harness, create_grading(Grade.SEVERE, Outcome.REFER))
    for instance in faulty_pacs.list_instances():
        instance.update({"PatientID": "MOVED-1", "PatientName": "Moved^Patient"})
    assert update_reports(harness) == []

    messages = record_system.list_hl7_messages()
    assert [(message["PID.F3.R1.C1"], message["OBX.F11"]) for message in messages] == [
        (previous_id, "P"),
        (previous_id, "W"),
        ("MOVED-1", "P"),
    ]
    assert messages[0]["OBR.F3.R1.C1"] == messages[1]["OBR.F3.R1.C1"] != messages[2]["OBR.F3.R1.C1"]
    validate_hl7_message(record_system.list_hl7_texts()[1])
    reports = {report["subject"]["identifier"]["value"]: report for report in record_system.search_reports()}
    assert (reports[previous_id]["status"], reports["MOVED-1"]["status"]) == ("entered-in-error", "preliminary")
    assert "presentedForm" not in reports[previous_id]


def test_messages_patient_changed_after_issue_are_not_sent_under_previous_patient(harness, faulty_pacs, record_system):
    record_system.inject_faults(hl7=[["MSA|AR|"]], fhir=[503])
    harness.run_batch()
    for instance in faulty_pacs.list_instances():
        instance.PatientID = "MOVED-1"
    faulty_pacs.faults["find"] = lambda _: 0xC000
    assert update_reports(harness, hours=1) != []
    assert record_system.list_statuses() == ([], [])
    faulty_pacs.clear_faults()
    assert update_reports(harness, hours=2) == []
    assert [message["PID.F3.R1.C1"] for message in record_system.list_hl7_messages()] == ["MOVED-1"]
    assert [report["subject"]["identifier"]["value"] for report in record_system.search_reports()] == ["MOVED-1"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_messages_study_withdrawn_or_deleted_withdraw_report(
    harness, faulty_pacs, record_system, single_photograph_study, is_deleted
):
    harness.run_batch()
    if is_deleted:
        faulty_pacs.instances.clear()
        harness.run_batch()
    else:
        withdraw_study(harness.context, StudyQuery(accession=single_photograph_study[0].AccessionNumber), "why", None)
    assert [message["OBX.F11"] for message in record_system.list_hl7_messages()] == ["P", "W"]
    assert [report["status"] for report in record_system.search_reports()] == ["entered-in-error"]


def test_messages_pilot_are_withheld_until_requeued(harness, record_system):
    harness.update_settings(send=False)
    assert harness.run_batch().errors == []
    harness.update_settings(send=True)
    harness.run_batch()
    assert record_system.list_statuses() == ([], [])
    requeue_unsent_instances(harness.context, StudyQuery())
    assert update_reports(harness) == []
    assert record_system.list_statuses() == (["P"], ["preliminary"])


def test_fhir_patient_system_links_only_matching_patient(harness, record_system, single_photograph_study):
    (photograph,) = single_photograph_study
    issuer = photograph.get("IssuerOfPatientID") or "main"
    harness.update_settings(hl7=None, fhir={"url": record_system.fhir_url, "patient_systems": {issuer: PATIENT_SYSTEM}})
    assert "has no patient" in harness.run_batch().errors[0]
    identifier = {"system": PATIENT_SYSTEM, "value": photograph.PatientID}
    patient = record_system.create_resource(
        {"resourceType": "Patient", "identifier": [identifier], "birthDate": "1900"}
    )
    assert "different birth date" in update_reports(harness, hours=1)[0]
    patient["birthDate"] = f"{datetime.strptime(photograph.PatientBirthDate, '%Y%m%d'):%Y-%m-%d}"
    record_system.http.put(f"{record_system.fhir_url}/Patient/{patient['id']}", json=patient).raise_for_status()
    assert update_reports(harness, hours=2) == []
    (report,) = record_system.search_reports()
    assert report["subject"]["reference"] == f"Patient/{patient['id']}"


def test_messages_over_tls_need_trusted_certificate(harness, record_system, certificates, tmp_path):
    (tmp_path / "token").write_text("test-token\n")

    def configure_tls(ca_path):
        hl7 = {"host": "127.0.0.1", "port": record_system.ports["hl7_tls"], "tls": True, "ca": ca_path}
        url = f"https://127.0.0.1:{record_system.ports['fhir_tls']}/fhir"
        harness.update_settings(hl7=hl7, fhir={"url": url, "ca": ca_path, "token": tmp_path / "token"})

    configure_tls(certificates[2]["certificate"])
    assert ["cannot be trusted" in error for error in harness.run_batch().errors] == [True, True]
    configure_tls(certificates[1]["certificate"])
    for client in create_receiver_clients(harness.settings).values():
        client.check_connection()
    assert record_system.list_statuses() == ([], [])
    assert update_reports(harness, hours=1) == []
    assert record_system.list_statuses() == (["P"], ["preliminary"])
    assert record_system.list_fhir_updates()[0]["authorization"] == "Bearer test-token"
