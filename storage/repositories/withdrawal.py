"""Withdraws results, verdicts and files. This changes only the database: the sender then informs the PACS."""

from collections.abc import Collection

from sqlalchemy import select

from storage.domain.artifacts import ArtifactName, is_verdict_report_name
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.states import (
    IN_FLIGHT_DELIVERY_STATES,
    REJECTIONS,
    DeliveryState,
    PhotographState,
    Remediation,
    SkipReason,
)
from storage.models.review import Review, Verdict
from storage.models.screening import Case, File, Photograph, Result
from storage.repositories.cases import update_case_triage
from storage.repositories.transitions import reinstate_file, transition_file, transition_photograph, update_photograph
from storage.repositories.unit_of_work import UnitOfWork

WITHDRAWN_MESSAGE = "Its result was withdrawn."
ORPHANED_MESSAGE = "The PACS no longer holds the photograph, which may have been filed under the wrong patient."
REJECTED_MESSAGE = "A rejection note in the PACS rejects it."
LATERALITY_CORRECTED_REASON = "The PACS corrected its laterality."


def withdraw_file(file: File, remediation: Remediation) -> None:
    """Stop delivering `file`. If the PACS may hold it, schedule `remediation`, which selects the rejection note."""
    if file.delivery_state in (None, DeliveryState.WITHDRAWN):
        return
    may_be_stored = file.sent_at is not None or file.delivery_state in IN_FLIGHT_DELIVERY_STATES
    transition_file(file, DeliveryState.WITHDRAWN)
    schedule_remediation(file, remediation if may_be_stored else Remediation.RETIRED)


def schedule_remediation(file: File, remediation: Remediation | None) -> None:
    file.remediation = remediation
    file.store_failure_count = 0


def record_case_correction(case: Case, remediation: Remediation = Remediation.REJECT_INCORRECT) -> None:
    """Mark everything that summarises `case` as outdated, and withdraw its study-level documents."""
    case.correction_count += 1
    for photograph in case.photographs:
        for file in photograph.files:
            if not (file.result_id or file.name == ArtifactName.REJECTION_NOTE or is_verdict_report_name(file.name)):
                withdraw_file(file, remediation)


def withdraw_superseded_result(unit: UnitOfWork, photograph_id: int, result_id: int, actor: str, reason: str) -> None:
    with update_photograph(unit, photograph_id, EventType.WITHDRAWN, reason, actor=actor) as photograph:
        _withdraw_result(unit, photograph, unit.session.get_one(Result, result_id), Remediation.REJECT_OUTDATED)


def withdraw_photographs(unit: UnitOfWork, photograph_ids: Collection[int], actor: str, reason: str) -> None:
    """Withdraw all results of the photographs and the verdicts of their cases, and queue those cases."""
    cases = []
    for photograph_id in photograph_ids:
        with update_photograph(unit, photograph_id, EventType.WITHDRAWN, reason, actor=actor) as photograph:
            _reinstate_results(photograph)  # They may still be in the PACS, and have had no rejection note.
            for result in photograph.results:
                _withdraw_result(unit, photograph, result, Remediation.REJECT_INCORRECT)
            if photograph.state != PhotographState.SKIPPED:
                transition_photograph(photograph, PhotographState.FAILED, WITHDRAWN_MESSAGE)
                photograph.attempts = 0
            cases.append(photograph.case)
    for case in dict.fromkeys(cases):
        withdraw_verdicts(unit, case, actor, reason)
        record_case_correction(case)
        update_case_triage(unit, [case])


