"""Creates cases, and queues them for review according to the triage rule."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from sqlalchemy import ColumnElement, Select, String, cast, select, union, union_all

from storage.domain.dicom_entities import PatientIdentity, Study
from storage.domain.events import EventType
from storage.domain.review import Outcome
from storage.domain.states import PhotographState
from storage.domain.triage import BASE_URGENCY_BY_REASON, CaseTriageInput, PhotographTriageInput, Reason, TriageFlag
from storage.models.review import Review, Verdict
from storage.models.screening import Case, Patient, Photograph
from storage.repositories.review.coverage import list_latest_verdicts, list_uncovered_changes
from storage.repositories.unit_of_work import UnitOfWork


def get_or_create_patient(unit: UnitOfWork, identity: PatientIdentity) -> Patient:
    patient = unit.session.scalar(select(Patient).filter_by(**asdict(identity))) or Patient(**asdict(identity))
    unit.session.add(patient)
    unit.session.flush()
    return patient


def get_or_create_case(unit: UnitOfWork, study: Study) -> Case:
    patient = get_or_create_patient(unit, study.patient)
    case = unit.session.scalar(select(Case).filter_by(study_uid=study.uid, patient_id=patient.id)) or Case(
        study_uid=study.uid,
        patient=patient,
        study_date=study.date,
        accession=study.accession,
        description=study.description,
    )
    unit.session.add(case)
    unit.session.flush()
    return case


def list_study_cases(unit: UnitOfWork, study_uid: str) -> Sequence[Case]:
    return unit.session.scalars(select(Case).filter_by(study_uid=study_uid).order_by(Case.id)).all()


def list_related_cases(unit: UnitOfWork, case: Case) -> Sequence[Case]:
    """Return `case` and the cases with which its identity can conflict.

    Those share its Study Instance UID or a SOP Instance UID, or have its Patient ID in another patient record.
    """
    return unit.session.scalars(select(Case).where(_build_related_condition(case))).all()


def list_unflagged_related_cases(unit: UnitOfWork, case: Case) -> Sequence[Case]:
    """Return the related cases whose triage a new identity conflict can change.

    Thousands of cases may share a placeholder Patient ID, and all but the newest are flagged already.
    """
    is_processed = Case.photographs.any((Photograph.state != PhotographState.UNANALYSED) | Photograph.results.any())
    statement = select(Case).where(
        _build_related_condition(case), ~build_reason_condition(Reason.IDENTITY), is_processed
    )
    return unit.session.scalars(statement).all()


def list_cases_by_identifier(unit: UnitOfWork, patient: Patient) -> Sequence[Case]:
    """Return the cases of all patient records with the Patient ID and issuer of `patient`."""
    return unit.session.scalars(select(Case).where(Case.id.in_(_select_case_ids_by_identifier(patient)))).all()


def list_queued_cases(unit: UnitOfWork) -> Sequence[Case]:
    """Return the cases that triage has queued, most urgent first."""
    return unit.session.scalars(select(Case).where(Case.urgency >= 0).order_by(Case.urgency.desc())).all()


def list_queued_study_uids(unit: UnitOfWork, pacs: str, limit: int) -> list[str]:
    """Return the study UIDs of the most urgent cases from `pacs`, excluding quality-control samples."""
    is_from_pacs = Case.photographs.any(Photograph.pacs == pacs)
    statement = select(Case.study_uid).where(Case.urgency > 0, is_from_pacs).order_by(Case.urgency.desc()).limit(limit)
    return list(unit.session.scalars(statement))


def build_waiting_condition() -> ColumnElement[bool]:
    """Match the cases that await review. A case that has had only a first reading waits even without triage flags."""
    # In a union, each branch uses its index. With OR, PostgreSQL scans all cases.
    branches = (select(Case.id).where(Case.urgency >= 0), select(Review.case_id).where(Review.first_reader > ""))
    return Case.id.in_(union_all(*(branch.correlate(None) for branch in branches)))


def build_reason_condition(reason: Reason) -> ColumnElement[bool]:
    """Match the cases that have a triage flag with `reason`."""
    # The pattern comes from the serialiser that writes the column. Quotes in a message are escaped, so never match.
    pattern = json.dumps({"reason": reason}).strip("{}")
    return cast(Case.triage_flags, String).contains(pattern, autoescape=True)


def update_case_triage(unit: UnitOfWork, cases: Iterable[Case]) -> None:
    """Apply the triage rule, and queue or dequeue each case.

    `unit.triage_rule` is `daemon.triage.case_rules.triage_case`, which is injected because storage cannot import
    daemon. There is no queue table: a case is queued while `Case.urgency` is not None.

    A case that has been read is queued again only for a change that the reading does not cover. Such a change also
    voids readings that are not yet final, so that no reader is counted as agreeing on what they did not see.
    """
    for case in dict.fromkeys(cases):
        flags = list(unit.triage_rule(_build_case_triage_input(unit, case)))
        review = unit.session.scalar(select(Review).filter_by(case_id=case.id))
        latest_verdict = next(iter(list_latest_verdicts(unit, case, 1)), None) if review else None
        if review and latest_verdict:
            changes = list_uncovered_changes(case, latest_verdict, flags)
            if changes:
                review.first_reader = review.second_reader = None
            elif not review.first_reader and review.verdict is not latest_verdict:
                changes = ["The last reading no longer stands."]
            if changes:
                flags = [flag for flag in flags if flag.reason != Reason.QUALITY_CONTROL]
                flags += map(Reason.REOPENED.create_flag, changes)
        flags.sort(key=lambda flag: -flag.urgency)
        previous_state = (case.triage_flags, case.urgency)
        set_case_queue_state(unit, case, flags, latest_verdict)
        is_queued = case.urgency is not None
        if (case.triage_flags, case.urgency) != previous_state and (is_queued or previous_state[1] is not None):
            reasons = ", ".join(dict.fromkeys(flag.reason for flag in flags))
            unit.record_event(EventType.QUEUED if is_queued else EventType.UNQUEUED, reasons, case_id=case.id)


def set_case_queue_state(unit: UnitOfWork, case: Case, flags: list[TriageFlag], latest_verdict: Verdict | None) -> None:
    """Store `flags`, which are most urgent first, and derive the case's urgency and queue time.

    A reading that awaits another keeps the case queued, and ranks with FINDINGS if it refers the patient.
    """
    urgencies = [flag.urgency for flag in flags]
    is_settled = False
    if latest_verdict and latest_verdict.report_uid:
        is_settled = all(flag.reason != Reason.REOPENED for flag in flags)
    elif latest_verdict:
        is_referred = latest_verdict.outcome == Outcome.REFER or any(eye.referable for eye in latest_verdict.eyes)
        urgencies.append(BASE_URGENCY_BY_REASON[Reason.FINDINGS] if is_referred else 0)
    case.triage_flags = flags
    case.urgency = None if is_settled else max(urgencies, default=None)
    case.queued_at = None if case.urgency is None else case.queued_at or unit.now


def _build_case_triage_input(unit: UnitOfWork, case: Case) -> CaseTriageInput:
    photographs = tuple(map(_build_photograph_triage_input, case.photographs))
    return CaseTriageInput(case.study_uid, photographs, _has_identity_conflict(unit, case), case.has_other_modality)


def _build_photograph_triage_input(photograph: Photograph) -> PhotographTriageInput:
    # A PACS may omit a photograph by mistake, which must not lower the urgency of its case.
    result = photograph.latest_result if photograph.missing_since else photograph.current_result
    # While a photograph awaits reanalysis, it is triaged as analysed, by its latest result.
    awaits_reanalysis = result is not None and photograph.state == PhotographState.UNANALYSED
    state = PhotographState.UNSENT if awaits_reanalysis else photograph.state
    summary = result.summary if result else None
    return PhotographTriageInput(
        state,
        photograph.message,
        photograph.corrected_eye or photograph.eye,
        summary,
        photograph.skip_reason,
        photograph.sop_class,
    )


def _has_identity_conflict(unit: UnitOfWork, case: Case) -> bool:
    """Return True if the Patient ID is empty or was changed, or if a related case names a different patient."""
    patient = case.patient
    if not patient.identifier or case.reassigned:
        return True
    is_different = (
        (Patient.identifier != patient.identifier)
        | (Patient.name != patient.name)
        | (Patient.birth_date != patient.birth_date)
    )
    statement = select(Case.id).join(Patient).where(_build_related_condition(case), is_different)
    return unit.session.scalar(statement.limit(1)) is not None


def _build_related_condition(case: Case) -> ColumnElement[bool]:
    sop_uids = [photograph.sop_uid for photograph in case.photographs]
    branches = (
        select(Case.id).filter_by(study_uid=case.study_uid),
        _select_case_ids_by_identifier(case.patient).where(Patient.id != case.patient.id),
        select(Photograph.case_id).where(Photograph.sop_uid.in_(sop_uids)),
    )
    return Case.id.in_(union(*(branch.correlate(None) for branch in branches)))


def _select_case_ids_by_identifier(patient: Patient) -> Select[int]:
    statement = select(Case.id).join(Patient).filter_by(identifier=patient.identifier, issuer=patient.issuer)
    return statement.where(Patient.identifier != "")
