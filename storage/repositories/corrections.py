"""Applies corrections from headers that were just retrieved. Only this module changes a retrieved case's patient."""

from collections.abc import Mapping

from sqlalchemy import select

from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye, PatientIdentity, Study
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.states import DeliveryState, PhotographState, Remediation
from storage.models.screening import Case, FormerPatient, Patient, Photograph
from storage.repositories.case_merge import merge_cases
from storage.repositories.cases import (
    get_or_create_case,
    get_or_create_patient,
    list_cases_by_identifier,
    list_related_cases,
    update_case_triage,
)
from storage.repositories.transitions import transition_photograph, update_photograph
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.withdrawal import (
    LATERALITY_CORRECTED_REASON,
    record_case_correction,
    schedule_remediation,
    withdraw_photographs,
    withdraw_verdicts,
)


def apply_patient_corrections(unit: UnitOfWork, study_by_photograph_id: Mapping[int, Study]) -> bool:
    """Assign each photograph to the patient in its header, and return whether anything changed.

    A case whose headers agree is corrected as a whole. Otherwise, the photographs of another patient leave it.
    """
    is_changed = False
    for photograph_id, study in study_by_photograph_id.items():
        photograph = unit.session.get_one(Photograph, photograph_id)
        case = photograph.case
        if study.patient == case.patient.identity:
            continue
        if all(study_by_photograph_id.get(sibling.id, study).patient == study.patient for sibling in case.photographs):
            _correct_case(unit, case, study, photograph.pacs)
            is_changed = True
        else:
            is_changed |= move_photograph_if_reassigned(unit, photograph, study)
    return is_changed


def move_photograph_if_reassigned(unit: UnitOfWork, photograph: Photograph, study: Study) -> bool:
    """If `study` names another Patient ID, move the photograph to that patient's case and return True."""
    previous_case = photograph.case
    if not _is_reassignment(previous_case.patient.identity, study.patient, photograph.pacs):
        return False
    case = get_or_create_case(unit, study)
    reason = _describe_correction(photograph.pacs, previous_case.patient, case.patient)
    # A verdict on the previous case rests on the eyes of two patients.
    withdraw_verdicts(unit, previous_case, SYSTEM_ACTOR, reason)
    record_case_correction(previous_case)
    record_case_correction(case)
    _schedule_refiling(photograph)
    former_patient_ids = unit.session.scalars(select(FormerPatient.patient_id).filter_by(case_id=previous_case.id))
    for patient_id in {previous_case.patient_id, *former_patient_ids}:
        unit.session.add(FormerPatient(case_id=case.id, patient_id=patient_id))
    photograph.case = case
    case.corrected = case.reassigned = True
    unit.session.flush()
    for changed_case in (previous_case, case):
        unit.record_event(EventType.CORRECTED, reason, case_id=changed_case.id)
        update_case_triage(unit, [changed_case])
    return True


def apply_laterality_correction(unit: UnitOfWork, photograph_id: int, eye: Eye | None) -> bool:
    """If the header's laterality `eye` has changed, withdraw what rests on the old one and return True.

    The archived source is discarded, so the photograph is retrieved and analysed again.
    """
    photograph = unit.session.get_one(Photograph, photograph_id)
    if eye == photograph.eye or photograph.state == PhotographState.SKIPPED:
        return False
    withdraw_photographs(unit, [photograph_id], SYSTEM_ACTOR, LATERALITY_CORRECTED_REASON)
    with update_photograph(unit, photograph_id, EventType.REOPENED, LATERALITY_CORRECTED_REASON):
        for file in photograph.files:
            if file.name == ArtifactName.SOURCE:
                unit.session.delete(file)
        unit.session.flush()
        unit.session.expire(photograph, ["files"])
        photograph.eye = eye
        photograph.corrected_eye = None
        photograph.stale = True
        transition_photograph(photograph, PhotographState.UNANALYSED)
    update_case_triage(unit, [photograph.case])
    return True


def _correct_case(unit: UnitOfWork, case: Case, study: Study, pacs: str) -> None:
    previous_patient = case.patient
    patient = get_or_create_patient(unit, study.patient)
    is_reassigned = _is_reassignment(previous_patient.identity, study.patient, pacs)
    if is_reassigned:
        for photograph in case.photographs:
            _schedule_refiling(photograph)
        case.listed_identifier = None
    if existing_case := unit.session.scalar(select(Case).filter_by(study_uid=case.study_uid, patient_id=patient.id)):
        merge_cases(unit, case, existing_case)
    unit.session.add(FormerPatient(case_id=case.id, patient_id=previous_patient.id))
    case.patient = patient
    case.accession = study.accession or case.accession
    case.corrected = True
    case.reassigned |= is_reassigned
    record_case_correction(case, Remediation.REJECT_INCORRECT if is_reassigned else Remediation.REJECT_OUTDATED)
    unit.record_event(EventType.CORRECTED, _describe_correction(pacs, previous_patient, patient), case_id=case.id)
    update_case_triage(unit, [*list_related_cases(unit, case), *list_cases_by_identifier(unit, previous_patient)])


def _is_reassignment(previous: PatientIdentity, current: PatientIdentity, pacs: str) -> bool:
    """Return True if the Patient ID changed, or one explicit issuer was replaced by another."""
    return previous.identifier != current.identifier or len({previous.issuer, current.issuer} - {pacs}) > 1


def _schedule_refiling(photograph: Photograph) -> None:
    for file in photograph.files:
        if file.delivery_state not in (None, DeliveryState.WITHDRAWN) and file.name != ArtifactName.REJECTION_NOTE:
            schedule_remediation(file, Remediation.REFILE)


def _describe_correction(pacs: str, previous_patient: Patient, patient: Patient) -> str:
    return f'PACS "{pacs}" changed its patient from record {previous_patient.id} to record {patient.id}.'