def withdraw_verdicts(unit: UnitOfWork, case: Case, actor: str, reason: str) -> None:
    """Withdraw every reading of `case`, with its report. The caller queues the case."""
    verdicts = unit.session.scalars(select(Verdict).filter_by(case_id=case.id, withdrawn_at=None)).all()
    if not verdicts:
        return
    for verdict in verdicts:
        verdict.withdrawn_at = unit.now
        verdict.report_due = False
        if verdict.report_uid and (file := unit.session.scalar(select(File).filter_by(sop_uid=verdict.report_uid))):
            with update_photograph(unit, file.photograph_id, EventType.FILE_WITHDRAWN, artifact_name=file.name):
                withdraw_file(file, Remediation.REJECT_INCORRECT)
    if review := unit.session.scalar(select(Review).filter_by(case_id=case.id)):
        review.verdict = review.first_reader = review.second_reader = None
    unit.record_event(EventType.VERDICT_WITHDRAWN, reason, actor=actor, case_id=case.id)


def reject_photograph(unit: UnitOfWork, photograph_id: int) -> None:
    """Exclude a photograph that another system's rejection note references, and withdraw what rests on it."""
    photograph = unit.session.get_one(Photograph, photograph_id)
    if photograph.results:
        withdraw_photographs(unit, [photograph_id], SYSTEM_ACTOR, REJECTED_MESSAGE)
    with update_photograph(unit, photograph_id, EventType.SKIPPED, REJECTED_MESSAGE):
        transition_photograph(photograph, PhotographState.SKIPPED, REJECTED_MESSAGE, SkipReason.REJECTED)
    update_case_triage(unit, [photograph.case])


def withdraw_orphaned_results(unit: UnitOfWork, photograph_id: int) -> None:
    """Stop delivery for a photograph that its PACS no longer lists, and queue its case for review.

    No rejection note is sent, because that would create a deleted study again. `reinstate_photograph` reverts this.
    Earlier results that were delivered remain active.
    """
    with update_photograph(unit, photograph_id, EventType.WITHDRAWN, ORPHANED_MESSAGE) as photograph:
        in_flight_result_ids = {
            file.result_id for file in photograph.files if file.delivery_state in IN_FLIGHT_DELIVERY_STATES
        }
        for result in photograph.results:
            if not result.withdrawn_at and (result is photograph.latest_result or result.id in in_flight_result_ids):
                result.withdrawn_at = photograph.missing_since = photograph.missing_since or unit.now
                for file in photograph.files:
                    if file.result is result and file.delivery_state != DeliveryState.WITHDRAWN:
                        transition_file(file, DeliveryState.WITHDRAWN)
        if photograph.state == PhotographState.SKIPPED and photograph.skip_reason == SkipReason.REJECTED:
            return
        transition_photograph(photograph, PhotographState.FAILED, f"{WITHDRAWN_MESSAGE} {ORPHANED_MESSAGE}")
        photograph.case.correction_count += 1
        update_case_triage(unit, [photograph.case])


def reinstate_photograph(unit: UnitOfWork, photograph_id: int) -> None:
    """Revert `withdraw_orphaned_results`, because the PACS lists the photograph again."""
    with update_photograph(unit, photograph_id, EventType.REINSTATED) as photograph:
        _reinstate_results(photograph)
        for file in photograph.files:
            if file.delivery_state == DeliveryState.WITHHELD and file.result_id is None:
                transition_file(file, DeliveryState.DUE)
        if photograph.state == PhotographState.FAILED:
            transition_photograph(photograph, PhotographState.UNSENT)
        photograph.case.correction_count += 1
    update_case_triage(unit, [photograph.case])


def _withdraw_result(unit: UnitOfWork, photograph: Photograph, result: Result, remediation: Remediation) -> None:
    result.withdrawn_at = result.withdrawn_at or unit.now
    for file in photograph.files:
        if file.result is result:
            withdraw_file(file, remediation)


def _reinstate_results(photograph: Photograph) -> None:
    for result in photograph.results:
        if photograph.missing_since and result.withdrawn_at == photograph.missing_since:
            result.withdrawn_at = None
            for file in photograph.files:
                if file.result is result and file.remediation not in (*REJECTIONS, Remediation.RETIRED):
                    reinstate_file(file)
    photograph.missing_since = None
