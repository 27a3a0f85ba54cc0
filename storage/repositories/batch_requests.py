"""The queue through which commands pass work to the running service."""

from dataclasses import asdict
from datetime import timedelta

from sqlalchemy import ColumnElement, select

from storage.domain.batch_runs import BatchRequestRecord, RequestState
from storage.domain.dicom_entities import StudyQuery
from storage.models.batch import BatchRequest
from storage.repositories.unit_of_work import UnitOfWork


def enqueue_batch_request(unit: UnitOfWork, query: StudyQuery) -> int:
    """Insert a PENDING request, and return its ID."""
    request = BatchRequest(**asdict(query))
    unit.session.add(request)
    unit.session.flush()
    return request.id


def list_pending_requests(unit: UnitOfWork) -> list[BatchRequestRecord]:
    """Return the PENDING requests, oldest first."""
    return _list_requests(unit, BatchRequest.state == RequestState.PENDING)


def list_recent_requests(unit: UnitOfWork, max_age: timedelta) -> list[BatchRequestRecord]:
    """Return the PENDING requests and those that finished within `max_age`, oldest first."""
    is_recent = BatchRequest.finished_at.between(unit.now - max_age, unit.now)
    return _list_requests(unit, (BatchRequest.state == RequestState.PENDING) | is_recent)


def record_request_attempt(unit: UnitOfWork, request_id: int, state: RequestState, message: str) -> None:
    request = unit.session.get_one(BatchRequest, request_id)
    request.attempts += 1
    request.state = state
    request.message = message
    if state != RequestState.PENDING:
        request.finished_at = unit.now
        request.accession = ""  # It identifies a patient, and erasure does not reach this table.


def _list_requests(unit: UnitOfWork, condition: ColumnElement[bool]) -> list[BatchRequestRecord]:
    return [
        BatchRequestRecord(
            row.id, StudyQuery(row.since, row.until, row.accession), row.state, row.attempts, row.message
        )
        for row in unit.session.scalars(select(BatchRequest).where(condition).order_by(BatchRequest.id))
    ]
