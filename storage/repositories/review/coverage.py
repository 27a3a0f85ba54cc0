"""Records what a verdict covers, and finds what has changed since. Only those changes reopen a case."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select

from storage.domain.coverage import CoveredPhotograph, VerdictCoverage
from storage.domain.review import SideCorrection
from storage.domain.states import PhotographState, SkipReason
from storage.domain.triage import URGENCY_BAND_WIDTH, Reason, TriageFlag
from storage.models.review import Verdict
from storage.models.screening import Case, Photograph
from storage.repositories.unit_of_work import UnitOfWork

DERIVED_REASONS = frozenset(
    {Reason.QUALITY_CONTROL, Reason.MISSING_FIELD, Reason.MISSING_EYE, Reason.FAILED, Reason.NOT_SCREENED}
)
"""These follow from the set of photographs, which is compared directly, so they never reopen a case themselves."""
NEW_REASON_MESSAGE = "There is a reason for review that the last reader did not see."


def list_latest_verdicts(unit: UnitOfWork, case: Case, limit: int) -> Sequence[Verdict]:
    """Return the case's most recent readings, whether final or not, newest first."""
    statement = select(Verdict).filter_by(case_id=case.id).order_by(Verdict.id.desc()).limit(limit)
    return unit.session.scalars(statement).all()


def build_coverage(case: Case, side_corrections: Sequence[SideCorrection]) -> VerdictCoverage:
    corrected_eyes = {correction.photograph_id: correction.eye for correction in side_corrections}
    photographs = tuple(
        CoveredPhotograph(
            id=photograph.id,
            digest=photograph.digest,
            result_id=photograph.current_result.id if photograph.current_result else None,
            urgency_by_reason=_get_urgency_by_reason(photograph),
            header_eye=photograph.eye,
            eye=corrected_eyes.get(photograph.id, photograph.uncorrected_laterality),
            is_side_corrected=photograph.id in corrected_eyes,
        )
        for photograph in case.photographs
    )
    return VerdictCoverage(case.patient.id, photographs)


def list_uncovered_changes(case: Case, verdict: Verdict, flags: Sequence[TriageFlag]) -> list[str]:
    """Return a sentence, in clinical English, for each kind of change that `verdict` does not cover.

    Args:
        flags: The present output of the triage rule. Their wording and scores are ignored.
    """
    return list(dict.fromkeys(_iterate_changes(case, verdict, flags)))


def _iterate_changes(case: Case, verdict: Verdict, flags: Sequence[TriageFlag]) -> Iterator[str]:
    if verdict.coverage.patient_id != case.patient.id:
        yield "The patient's details were changed after the last reading."
    covered_by_id = {covered.id: covered for covered in verdict.coverage.photographs}
    if covered_by_id.keys() - {photograph.id for photograph in case.photographs}:
        yield "A photograph was moved to another case after the last reading."
    for photograph in filter(_is_reviewable, case.photographs):
        if covered := covered_by_id.get(photograph.id):
            yield from _iterate_photograph_changes(photograph, covered, verdict)
        else:
            yield "A photograph was added after the last reading."
    photograph_reasons = {reason for photograph in case.photographs for reason in _get_urgency_by_reason(photograph)}
    case_reasons = {flag.reason for flag in flags} - photograph_reasons - DERIVED_REASONS
    if not case_reasons <= set(verdict.reasons.split()):
        yield NEW_REASON_MESSAGE


def _iterate_photograph_changes(photograph: Photograph, covered: CoveredPhotograph, verdict: Verdict) -> Iterator[str]:
    if photograph.digest != covered.digest:
        yield "A photograph arrived or was replaced after the last reading."
    elif photograph.current_result and covered.result_id is None:
        yield "A photograph was analysed after the last reading."
    elif any(
        reason not in covered.urgency_by_reason
        or urgency // URGENCY_BAND_WIDTH > covered.urgency_by_reason[reason] // URGENCY_BAND_WIDTH
        for reason, urgency in _get_urgency_by_reason(photograph).items()
    ):
        yield NEW_REASON_MESSAGE

    is_rejected = any(eye.eye == covered.eye and eye.segmentation_acceptable is False for eye in verdict.eyes)
    if covered.result_id and not photograph.current_result and not is_rejected:
        yield "A result was withdrawn after the last reading."

    # A reviewer's correction overrides the header that they saw, but not a later change of that header.
    is_overridden = covered.is_side_corrected and photograph.eye == covered.header_eye
    if not is_overridden and photograph.uncorrected_laterality not in (None, covered.eye):
        yield "The side of a photograph was changed after the last reading."


def _is_reviewable(photograph: Photograph) -> bool:
    """Return False while the photograph awaits its first analysis, and if it is not a screening photograph."""
    if photograph.state == PhotographState.UNANALYSED:
        return photograph.latest_result is not None
    if photograph.state != PhotographState.SKIPPED or photograph.skip_reason == SkipReason.UNSUPPORTED:
        return True
    is_attempt = photograph.skip_reason in (SkipReason.MONOCHROME, SkipReason.NOT_FUNDUS)
    return is_attempt and all(sibling.state == PhotographState.SKIPPED for sibling in photograph.case.photographs)


def _get_urgency_by_reason(photograph: Photograph) -> dict[Reason, int]:
    flags = photograph.latest_result.summary.triage_flags if photograph.latest_result else ()
    return {flag.reason: flag.urgency for flag in sorted(flags, key=lambda flag: flag.urgency)}
