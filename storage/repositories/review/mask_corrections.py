"""Replaces a result's masks, and the files that are derived from them, by a reviewer's correction."""

from collections.abc import Sequence
from dataclasses import dataclass

from storage.domain.artifacts import MASK_DERIVED_NAMES, ResultArtifact
from storage.domain.events import EventType
from storage.domain.mask_edits import MaskEdits
from storage.domain.review import CaseGrading, Reading, User
from storage.domain.states import Remediation
from storage.models.screening import MaskCorrection, Photograph
from storage.repositories.review.coverage import list_latest_verdicts
from storage.repositories.review.queue import QueueEntry
from storage.repositories.review.verdicts import get_next_reading
from storage.repositories.transitions import attach_artifact, update_photograph
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.withdrawal import withdraw_file


@dataclass(frozen=True)
class AuthoredEdits:
    edits: MaskEdits
    reviewer_name: str
    full_name: str


def list_applicable_edits(
    unit: UnitOfWork, entry: QueueEntry, user: User, grading: CaseGrading
) -> list[tuple[Photograph, AuthoredEdits]]:
    """Return the edits that take effect if `grading` settles the case, at most one set for each photograph.

    An agreeing second reading adopts the first reader's edits of the photographs that it does not edit itself.
    """
    candidates = [AuthoredEdits(edits, user.name, user.full_name) for edits in grading.mask_edits]
    if get_next_reading(entry, user.name) == Reading.SECOND:
        (first,) = list_latest_verdicts(unit, entry.case, 1)
        if grading.agrees_with(first.grading):
            candidates[:0] = (AuthoredEdits(edits, first.reviewer_name, first.full_name) for edits in first.mask_edits)
    candidate_by_id = {candidate.edits.photograph_id: candidate for candidate in candidates}
    return [
        (photograph, candidate)
        for photograph in entry.case.photographs
        if (candidate := candidate_by_id.get(photograph.id)) and candidate.edits.mask_version == photograph.mask_version
    ]


def record_mask_correction(
    unit: UnitOfWork, photograph: Photograph, correction: MaskCorrection, artifacts: Sequence[ResultArtifact]
) -> None:
    """Add `correction` to the current result, enqueue its `artifacts`, and withdraw the instances that they replace.

    Those include the corrections of earlier results.
    """
    result = photograph.results[-1]
    with update_photograph(unit, photograph.id, EventType.MASKS_CORRECTED, actor=correction.reviewer_name):
        for file in photograph.files:
            is_replaced = file.result is result or bool(file.result and file.result.corrections)
            if is_replaced and file.name in MASK_DERIVED_NAMES:
                is_misfiled = file.remediation == Remediation.REFILE
                withdraw_file(file, Remediation.REJECT_INCORRECT if is_misfiled else Remediation.REJECT_OUTDATED)
        for artifact in artifacts:
            attach_artifact(photograph, artifact, result)
        result.corrections.append(correction)
