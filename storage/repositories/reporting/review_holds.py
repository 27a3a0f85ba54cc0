"""The model's DICOM instances that wait for a review, and those that a reviewer has rejected."""

from sqlalchemy import select

from storage.domain.events import EventType
from storage.domain.states import DeliveryState, PhotographState, Remediation
from storage.models.screening import Case, File, Photograph
from storage.repositories.review.queue import QueueEntry, find_entry
from storage.repositories.transitions import transition_file, update_photograph
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.withdrawal import withdraw_file

OUTLINES_REJECTED_REASON = "The reviewer rejected the outlines."


def is_review_outstanding(entry: QueueEntry) -> bool:
    """Return True if the case is queued, or may be queued once its other photographs are analysed."""
    return entry.is_waiting or any(
        photograph.state == PhotographState.UNANALYSED for photograph in entry.case.photographs
    )


def hold_result_files(unit: UnitOfWork, photograph_id: int) -> None:
    """Set the photograph's DUE result files to HELD, if a review of its case is outstanding."""
    photograph = unit.session.get_one(Photograph, photograph_id)
    entry = find_entry(unit, photograph.case_id)
    if entry and is_review_outstanding(entry):
        _transition_result_files(unit, photograph, DeliveryState.DUE, DeliveryState.HELD, EventType.HELD)


def release_result_files(unit: UnitOfWork, case: Case) -> None:
    for photograph in case.photographs:
        _transition_result_files(unit, photograph, DeliveryState.HELD, DeliveryState.DUE, EventType.DUE)


def list_held_case_ids(unit: UnitOfWork) -> list[int]:
    statement = select(Photograph.case_id).join(File).where(File.delivery_state == DeliveryState.HELD)
    return sorted(set(unit.session.scalars(statement)))


def withdraw_rejected_outlines(unit: UnitOfWork, entry: QueueEntry) -> None:
    """Withdraw the instances of each result whose outlines the standing verdict rejects. The results remain.

    The rating concerns the model's outlines, so a result whose masks a reviewer has corrected is kept.
    """
    verdict = entry.verdict
    if verdict is None:
        return
    rejected_eyes = {eye.eye for eye in verdict.eyes if eye.segmentation_acceptable is False}
    result_ids = {covered.result_id for covered in verdict.coverage.photographs if covered.eye in rejected_eyes}
    for photograph in entry.case.photographs:
        rejected_ids = {
            result.id for result in photograph.results if result.id in result_ids and not result.corrections
        }
        for file in photograph.files:
            if file.result_id in rejected_ids and file.delivery_state not in (None, DeliveryState.WITHDRAWN):
                with update_photograph(
                    unit, photograph.id, EventType.FILE_WITHDRAWN, OUTLINES_REJECTED_REASON, artifact_name=file.name
                ):
                    withdraw_file(file, Remediation.REJECT_OUTDATED)


def _transition_result_files(
    unit: UnitOfWork,
    photograph: Photograph,
    current_state: DeliveryState,
    new_state: DeliveryState,
    event_type: EventType,
) -> None:
    files = [file for file in photograph.files if file.result_id and file.delivery_state == current_state]
    for file in files:
        with update_photograph(unit, photograph.id, event_type, artifact_name=file.name):
            transition_file(file, new_state)
