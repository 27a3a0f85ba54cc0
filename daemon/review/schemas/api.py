"""Response models of the JSON API. Class and field names appear in the OpenAPI document, and are released."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import date, datetime

from pydantic import BaseModel

from storage.domain.coverage import VerdictCoverage
from storage.domain.dicom_entities import Eye
from storage.domain.follow_up import FollowUp, FollowUpPolicy, FollowUpStatus
from storage.domain.grading_scales import EnglishGrade, OtherDisease
from storage.domain.result_summary import ResultSummary
from storage.domain.review import Grade, Outcome, Reading
from storage.domain.states import PhotographState
from storage.models.review import Verdict
from storage.models.screening import Photograph
from storage.repositories.review.follow_up import list_follow_ups
from storage.repositories.review.queue import QueueEntry
from storage.repositories.review.search import get_change_times
from storage.repositories.review.verdicts import list_visible_verdicts
from storage.repositories.unit_of_work import UnitOfWork

type State = PhotographState


class Person(BaseModel):
    """A patient's identity. The issuer defaults to the name of the PACS."""

    issuer: str
    identifier: str
    name: str
    birth_date: str


class Concern(BaseModel):
    """A triage flag: one reason for which a case is queued."""

    reason: str
    sentence: str
    urgency: int


class EyeOpinion(BaseModel):
    """A reviewer's grading of one eye."""

    eye: Eye
    grade: Grade
    oedema: bool = False
    glaucoma_suspect: bool = False
    segmentation_acceptable: bool | None = None
    english_grade: EnglishGrade | None = None
    laser_scars: bool | None = None
    other_diseases: tuple[OtherDisease, ...] = ()
    visual_acuity: str = ""


class VerdictResource(BaseModel):
    id: int
    case: int
    at: datetime
    who: str
    reading: Reading
    outcome: Outcome
    note: str
    eyes: tuple[EyeOpinion, ...]
    report_uid: str | None
    withdrawn_at: datetime | None
    recall_months: int | None
    coverage: VerdictCoverage


class PhotographResource(BaseModel):
    id: int
    sop_uid: str
    eye: Eye | None
    camera: str
    state: State
    message: str
    result: ResultSummary | None
    corrected_segments: list[str]


class FollowUpResource(BaseModel):
    """The outcome and due date of a case, whether or not it has been read."""

    status: FollowUpStatus
    outcome: Outcome | None
    action: str
    due_date: date | None


class CaseSummary(BaseModel):
    id: int
    patient: Person
    study_uid: str
    study_date: date | None
    accession: str
    status: str
    waiting: bool
    urgency: int | None
    queued_at: datetime | None
    reasons: list[str]
    concerns: list[Concern]
    verdict: VerdictResource | None
    follow_up: FollowUpResource
    changed_at: datetime | None


class CaseDetail(CaseSummary):
    photographs: list[PhotographResource]
    history: list[VerdictResource]


class CaseList(BaseModel):
    total: int
    cases: list[CaseSummary]


def build_case_summaries(unit: UnitOfWork, entries: Sequence[QueueEntry], policy: FollowUpPolicy) -> list[CaseSummary]:
    change_times = get_change_times(unit, [entry.case.id for entry in entries])
    return [
        _build_case_summary(entry, follow_up, change_times.get(entry.case.id))
        for entry, follow_up in zip(entries, list_follow_ups(unit, entries, policy), strict=True)
    ]


def _build_case_summary(entry: QueueEntry, follow_up: FollowUp, changed_at: datetime | None) -> CaseSummary:
    case = entry.case
    return CaseSummary(
        id=case.id,
        follow_up=FollowUpResource(**asdict(follow_up), action=follow_up.action),
        changed_at=changed_at,
        patient=Person(**asdict(case.patient.identity)),
        study_uid=case.study_uid,
        study_date=case.study_date,
        accession=case.accession,
        status="Waiting for review" if entry.is_waiting else "Reviewed" if entry.verdict else case.screening_notice,
        waiting=entry.is_waiting,
        urgency=case.urgency,
        queued_at=case.queued_at,
        reasons=[reason.value for reason in entry.reasons],
        concerns=[
            Concern(reason=flag.reason.value, sentence=flag.message, urgency=flag.urgency) for flag in case.triage_flags
        ],
        verdict=build_verdict_resource(entry.verdict) if entry.verdict else None,
    )


def build_case_detail(unit: UnitOfWork, entry: QueueEntry, policy: FollowUpPolicy) -> CaseDetail:
    return CaseDetail(
        **dict(build_case_summaries(unit, [entry], policy)[0]),
        photographs=[_build_photograph_resource(photograph) for photograph in entry.case.photographs],
        history=[build_verdict_resource(verdict) for verdict in list_visible_verdicts(unit, entry)],
    )


def build_verdict_resource(verdict: Verdict) -> VerdictResource:
    return VerdictResource(
        id=verdict.id,
        case=verdict.case_id,
        at=verdict.created_at,
        who=verdict.reviewer_name,
        reading=verdict.reading,
        outcome=verdict.outcome,
        note=verdict.note,
        eyes=tuple(EyeOpinion(**asdict(grading)) for grading in verdict.grading.eyes),
        report_uid=verdict.report_uid,
        withdrawn_at=verdict.withdrawn_at,
        recall_months=verdict.recall_months,
        coverage=verdict.coverage,
    )


def _build_photograph_resource(photograph: Photograph) -> PhotographResource:
    return PhotographResource(
        id=photograph.id,
        sop_uid=photograph.sop_uid,
        eye=photograph.laterality,
        camera=photograph.camera,
        state=photograph.state,
        message=photograph.message,
        result=photograph.corrected_summary,
        corrected_segments=photograph.current_correction.labels if photograph.current_correction else [],
    )
