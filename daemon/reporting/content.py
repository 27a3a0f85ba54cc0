"""Derives what a case's report states. All sentences are clinical English."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from daemon.reporting.eye_findings import build_automated_findings, build_reviewed_findings
from daemon.reporting.wording import format_date
from storage.domain.dicom_entities import Eye
from storage.domain.follow_up import FollowUpPolicy, FollowUpStatus
from storage.domain.review import Grade
from storage.domain.study_report import Assessment, EyeFindings, ReportAuthor, ReportContent, ReportStatus
from storage.domain.triage import Reason
from storage.models.screening import Photograph
from storage.repositories.review.follow_up import get_follow_up
from storage.repositories.review.queue import QueueEntry
from storage.repositories.unit_of_work import UnitOfWork

WITHDRAWN_CONCLUSION = "The earlier report of this study is withdrawn. Do not act on it."
WITHDRAWN_ACTION = "Treat the patient as not screened, and await a new report"
REMARK_BY_REASON = {
    Reason.IDENTITY: "The patient's details are incomplete or were changed, and have yet to be checked.",
    Reason.LATERALITY: "A photograph may be labelled with the wrong side.",
}


def build_report_content(unit: UnitOfWork, entry: QueueEntry, policy: FollowUpPolicy) -> ReportContent:
    """Return the content for the case's present state. It does not depend on the time of the call."""
    case = entry.case
    withdrawn_content = ReportContent(
        patient=case.patient.identity,
        study_uid=case.study_uid,
        accession=case.accession,
        study_date=case.study_date,
        base_status=ReportStatus.WITHDRAWN,
        conclusion=WITHDRAWN_CONCLUSION,
        action=WITHDRAWN_ACTION,
    )
    follow_up = get_follow_up(unit, entry, policy)
    photographs = case.accepted_photographs
    verdict = entry.verdict
    has_result = any(photograph.current_result for photograph in photographs)
    is_withdrawn = not (verdict or has_result) and any(photograph.results for photograph in photographs)
    is_deleted = not has_result and any(photograph.missing_since for photograph in photographs)
    if is_withdrawn or is_deleted or follow_up.status == FollowUpStatus.EXCLUDED:
        return withdrawn_content
    content = replace(
        withdrawn_content, action=follow_up.action, outcome=follow_up.outcome, due_date=follow_up.due_date
    )
    if verdict and follow_up.status == FollowUpStatus.REVIEWED:
        grading = verdict.grading
        eyes = tuple(
            build_reviewed_findings(eye_grading, _filter_by_eye(photographs, eye_grading.eye))
            for eye_grading in sorted(grading.eyes, key=lambda eye_grading: eye_grading.eye != Eye.RIGHT)
        )
        return replace(
            content,
            base_status=ReportStatus.FINAL,
            conclusion=_conclude_reading(eyes),
            eyes=eyes,
            author=ReportAuthor(verdict.id, verdict.reviewer_name, verdict.full_name, verdict.created_at),
            remarks=(grading.note,) if grading.note else (),
        )
    sides = (*Eye, None) if _filter_by_eye(photographs, None) else tuple(Eye)
    eyes = tuple(build_automated_findings(side, _filter_by_eye(photographs, side)) for side in sides)
    summaries = [summary for photograph in photographs if (summary := photograph.current_summary)]
    return replace(
        content,
        base_status=ReportStatus.FINAL if follow_up.status == FollowUpStatus.AUTOMATED else ReportStatus.PRELIMINARY,
        conclusion=_conclude_analysis(eyes),
        eyes=eyes,
        remarks=tuple(_iterate_remarks(entry, policy)),
        screened_for=min((summary.screened_for for summary in summaries), key=len, default=()),
    )


def _filter_by_eye(photographs: Sequence[Photograph], eye: Eye | None) -> list[Photograph]:
    return [photograph for photograph in photographs if photograph.laterality == eye]


def _conclude_reading(eyes: Sequence[EyeFindings]) -> str:
    phrases = []
    for findings in eyes:
        is_ungradable = findings.grading is None or findings.grading.grade == Grade.UNGRADABLE
        diagnoses = (*findings.diagnoses, "ungradable") if is_ungradable else findings.diagnoses
        phrases.append(", ".join(diagnoses) or "no retinopathy")
    if phrases == ["ungradable"] * 2:
        return "Neither eye could be graded, so disease is not excluded."
    if phrases == ["no retinopathy"] * 2:
        return "No diabetic retinopathy is apparent in either eye."
    return _describe_eyes(eyes, phrases)


def _conclude_analysis(eyes: Sequence[EyeFindings]) -> str:
    if all(findings.assessment == Assessment.NOT_REFERABLE for findings in eyes):
        return "Automated screening detected no referable disease in either eye."
    if all(findings.assessment in (Assessment.UNGRADABLE, Assessment.NOT_PHOTOGRAPHED) for findings in eyes):
        return "Neither eye could be screened, so disease is not excluded."
    phrases = [
        ", ".join(findings.diagnoses) or findings.statements[0][0].lower() + findings.statements[0][1:]
        for findings in eyes
    ]
    return _describe_eyes(eyes, phrases)


def _describe_eyes(eyes: Sequence[EyeFindings], phrases: Sequence[str]) -> str:
    """Join one phrase for each eye into a sentence that starts with the worse eye."""
    if len(phrases) == 2 and phrases[0] == phrases[1]:
        return f"Both eyes: {phrases[0]}."
    ranked = sorted(zip(eyes, phrases, strict=True), key=lambda pair: -list(Assessment).index(pair[0].assessment))
    sentence = "; ".join(f"{findings.title.lower()}: {phrase}" for findings, phrase in ranked)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _iterate_remarks(entry: QueueEntry, policy: FollowUpPolicy) -> Iterator[str]:
    yield from (remark for reason, remark in REMARK_BY_REASON.items() if reason in entry.reasons)
    if verdict := entry.verdict:
        read_date = format_date(policy.get_local_date(verdict.created_at))
        grades = "; ".join(f"{eye.eye.name.lower()} eye: {eye.grade_label}" for eye in verdict.grading.eyes)
        yield (
            f"The study has changed since {verdict.full_name} read it on {read_date} ({grades}; "
            f"outcome: {verdict.outcome.label.lower()}), and awaits another reading."
        )
