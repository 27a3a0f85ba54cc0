"""The Encapsulated PDF of each study, from a batch run to its replacement."""

from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import pytest
from dateutil.relativedelta import relativedelta
from pydicom.uid import EncapsulatedPDFStorage
from sqlalchemy import select, update

from daemon.batch.runner import BatchRunner
from daemon.commands.batch_operations import withdraw_study
from daemon.context import create_site_context
from daemon.reporting.wording import format_date
from storage.dicom.common import encode_dataset
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye, StudyQuery
from storage.domain.review import Grade, Outcome
from storage.domain.states import DeliveryState
from storage.models.reporting import StudyReport
from storage.models.screening import Case, File
from storage.repositories.statistics import count_waiting_cases, has_pending_work
from tests.support import fake_pipeline
from tests.support.batch_harness import assert_results_stored_once, filter_results
from tests.support.dicom import get_source_uid, list_dciodvfy_errors
from tests.support.study_reports import (
    DISEASED_FINDINGS,
    create_grading,
    list_pdf_instances,
    list_rejected_uids,
    read_pdf_text,
    submit_grading,
)


@pytest.fixture
def photographs(faulty_pacs, create_study_photographs):
    study_photographs = create_study_photographs()
    faulty_pacs.add_instances(study_photographs)
    return study_photographs


def update_reports(harness):
    assert harness.create_runner().update_reports().errors == []


def fetch_column(harness, attribute, *conditions):
    with harness.database.open_read_session() as session:
        return session.scalars(select(attribute).where(*conditions).order_by(attribute.class_.id)).all()


def test_report_verdict_and_amendment_each_replace_previous_version(
    batch_harness, faulty_pacs, photographs, dicom_tools, tmp_path
):
    assert batch_harness.run_batch().errors == []
    submit_grading(batch_harness, create_grading())
    update_reports(batch_harness)
    submit_grading(batch_harness, create_grading(Grade.SEVERE, Outcome.URGENT, "Missed at first.", oedema=True))
    update_reports(batch_harness)
    assert batch_harness.run_batch().errors == []

    documents = list_pdf_instances(faulty_pacs.list_instances())
    preliminary_text, final_text, corrected_text = map(read_pdf_text, documents)
    assert "PRELIMINARY" in preliminary_text
    assert "No clinician has read this result. The software screened for diabetic retinopathy" in preliminary_text
    assert "FINAL" in final_text
    assert "No diabetic retinopathy is apparent in either eye." in final_text
    assert f"Routine rescreening DUE BY {format_date(date.today() + relativedelta(months=12))}" in final_text
    assert "CORRECTED" in corrected_text
    assert (
        "Right eye: severe non-proliferative retinopathy, macular oedema; left eye: no retinopathy." in corrected_text
    )
    assert "Refer to ophthalmology urgently" in corrected_text
    assert "Reviewer ANN, on " in corrected_text
    assert [document.VerificationFlag for document in documents] == ["UNVERIFIED", "VERIFIED", "VERIFIED"]
    predecessor = documents[2].PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    assert predecessor.SeriesInstanceUID == documents[1].SeriesInstanceUID
    assert list_rejected_uids(faulty_pacs.list_instances()) == sorted(item.SOPInstanceUID for item in documents[:2])
    assert set(faulty_pacs.store_counts.values()) == {1}
    note = next(instance for instance in faulty_pacs.list_instances() if instance.Modality == "KO")
    for instance in (documents[0], documents[2], note):
        for keyword in ("PatientID", "PatientName", "PatientBirthDate", "StudyInstanceUID", "AccessionNumber"):
            assert instance.get(keyword) == photographs[0].get(keyword)
        (tmp_path / "instance.dcm").write_bytes(encode_dataset(instance))
        assert list_dciodvfy_errors(tmp_path / "instance.dcm", tmp_path) == []


def test_report_results_withdrawn_is_replaced_by_notice(batch_harness, faulty_pacs, photographs, monkeypatch):
    monkeypatch.setattr(fake_pipeline, "CONSTANT_FINDINGS", DISEASED_FINDINGS)
    batch_harness.run_batch()
    query = StudyQuery(accession=photographs[0].AccessionNumber)
    assert withdraw_study(batch_harness.context, query, "wrong patient", None) == 0
    first, notice = list_pdf_instances(faulty_pacs.list_instances())
    assert "Both eyes: suspected referable retinopathy." in read_pdf_text(first)
    assert "is withdrawn. Do not act on it." in read_pdf_text(notice)
    assert "retinopathy" not in read_pdf_text(notice)
    assert list_rejected_uids(faulty_pacs.list_instances()).count(first.SOPInstanceUID) == 1


def test_report_patient_corrected_before_send_never_names_previous_patient(batch_harness, faulty_pacs, photographs):
    faulty_pacs.faults["store"] = lambda dataset: 0xA700 if dataset.Modality == "DOC" else None
    batch_harness.run_batch()
    faulty_pacs.clear_faults()
    for instance in faulty_pacs.list_instances():
        instance.update({"PatientID": "MOVED-1", "PatientName": "Moved^Patient"})
    batch_harness.create_runner().run_query(StudyQuery())
    (document,) = list_pdf_instances(faulty_pacs.list_instances())
    assert document.PatientID == "MOVED-1"
    assert "Moved, Patient PATIENT ID MOVED-1" in read_pdf_text(document)


