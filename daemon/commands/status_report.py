"""The output of `fundusd status`. The models' field names are the released keys of `status --json`."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import date, timedelta
from typing import Self

from pydantic import BaseModel

from daemon.context import SiteContext
from storage.domain.batch_runs import BatchRequestRecord, BatchRunRecord, RequestState
from storage.domain.states import DeliveryState, PhotographState
from storage.domain.statistics import PhotographCounts
from storage.repositories.batch_requests import list_recent_requests
from storage.repositories.batch_runs import find_last_batch_run
from storage.repositories.reporting.messages import count_failed_messages
from storage.repositories.statistics import (
    count_files_by_delivery_state,
    count_photographs_by_state,
    count_status_messages,
    count_waiting_cases,
)

REQUEST_HISTORY_PERIOD = timedelta(days=7)
DESCRIPTION_BY_DELIVERY_STATE = {
    DeliveryState.DUE: "objects are waiting to be sent",
    DeliveryState.UNCONFIRMED: "objects were sent, and the next batch will confirm that the PACS stored them",
    DeliveryState.DECLINED: "SEG, SR or PDF objects were declined; a Secondary Capture overlay replaces a SEG or SR",
    DeliveryState.WITHHELD: "objects were withheld, because sending was disabled or their study was deleted",
    DeliveryState.HELD: "objects are held until their case is reviewed",
    DeliveryState.WITHDRAWN: "objects were withdrawn",
}


class BatchRunStatus(BaseModel, frozen=True):
    started: str
    ended: str | None
    analysed: int
    flagged: int
    skipped: int
    failed: int
    sent: int
    faults: list[str]

    @classmethod
    def from_record(cls, batch_run: BatchRunRecord) -> Self:
        counters = asdict(batch_run.counters)
        error_messages = counters.pop("errors")
        return cls(
            started=batch_run.started_at.isoformat(timespec="seconds"),
            ended=batch_run.ended_at.isoformat(timespec="seconds") if batch_run.ended_at else None,
            faults=error_messages,
            **counters,
        )


class RequestStatus(BaseModel, frozen=True):
    id: int
    state: RequestState
    since: date | None
    until: date | None
    attempts: int
    message: str

    @classmethod
    def from_record(cls, request: BatchRequestRecord) -> Self:
        return cls(
            id=request.id,
            state=request.state,
            since=request.query.since,
            until=request.query.until,
            attempts=request.attempt_count,
            message=request.message,
        )


class StatusReport(BaseModel, frozen=True):
    photographs: PhotographCounts
    queue: int
    """The number of cases waiting for review."""
    why: dict[str, dict[str, int]]
    """For `skipped`, `waiting` and `failed` photographs: the most frequent status messages, with their counts."""
    objects: dict[DeliveryState, int]
    notes: list[str]
    """One sentence for each non-zero count in `objects`, and for each cause of failed HL7 or FHIR messages."""
    last_night: BatchRunStatus | None
    requests: list[RequestStatus]
    """The pending requests, and those that finished within REQUEST_HISTORY_PERIOD."""


def build_status_report(context: SiteContext) -> StatusReport:
    with context.store.begin_read() as unit:
        batch_run = find_last_batch_run(unit)
        file_counts = count_files_by_delivery_state(unit)
        return StatusReport(
            photographs=count_photographs_by_state(unit),
            queue=count_waiting_cases(unit),
            why={
                "skipped": count_status_messages(unit, PhotographState.SKIPPED),
                "waiting": count_status_messages(unit, PhotographState.UNANALYSED, PhotographState.UNSENT),
                "failed": count_status_messages(unit, PhotographState.FAILED),
            },
            objects=file_counts,
            notes=[
                *(f"{count} {DESCRIPTION_BY_DELIVERY_STATE[state]}." for state, count in file_counts.items() if count),
                *(
                    f"{count} messages to the record system are waiting. {error_message}"
                    for error_message, count in count_failed_messages(unit, context.settings.channels).items()
                ),
            ],
            last_night=BatchRunStatus.from_record(batch_run) if batch_run else None,
            requests=list(map(RequestStatus.from_record, list_recent_requests(unit, REQUEST_HISTORY_PERIOD))),
        )


def format_status_lines(report: StatusReport) -> Iterator[str]:
    count_by_state = asdict(report.photographs)
    yield f"{sum(count_by_state.values()):>8} photographs listed"
    for state, photograph_count in count_by_state.items():
        yield f"{photograph_count:>8} {state}"
        yield from (f"{count:>14} {message}" for message, count in report.why.get(state, {}).items())
    yield f"{report.queue:>8} cases in the queue"
    yield from report.notes
    for request in report.requests:
        dates = f" for the studies of {request.since} to {request.until or 'today'}" if request.since else ""
        yield f"Request {request.id}{dates}: {request.state}, {request.attempts} attempts. {request.message}".rstrip()
    if batch_run := report.last_night:
        outcome = f"ended at {batch_run.ended}" if batch_run.ended else "is running, or was killed"
        yield f"The last batch started at {batch_run.started} and {outcome}."
        yield from (f"  {error_message}" for error_message in batch_run.faults)
