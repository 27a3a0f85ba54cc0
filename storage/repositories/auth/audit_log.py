"""The append-only log of who viewed or changed which record."""

from collections.abc import Collection, Iterable
from datetime import timedelta

from sqlalchemy import ColumnElement, insert, select

from storage.clock import MAX_CLOCK_ADJUSTMENT
from storage.domain.review import Actor, AuditAction
from storage.models.auth import AuditLogEntry
from storage.repositories.unit_of_work import UnitOfWork

REFUSAL_INTERVAL = timedelta(minutes=1)


def write_audit_entry(
    unit: UnitOfWork, actor: Actor, action: AuditAction, case_ids: Iterable[int] = (), **parameters: object
) -> None:
    """Insert one entry per case, so that a search by patient also finds the lists on which they appeared.

    Args:
        case_ids: If empty, a single entry without a case is inserted.
        parameters: Values for the placeholders in `action`.
    """
    values = {
        "timestamp": unit.now,
        "actor": actor.name,
        "address": actor.address,
        "action": action.value.format(**parameters),
    }
    unique_case_ids: list[int | None] = [*dict.fromkeys(case_ids)]
    unit.session.execute(
        insert(AuditLogEntry), [values | {"case_id": case_id} for case_id in unique_case_ids or [None]]
    )


def has_recent_entry(
    unit: UnitOfWork, actor: Actor, actions: Collection[AuditAction], case_id: int, max_age: timedelta
) -> bool:
    """Return True if `actor`, from the same address, performed one of `actions` on the case within `max_age`."""
    # The actor is compared in Python, so that the query always uses the selective index on case_id.
    statement = select(AuditLogEntry).filter_by(case_id=case_id).where(_build_recent_condition(unit, max_age))
    return any(
        Actor(entry.actor, entry.address) == actor and entry.action in actions
        for entry in unit.session.scalars(statement)
    )


def write_refusal_entry(unit: UnitOfWork, actor: Actor, action: AuditAction) -> None:
    """Log an unauthenticated request at most once in REFUSAL_INTERVAL, so that retries cannot fill the log."""
    select_recent = select(AuditLogEntry.id).filter_by(actor=actor.name, address=actor.address, action=action)
    if not unit.session.scalar(select_recent.where(_build_recent_condition(unit, REFUSAL_INTERVAL)).limit(1)):
        write_audit_entry(unit, actor, action)


def list_audited_case_ids(
    unit: UnitOfWork, actor: Actor, action: AuditAction, case_ids: Collection[int], max_age: timedelta
) -> set[int | None]:
    """Return those of `case_ids` on which `actor`, from the same address, performed `action` within `max_age`."""
    statement = select(AuditLogEntry.case_id, AuditLogEntry.actor, AuditLogEntry.address).where(
        AuditLogEntry.case_id.in_(case_ids),
        AuditLogEntry.action == action,
        _build_recent_condition(unit, max_age),
    )
    return {case_id for case_id, name, address in unit.session.execute(statement) if Actor(name, address) == actor}


def _build_recent_condition(unit: UnitOfWork, max_age: timedelta) -> ColumnElement[bool]:
    """Match the entries of the last `max_age`. One that is dated in the future must not suppress new entries."""
    return (AuditLogEntry.timestamp > unit.now - max_age) & (AuditLogEntry.timestamp <= unit.now + MAX_CLOCK_ADJUSTMENT)
