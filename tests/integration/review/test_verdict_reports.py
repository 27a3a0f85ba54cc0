import shutil
import subprocess

import pydicom
from pydicom.uid import SecondaryCaptureImageStorage

from daemon.review.server import run_review_site
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState
from storage.domain.triage import Reason
from storage.models.review import Verdict
from storage.models.screening import File, Patient, Photograph
from tests.support.dicom import list_dciodvfy_errors
from tests.support.review import (
    FINDINGS_FLAG,
    REFER_VERDICT,
    RETAKE_VERDICT,
    ROUTINE_VERDICT,
    create_uniform_photograph,
)


def read_coded_values(container):
    """Map the concept name of each CODE content item in `container` to its value's code meaning."""
    return {
        item.ConceptNameCodeSequence[0].CodeMeaning: item.ConceptCodeSequence[0].CodeMeaning
        for item in container.ContentSequence
        if item.ValueType == "CODE"
    }


def read_eye_containers(report):
    """Map the laterality of each container to its coded findings and its referenced SOP Instance UIDs."""
    return {
        read_coded_values(container.ContentSequence[0])["Laterality"]: (
            list(read_coded_values(container).items())[1:],
            [
                item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
                for item in container.ContentSequence
                if item.ValueType == "IMAGE"
            ],
        )
        for container in report.ContentSequence
        if container.ValueType == "CONTAINER"
    }


def test_verdict_report_is_valid_and_assigns_each_finding_to_its_eye(create_review_harness, dicom_tools, tmp_path):
    harness = create_review_harness("organisation = 'Eye Unit'")
    study = harness.create_study("Müller^Zoë")
    sources = [create_uniform_photograph(study, eye) for eye in (Eye.LEFT, Eye.RIGHT, Eye.LEFT)]
    left_source, right_source, unknown_eye_source = sources
    right_source.SOPClassUID = SecondaryCaptureImageStorage
    unknown_eye_source.ImageLaterality = ""
    case_id = harness.insert_case(study, [(source, {}) for source in sources], [FINDINGS_FLAG])
    overrides = {"right_oedema": "true", "right_segmentation_acceptable": "false", "left_grade": "ungradable"}
    harness.create_client("ann").submit_verdict(
        case_id, REFER_VERDICT, note="≥ 2 quadrants\\\r\nSee\0soon", **overrides
    )

    [report_path] = harness.write_verdict_reports()

    report = pydicom.dcmread(report_path)
    assert list_dciodvfy_errors(report_path, tmp_path) == []
    assert subprocess.run(["dsrdump", report_path], capture_output=True).returncode == 0
    assert (report.PatientName, report.PatientID, report.StudyInstanceUID) == ("Müller^Zoë", "ID-001", study.uid)
    assert (report.VerificationFlag, "ImageLaterality" in report) == ("VERIFIED", False)
    observer = report.VerifyingObserverSequence[0]
    assert (observer.VerifyingObserverName.family_name, observer.VerifyingOrganization) == ("Reviewer ANN", "Eye Unit")
    assert read_coded_values(report)["outcome"] == "Refer"
    assert report.ContentSequence[-1].TextValue == "≥ 2 quadrants\\\nSee soon"
    expected_right_findings = [
        ("ICDR grade", "Severe nonproliferative diabetic retinopathy"),
        ("macular oedema", "Yes"),
        ("glaucoma suspect", "No"),
        ("laser scars", "No"),
        ("segmentation acceptable", "No"),
    ]
    assert read_eye_containers(report) == {
        "Right": (expected_right_findings, [right_source.SOPInstanceUID]),
        "Left": ([("ICDR grade", "Ungradable")], [left_source.SOPInstanceUID]),
    }
    references = {
        (item.ReferencedSOPInstanceUID, item.ReferencedSOPClassUID)
        for element in report.iterall()
        if element.keyword == "ReferencedSOPSequence"
        for item in element
    }
    assert references == {(source.SOPInstanceUID, source.SOPClassUID) for source in sources}


def test_verdict_report_for_amendment_references_predecessor(review_harness, dicom_tools, tmp_path):
    case_id = review_harness.add_case()
    client = review_harness.create_client("ann")
    client.submit_verdict(case_id, ROUTINE_VERDICT)
    client.submit_verdict(case_id, REFER_VERDICT, note="Looked again.")

    original, amendment = map(pydicom.dcmread, review_harness.write_verdict_reports())

    referenced_series = amendment.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    assert referenced_series.SeriesInstanceUID == original.SeriesInstanceUID
    assert referenced_series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == original.SOPInstanceUID
    assert list_dciodvfy_errors(amendment.filename, tmp_path) == []


def test_verdict_report_without_source_files_uses_case_attributes(review_harness, dicom_tools, tmp_path):
    case_id = review_harness.add_case(Reason.FAILED, eyes=[Eye.RIGHT])
    shutil.rmtree(review_harness.settings.archive.path / "photographs")
    review_harness.update_row(1, Photograph, state=PhotographState.FAILED, sop_class="")
    review_harness.create_client("ann").submit_verdict(case_id, RETAKE_VERDICT)

    [report_path] = review_harness.write_verdict_reports()

    report = pydicom.dcmread(report_path)
    assert (report.PatientID, report.IssuerOfPatientID, report.AccessionNumber) == ("ID-001", "HOSP", "ACC001")
    assert list_dciodvfy_errors(report_path, tmp_path) == []


def test_verdict_report_after_patient_correction_names_corrected_patient(review_harness):
    case_id = review_harness.add_case(name="Wrong^Name")
    review_harness.update_row(1, Patient, name="Right^Name", identifier="NEW")
    review_harness.update_row(case_id, corrected=True)
    review_harness.create_client("ann").submit_verdict(case_id, ROUTINE_VERDICT)
    report = pydicom.dcmread(*review_harness.write_verdict_reports())
    assert (report.PatientName, report.PatientID) == ("Right^Name", "NEW")


def test_verdict_report_after_archive_error_is_retried_and_written_once(review_harness, caplog):
    review_harness.create_client("ann").submit_verdict(review_harness.add_case(), ROUTINE_VERDICT)
    temporary_path = review_harness.settings.archive.path / "photographs/00000/1/verdict-1.partial"
    temporary_path.mkdir()  # A directory at the temporary file's path makes the write fail.
    assert review_harness.write_verdict_reports() == []
    assert "will be tried again" in caplog.text

    temporary_path.rmdir()
    report_bytes = review_harness.write_verdict_reports()[0].read_bytes()
    review_harness.update_row(1, Verdict, report_due=True)  # The state after a crash just after enqueueing.

    assert review_harness.write_verdict_reports()[0].read_bytes() == report_bytes
    assert review_harness.fetch_column(File.name).count("verdict-1.dcm") == 1
    assert review_harness.fetch_column(Verdict.report_due) == [False]


def test_review_site_on_start_writes_due_verdict_reports(review_harness):
    review_harness.create_client("ann").submit_verdict(review_harness.add_case(), ROUTINE_VERDICT)
    with run_review_site(review_harness.site):
        pass
    assert review_harness.fetch_column(Verdict.report_due) == [False]
