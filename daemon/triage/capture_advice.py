"""Tells the photographer whether a study needs more photographs. The advice never depends on a sign of disease."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from daemon.analysis.image_quality import find_quality_defect
from daemon.triage.case_rules import list_unseen_landmarks
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState, SkipReason
from storage.domain.triage import Reason
from storage.models.screening import Case, Photograph

MAX_CHECK_TIME = timedelta(minutes=2)
"""After this time without a result, the photographer is told not to wait."""
IGNORED_SKIP_REASONS = (SkipReason.NOT_PHOTOGRAPH, SkipReason.DUPLICATE, SkipReason.FILTERED)


class CaptureState(StrEnum):
    """In descending order of precedence: a study has the first state that either eye has."""

    RETAKE = "retake"
    CHECKING = "checking"
    UNCHECKED = "unchecked"
    MISSING = "missing"
    COMPLETE = "complete"


@dataclass(frozen=True)
class CaptureAdvice:
    state: CaptureState
    message: str


@dataclass(frozen=True)
class StudyAdvice:
    state: CaptureState
    advice_by_eye: dict[Eye, CaptureAdvice]

    @property
    def message(self) -> str:
        if self.state == CaptureState.COMPLETE:
            return "Both eyes complete."
        messages = (advice.message for advice in self.advice_by_eye.values() if advice.state != CaptureState.COMPLETE)
        return " ".join(dict.fromkeys(messages))


def get_study_advice(case: Case, now: datetime) -> StudyAdvice:
    photographs = [photograph for photograph in case.photographs if photograph.skip_reason not in IGNORED_SKIP_REASONS]
    advice_by_eye = {eye: _get_eye_advice(photographs, eye, now) for eye in Eye}
    state = min((advice.state for advice in advice_by_eye.values()), key=list(CaptureState).index)
    return StudyAdvice(state, advice_by_eye)


def _get_eye_advice(study_photographs: Sequence[Photograph], eye: Eye, now: datetime) -> CaptureAdvice:
    side = eye.name.lower()
    # A photograph of unknown laterality may belong to either eye.
    candidates = [photograph for photograph in study_photographs if photograph.laterality in (eye, None)]
    photographs = [photograph for photograph in candidates if photograph.laterality]
    usable_summaries = [
        photograph.current_summary
        for photograph in photographs
        if photograph.current_summary and not _find_defect(photograph)
    ]
    unseen_landmarks = list_unseen_landmarks(usable_summaries)
    if usable_summaries and not unseen_landmarks:
        return CaptureAdvice(CaptureState.COMPLETE, f"The {side} eye is complete.")
    if pending := [photograph for photograph in candidates if photograph.state == PhotographState.UNANALYSED]:
        if any(photograph.arrived_at and now - photograph.arrived_at < MAX_CHECK_TIME for photograph in pending):
            return CaptureAdvice(CaptureState.CHECKING, f"Checking the {side} eye.")
        return CaptureAdvice(CaptureState.UNCHECKED, f"The {side} eye has not been checked: judge it yourself.")
    if unseen_landmarks:
        return CaptureAdvice(
            CaptureState.RETAKE, f"Retake the {side} eye: show the {' and the '.join(unseen_landmarks)}."
        )
    if candidates:
        defect = _find_defect((photographs or candidates)[-1]) or "no side is recorded"
        return CaptureAdvice(CaptureState.RETAKE, f"Retake the {side} eye: {defect}.")
    return CaptureAdvice(CaptureState.MISSING, f"Photograph the {side} eye.")


def _find_defect(photograph: Photograph) -> str | None:
    """Return why a processed photograph cannot be used for its eye, or None if it can."""
    summary = photograph.current_summary
    if photograph.state == PhotographState.SKIPPED:
        return "not a single colour photograph of the fundus"
    if summary is None:
        return "the photograph could not be analysed"
    if Reason.UNGRADABLE in summary.reasons:
        return find_quality_defect(summary.quality, is_ungradable=True)
    if not summary.gradable:
        return "the photograph could not be assessed"
    if summary.predicted_laterality not in (None, photograph.laterality) and not photograph.corrected_eye:
        return "it looks like the other eye, so check the side"
    return None