def test_report_study_deleted_from_pacs_does_not_recreate_study(batch_harness, faulty_pacs, photographs):
    batch_harness.run_batch()
    faulty_pacs.instances.clear()
    submit_grading(batch_harness, create_grading())
    batch_harness.run_batch()
    assert faulty_pacs.instances == {}


def test_report_missing_eye_waits_for_retake_outside_batch(batch_harness, faulty_pacs, single_photograph_study):
    batch_harness.update_settings(report={"pdf": False})
    batch_harness.run_batch()
    assert fetch_column(batch_harness, StudyReport.id) == []
    batch_harness.update_settings(report={})
    with batch_harness.database.begin_transaction() as session:
        session.execute(update(Case).values(report_due_at=datetime.now(UTC)))
    update_reports(batch_harness)
    assert list_pdf_instances(faulty_pacs.list_instances()) == []
    later = datetime.now(UTC) + timedelta(minutes=10)
    BatchRunner(create_site_context(batch_harness.settings, batch_harness.database, lambda: later)).update_reports()
    (document,) = list_pdf_instances(faulty_pacs.list_instances())
    assert "Right eye: not photographed; left eye: no referable disease detected." in read_pdf_text(document)


def test_report_ungradable_photographs_do_not_exclude_disease(batch_harness, faulty_pacs, photographs, monkeypatch):
    findings = replace(fake_pipeline.CONSTANT_FINDINGS, quality_defect="too blurred")
    monkeypatch.setattr(fake_pipeline, "CONSTANT_FINDINGS", findings)
    batch_harness.run_batch()
    (text,) = map(read_pdf_text, list_pdf_instances(faulty_pacs.list_instances()))
    assert "Neither eye could be screened, so disease is not excluded." in text
    assert "too blurred" in text
    assert "No referable" not in text


def test_report_damaged_before_send_is_issued_again(batch_harness, faulty_pacs, photographs):
    faulty_pacs.faults["store"] = lambda dataset: 0xA700 if dataset.Modality == "DOC" else None
    batch_harness.run_batch()
    faulty_pacs.clear_faults()
    (path,) = fetch_column(batch_harness, File.path, File.name == ArtifactName.STUDY_REPORT)
    (batch_harness.archive.root / path).write_bytes(b"damaged")
    assert batch_harness.run_batch().errors == []
    assert [document.InstanceNumber for document in list_pdf_instances(faulty_pacs.list_instances())] == [2]


def test_report_pacs_without_pdf_support_is_declined_without_error(batch_harness, faulty_pacs, photographs):
    faulty_pacs.faults["store"] = lambda dataset: 0x0122 if dataset.SOPClassUID == EncapsulatedPDFStorage else None
    assert batch_harness.run_batch().errors == []
    states = fetch_column(batch_harness, File.delivery_state, File.name == ArtifactName.STUDY_REPORT)
    assert states == [DeliveryState.DECLINED]
    assert not batch_harness.read_repository(has_pending_work)


def test_report_case_from_earlier_release_is_issued_only_after_verdict(batch_harness, faulty_pacs, photographs):
    batch_harness.update_settings(report={"pdf": False})
    batch_harness.run_batch()
    batch_harness.update_settings(report={})
    with batch_harness.database.begin_transaction() as session:
        session.execute(update(Case).values(report_due_at=datetime.now(UTC), reportable_after=datetime.now(UTC)))
    update_reports(batch_harness)
    assert list_pdf_instances(faulty_pacs.list_instances()) == []
    submit_grading(batch_harness, create_grading())
    update_reports(batch_harness)
    assert len(list_pdf_instances(faulty_pacs.list_instances())) == 1


def test_hold_until_review_verdict_releases_only_accepted_outlines(batch_harness, faulty_pacs, photographs):
    batch_harness.update_settings(report={"hold_until_review": True})
    assert batch_harness.run_batch().errors == []
    assert faulty_pacs.list_instances() == photographs
    assert not batch_harness.read_repository(has_pending_work)
    submit_grading(batch_harness, create_grading(segmentation_acceptable=False))
    update_reports(batch_harness)
    assert_results_stored_once(faulty_pacs.list_instances(), photographs[1:])
    assert list_rejected_uids(faulty_pacs.list_instances()) == []
    assert [item.VerificationFlag for item in list_pdf_instances(faulty_pacs.list_instances())] == ["VERIFIED"]


def test_hold_until_review_turned_off_releases_held_files(batch_harness, faulty_pacs, photographs):
    batch_harness.update_settings(report={"hold_until_review": True})
    batch_harness.run_batch()
    batch_harness.update_settings(report={})
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)


def test_rejected_outlines_are_withdrawn_and_case_stays_reviewed(batch_harness, faulty_pacs, photographs):
    batch_harness.run_batch()
    (preliminary,) = list_pdf_instances(faulty_pacs.list_instances())
    right_uids = [
        result.SOPInstanceUID
        for result in filter_results(faulty_pacs.list_instances())
        if get_source_uid(result) == photographs[0].SOPInstanceUID
    ]
    assert (photographs[0].ImageLaterality, len(right_uids)) == (Eye.RIGHT, 3)
    submit_grading(batch_harness, create_grading(Grade.MODERATE, Outcome.REFER, segmentation_acceptable=False))
    update_reports(batch_harness)
    assert batch_harness.run_batch().errors == []
    assert list_rejected_uids(faulty_pacs.list_instances()) == sorted([*right_uids, preliminary.SOPInstanceUID])
    assert "Outlined" not in read_pdf_text(list_pdf_instances(faulty_pacs.list_instances())[-1])
    assert batch_harness.read_repository(count_waiting_cases) == 0
