from dataclasses import replace
from datetime import date

import pytest

from daemon.batch.runner import BatchRunner
from daemon.settings.pacs import ListenerSettings, PacsSettings
from storage.dicom.common import create_dataset
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographOrigin
from storage.models.review import Verdict
from storage.models.screening import Photograph
from storage.repositories.corrections import apply_patient_corrections
from tests.support.batch_harness import build_dimse_section
from tests.support.orthanc import find_free_port
from tests.support.review import FINDINGS_FLAG, REFER_VERDICT, create_uniform_photograph, decode_pixels
from tests.support.study_reports import list_pdf_instances

each_protocol = pytest.mark.parametrize("harness", ["get", "move", "dicomweb"], indirect=True)


@pytest.fixture
def listener_port():
    return find_free_port()


@pytest.fixture
def orthanc(start_dicomweb_orthanc, listener_port):
    return start_dicomweb_orthanc(DicomModalities={"fundusd": ["FUNDUSD", "127.0.0.1", listener_port]})


@pytest.fixture
def harness(request, create_review_harness, orthanc, listener_port, quick_bundle):
    protocol = getattr(request, "param", "get")
    if protocol == "dicomweb":
        pacs = PacsSettings(name="main", url=f"http://127.0.0.1:{orthanc.http_port}/dicom-web")
    else:
        confirm = "commitment" if protocol == "move" else "find"
        pacs = PacsSettings(**build_dimse_section(orthanc, ae_title="ORTHANC", retrieve=protocol, confirm=confirm))
    listener = ListenerSettings(port=listener_port)
    return create_review_harness(bundle_directory=quick_bundle, pacs=(pacs,), listener=listener)


@each_protocol
def test_prior_studies_from_pacs_exclude_later_studies_and_other_patients(harness, orthanc):
    case_id = harness.add_case(identifier="P1")
    earlier_study, later_study, conflicting_study = (
        harness.create_study(identifier="P1", study_date=date(year, 1, 2)) for year in (2019, 2030, 2020)
    )
    conflicting_study = replace(conflicting_study, patient=replace(conflicting_study.patient, birth_date="19990909"))
    similar_id_study = harness.create_study(identifier="P10", study_date=date(2021, 1, 2))
    studies = (earlier_study, later_study, conflicting_study, similar_id_study)
    orthanc.upload_instances(create_uniform_photograph(study, Eye.LEFT) for study in studies)
    client = harness.create_client("ann")

    response_body = harness.fetch_prior_studies(client, case_id)

    [prior_study] = response_body["visits"]
    [photograph] = prior_study["photographs"]
    assert (prior_study["title"], photograph["eye"]) == ("2 Jan 2019", "L")
    assert "another name, birth date or issuer" in response_body["warnings"][0]
    assert decode_pixels(client.get(f"{photograph['url']}/full.jpg").content).shape == (48, 64, 3)
    assert client.get_queue_ids(show="all") == [case_id]


@each_protocol
def test_verdict_report_on_next_batch_run_is_stored_in_pacs(harness, orthanc):
    case_id = harness.add_case()
    # Orthanc does not hold these photographs. With origin LISTED, their absence would withhold the report.
    for photograph_id in harness.fetch_column(Photograph.id):
        harness.update_row(photograph_id, Photograph, origin=PhotographOrigin.PUSHED)
    client = harness.create_client("ann")
    client.submit_verdict(case_id, REFER_VERDICT)
    harness.write_verdict_reports()
    assert "has not gone" in client.get(f"/cases/{case_id}/summary").text

    BatchRunner(harness.site).run()

    [report_uid] = harness.fetch_column(Verdict.report_uid)
    stored_instances = [(dataset.SOPInstanceUID, dataset.PatientID) for dataset in orthanc.list_instances()]
    [document] = list_pdf_instances(orthanc.list_instances())
    assert sorted(stored_instances) == sorted([(report_uid, "ID-001"), (document.SOPInstanceUID, "ID-001")])
    assert "went to the PACS" in client.get(f"/cases/{case_id}/summary").text
    assert client.get_queue_ids() == []


@pytest.mark.parametrize("is_corrected_before_verdict", [False, True])
def test_verdict_report_for_moved_study_has_no_attribute_of_previous_patient(
    harness, orthanc, is_corrected_before_verdict
):
    study = harness.create_study()
    photographs = [create_uniform_photograph(study, eye) for eye in Eye]
    for photograph in photographs:
        photograph.PatientSex = "F"
        photograph.OtherPatientIDsSequence = [create_dataset(PatientID="NATIONAL-1", TypeOfPatientID="TEXT")]
    case_id = harness.insert_case(study, [(photograph, {}) for photograph in photographs], [FINDINGS_FLAG])
    # Only the header of a retrieved photograph, which has a digest, can correct a patient.
    for photograph_id in harness.fetch_column(Photograph.id):
        harness.update_row(photograph_id, Photograph, digest=f"digest-{photograph_id}")
    orthanc.upload_instances(photographs)
    orthanc.modify_study(study.uid, PatientID="OTHER", PatientName="Other^Patient", PatientSex="M")
    if is_corrected_before_verdict:
        new_patient = replace(study.patient, identifier="OTHER", name="Other^Patient")
        with harness.site.store.begin_write() as unit:
            assert apply_patient_corrections(unit, {1: replace(study, patient=new_patient)})
    harness.create_client("ann").submit_verdict(case_id, REFER_VERDICT)
    harness.write_verdict_reports()

    assert BatchRunner(harness.site).send_priority_deliveries().errors == []

    [report] = [dataset for dataset in orthanc.list_instances() if dataset.Modality == "SR"]
    assert (report.PatientID, report.PatientName, report.PatientSex) == ("OTHER", "Other^Patient", "")
    assert "OtherPatientIDsSequence" not in report
