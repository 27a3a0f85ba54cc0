"""Creates and acknowledges clinical alerts, and records their notification."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import func, select, union_all, update

from storage.domain.alerts import AlertChannel, AlertKind
from storage.domain.events import EventType
from storage.domain.review import InvalidRequestError, Outcome, Reading, User
from storage.domain.triage import SIGHT_THREATENING_URGENCY
from storage.models.alerts import Alert
from storage.models.review import Verdict
from storage.models.screening import Case
from storage.repositories.unit_of_work import UnitOfWork

SENT_TIME_COLUMN_BY_CHANNEL = {AlertChannel.MAIL: Alert.mailed_at, AlertChannel.WEBHOOK: Alert.posted_at}
IS_UNACKNOWLEDGED_REFERRAL = (Alert.kind == AlertKind.URGENT_REFERRAL) & Alert.acknowledged_at.is_(None)
IS_IN_TIER = Case.urgency >= SIGHT_THREATENING_URGENCY


class UnsentAlert(NamedTuple):
    id: int
    case_id: int
    kind: AlertKind


def create_alert(unit: UnitOfWork, case_id: int, kind: AlertKind) -> None:
    unit.session.add(Alert(case_id=case_id, kind=kind, created_at=unit.now))
    unit.record_event(EventType.ALERT_RAISED, kind, case_id=case_id)


def create_verdict_alert(unit: UnitOfWork, verdict: Verdict, previous_verdict: Verdict | None) -> None:
    """Create an alert if `verdict` is urgent, unless it only amends a verdict that was already urgent."""
    was_urgent = previous_verdict is not None and previous_verdict.outcome == Outcome.URGENT
    if verdict.outcome == Outcome.URGENT and not (was_urgent and verdict.reading == Reading.AMENDMENT):
        create_alert(unit, verdict.case_id, AlertKind.URGENT_REFERRAL)


def list_missing_tier_alerts(unit: UnitOfWork, review_time: timedelta) -> list[tuple[int, AlertKind]]:
    """Return the case ID and kind of each tier alert that is due and has not been created since the case was queued."""
    missing_alerts = []
    for kind, is_due in (
        (AlertKind.TIER_ENTERED, IS_IN_TIER),
        (AlertKind.TIER_OVERDUE, IS_IN_TIER & (Case.queued_at < unit.now - review_time)),
    ):
        alerts = select(Alert.id).where(
            Alert.case_id == Case.id, Alert.kind == kind, Alert.created_at >= Case.queued_at
        )
        case_ids = unit.session.scalars(select(Case.id).where(is_due, ~alerts.exists()))
        missing_alerts += [(case_id, kind) for case_id in case_ids]
    return missing_alerts


def list_unsent_alerts(unit: UnitOfWork, channel: AlertChannel) -> list[UnsentAlert]:
    """Return the open alerts that `channel` has not accepted, oldest first."""
    select_unsent = select(Alert.id, Alert.case_id, Alert.kind).where(SENT_TIME_COLUMN_BY_CHANNEL[channel].is_(None))
    statement = union_all(
        select_unsent.where(IS_UNACKNOWLEDGED_REFERRAL),
        select_unsent.join(Case).where(Alert.kind != AlertKind.URGENT_REFERRAL, IS_IN_TIER),
    )
    return sorted(UnsentAlert(*row) for row in unit.session.execute(statement))


def mark_alerts_sent(unit: UnitOfWork, alert_ids: Collection[int], channel: AlertChannel) -> None:
    statement = update(Alert).where(Alert.id.in_(alert_ids))
    unit.session.execute(statement.values({SENT_TIME_COLUMN_BY_CHANNEL[channel]: unit.now}))


def count_unacknowledged_referrals(unit: UnitOfWork) -> int:
    return unit.session.scalars(select(func.count(Alert.id)).where(IS_UNACKNOWLEDGED_REFERRAL)).one()


def list_unacknowledged_referrals(unit: UnitOfWork) -> Sequence[Alert]:
    """Return them oldest first."""
    return unit.session.scalars(select(Alert).where(IS_UNACKNOWLEDGED_REFERRAL).order_by(Alert.id)).all()


def list_acknowledged_referrals(unit: UnitOfWork, since: datetime) -> Sequence[Alert]:
    """Return those acknowledged at or after `since`, most recent first."""
    statement = select(Alert).where(Alert.kind == AlertKind.URGENT_REFERRAL, Alert.acknowledged_at >= since)
    return unit.session.scalars(statement.order_by(Alert.acknowledged_at.desc())).all()


def acknowledge_referral(unit: UnitOfWork, alert_id: int, user: User, note: str) -> int:
    """Close an urgent referral's alert, and return its case ID. Repeating the same request changes nothing.

    Raises:
        InvalidRequestError: `alert_id` is not an urgent referral, or it has a different acknowledgement.
    """
    alert = unit.session.get(Alert, alert_id)
    if alert is None or alert.kind != AlertKind.URGENT_REFERRAL:
        raise InvalidRequestError("There is no such urgent referral.")
    if alert.acknowledged_at is None:
        alert.acknowledged_at = unit.now
        alert.acknowledged_by = user.full_name
        alert.note = note
        unit.record_event(EventType.ALERT_ACKNOWLEDGED, alert.kind, actor=user.name, case_id=alert.case_id)
    elif (alert.acknowledged_by, alert.note) != (user.full_name, note):
        raise InvalidRequestError(f"{alert.acknowledged_by} has already acknowledged this referral.")
    return alert.case_id
