"""The transactional outbox of HL7 and FHIR messages."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import func, select

from storage.domain.dicom_entities import StudyQuery
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.study_report import Channel, MessageState, OutboundMessage, ReportStatus
from storage.models.reporting import ReportMessage, StudyReport
from storage.models.screening import Case
from storage.repositories.photograph_queries import build_study_conditions
from storage.repositories.unit_of_work import UnitOfWork

FIRST_RETRY_DELAY = timedelta(seconds=15)
MAX_RETRY_DOUBLINGS = 7
"""The delay stops growing at 32 minutes. A message is retried until it is acknowledged or superseded."""


def enqueue_messages(unit: UnitOfWork, report: StudyReport, channels: Collection[Channel]) -> None:
    """Enqueue `report` on `channels`, and supersede the case's earlier messages that are not acknowledged.

    A receiver that may hold a report under another Patient ID first gets a retraction of it. A withdrawal is sent only
    to a receiver that may hold the report.
    """
    for channel in Channel:
        filed_report_by_order_id: dict[str, StudyReport] = {}
        for message in _list_case_messages(unit, report.case_id, channel):
            order_id = message.report.content.order_id
            if message.is_retraction:
                filed_report_by_order_id.pop(order_id, None)
                continue
            if message.is_transmitted:
                filed_report_by_order_id[order_id] = message.report
            if message.state in (MessageState.DUE, MessageState.WITHHELD):
                message.state = MessageState.SUPERSEDED
        is_filed = filed_report_by_order_id.pop(report.content.order_id, None) is not None
        for misfiled_report in filed_report_by_order_id.values():
            _insert_message(unit, misfiled_report, channel, is_retraction=True)
        if is_filed or (channel in channels and report.status != ReportStatus.WITHDRAWN):
            _insert_message(unit, report, channel, is_retraction=False)


def list_due_message_ids(unit: UnitOfWork, channels: Collection[Channel], due_by: datetime | None) -> list[int]:
    """Return the DUE messages, oldest first. With `due_by` None, those that await a retry are included."""
    statement = select(ReportMessage.id).filter_by(state=MessageState.DUE).where(ReportMessage.channel.in_(channels))
    if due_by:
        statement = statement.where(ReportMessage.next_attempt_at <= due_by)
    return list(unit.session.scalars(statement.order_by(ReportMessage.id)))


def find_sendable_message(unit: UnitOfWork, message_id: int) -> OutboundMessage | None:
    """Return the message if it is DUE and may be sent now.

    It may not if its case has changed since the report was last checked, or if it would overtake a retraction.
    """
    message = unit.session.get(ReportMessage, message_id)
    if message is None or message.state != MessageState.DUE:
        return None
    report = message.report
    earlier_messages = _list_case_messages(unit, report.case_id, message.channel)
    if any(
        other.id < message.id
        and other.state == MessageState.DUE
        and other.report.content.order_id == report.content.order_id
        for other in earlier_messages
    ):
        return None
    photograph = report.file.photograph
    case = unit.session.get_one(Case, report.case_id)
    may_be_outdated = report.patient_id != case.patient_id or (case.report_due_at and case.report_due_at <= unit.now)
    if may_be_outdated and not message.is_retraction:
        return None
    return OutboundMessage(
        id=message.id,
        case_id=report.case_id,
        photograph_id=photograph.id,
        source_pacs=photograph.pacs,
        report=report.version,
        archived_file=report.file.archived_file,
        is_retraction=message.is_retraction,
        is_unanswered=message.is_transmitted,
    )


def set_message_transmitted(unit: UnitOfWork, message_id: int, *, is_transmitted: bool) -> None:
    if message := unit.session.get(ReportMessage, message_id):
        message.is_transmitted = is_transmitted


def mark_message_acknowledged(unit: UnitOfWork, message_id: int) -> None:
    if message := unit.session.get(ReportMessage, message_id):
        message.state = MessageState.ACKNOWLEDGED
        _record_message_event(unit, message, EventType.SENT)


def withhold_message(unit: UnitOfWork, message_id: int, reason: str) -> None:
    if message := unit.session.get(ReportMessage, message_id):
        message.state = MessageState.WITHHELD
        _record_message_event(unit, message, EventType.WITHHELD, reason)


def postpone_messages(unit: UnitOfWork, message_ids: Collection[int], error_message: str) -> None:
    """Count a failure of each message, and schedule its retry with exponential backoff."""
    for message_id in message_ids:
        if message := unit.session.get(ReportMessage, message_id):
            delay = FIRST_RETRY_DELAY * 2 ** min(message.failure_count, MAX_RETRY_DOUBLINGS)
            message.next_attempt_at = unit.now + delay
            message.failure_count += 1
            if message.error_message != error_message:
                _record_message_event(unit, message, EventType.STORE_FAILED, error_message)


def requeue_withheld_messages(unit: UnitOfWork, query: StudyQuery, actor: str) -> None:
    statement = select(ReportMessage).filter_by(state=MessageState.WITHHELD).join(StudyReport).join(Case)
    for message in unit.session.scalars(statement.where(*build_study_conditions(query))).all():
        message.state = MessageState.DUE
        message.next_attempt_at = unit.now
        _record_message_event(unit, message, EventType.DUE, actor=actor)


def count_failed_messages(unit: UnitOfWork, channels: Collection[Channel]) -> dict[str, int]:
    """Count the DUE messages that have failed at least once, by their last error message."""
    statement = (
        select(ReportMessage.error_message, func.count())
        .where(ReportMessage.state == MessageState.DUE, ReportMessage.failure_count > 0)
        .where(ReportMessage.channel.in_(channels))
        .group_by(ReportMessage.error_message)
    )
    return dict(unit.session.execute(statement).all())


def _list_case_messages(unit: UnitOfWork, case_id: int, channel: Channel) -> Sequence[ReportMessage]:
    statement = select(ReportMessage).filter_by(channel=channel).join(StudyReport).filter_by(case_id=case_id)
    return unit.session.scalars(statement.order_by(ReportMessage.id)).all()


def _insert_message(unit: UnitOfWork, report: StudyReport, channel: Channel, *, is_retraction: bool) -> None:
    message = ReportMessage(
        report=report, channel=channel, is_retraction=is_retraction, state=MessageState.DUE, next_attempt_at=unit.now
    )
    unit.session.add(message)
    _record_message_event(unit, message, EventType.ENQUEUED)


def _record_message_event(
    unit: UnitOfWork, message: ReportMessage, event_type: EventType, reason: str = "", actor: str = SYSTEM_ACTOR
) -> None:
    message.error_message = reason
    name = f"{message.channel} {'retraction' if message.is_retraction else 'report'} {message.report.number}"
    unit.record_event(event_type, reason, actor=actor, case_id=message.report.case_id, artifact_name=name)
