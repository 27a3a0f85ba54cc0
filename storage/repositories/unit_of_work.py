"""Transactions, and the only code that writes to the event log."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.orm import Session

from storage.clock import Clock, get_utc_now
from storage.database.engine import Database
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.triage import CaseTriageRule
from storage.models.screening import Case, Event


@dataclass(frozen=True)
class UnitOfWork:
    """One transaction, and the first argument of every repository function. Not thread-safe."""

    session: Session
    now: datetime
    """The time at which the transaction began."""
    triage_rule: CaseTriageRule

    def record_event(
        self,
        event_type: EventType,
        reason: str = "",
        *,
        actor: str = SYSTEM_ACTOR,
        case_id: int | None = None,
        photograph_id: int | None = None,
        artifact_name: str = "",
    ) -> None:
        insert_event(self.session, self.now, event_type, actor, reason, case_id, photograph_id, artifact_name)
        # Any event but the delivery of a file may change what the case's report must state.
        if case_id and not artifact_name:
            self.session.get_one(Case, case_id).report_due_at = self.now


@dataclass(frozen=True)
class DataStore:
    """Creates units of work. Thread-safe."""

    database: Database
    triage_rule: CaseTriageRule
    clock: Clock = get_utc_now

    @contextmanager
    def begin_read(self) -> Iterator[UnitOfWork]:
        """Begin a transaction that takes no lock and is never committed."""
        with self.database.open_read_session() as session:
            yield UnitOfWork(session, self.clock(), self.triage_rule)

    @contextmanager
    def begin_write(self) -> Iterator[UnitOfWork]:
        """Begin a transaction that is committed unless the block raises.

        It blocks all other writers: do not nest it, and make no network or model call inside it.
        """
        with self.database.begin_transaction() as session:
            yield UnitOfWork(session, self.clock(), self.triage_rule)


def insert_event(
    session: Session,
    timestamp: datetime,
    event_type: EventType,
    actor: str,
    reason: str,
    case_id: int | None = None,
    photograph_id: int | None = None,
    artifact_name: str = "",
) -> None:
    """Append to the event log. Maintenance tasks call this directly; repositories use `UnitOfWork.record_event`."""
    session.add(
        Event(
            timestamp=timestamp,
            actor=actor,
            action=f"{event_type} {artifact_name}" if artifact_name else event_type.value,
            reason=reason,
            case_id=case_id,
            photograph_id=photograph_id,
        )
    )
