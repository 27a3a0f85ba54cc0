"""The list of urgent referrals, and their acknowledgement."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from daemon.review.auth.dependencies import Context, Reviewer, audit_access
from daemon.review.routes.cases import get_entry_or_404
from daemon.review.schemas.parameters import MAX_ROW_ID, ShortText
from daemon.review.templating import render_page
from storage.domain.review import AuditAction
from storage.repositories.auth.audit_log import write_audit_entry
from storage.repositories.review import alerts
from storage.repositories.review.follow_up import get_follow_up

router = APIRouter(prefix="/urgent")

HISTORY_DAYS = 30


@router.get("")
def show_urgent_referrals(user: Reviewer, context: Context, request: Request) -> Response:
    policy = context.settings.follow_up_policy
    with context.store.begin_read() as unit:
        open_alerts = alerts.list_unacknowledged_referrals(unit)
        closed_alerts = alerts.list_acknowledged_referrals(unit, unit.now - timedelta(HISTORY_DAYS))
        entries = {alert.case_id: get_entry_or_404(unit, alert.case_id) for alert in (*open_alerts, *closed_alerts)}
        response = render_page(
            request,
            "urgent.html",
            open_alerts=open_alerts,
            closed_alerts=closed_alerts,
            entries=entries,
            follow_ups={case_id: get_follow_up(unit, entry, policy) for case_id, entry in entries.items()},
            history_days=HISTORY_DAYS,
            has_channel=bool(context.settings.monitoring.mail or context.settings.monitoring.webhook),
        )
    audit_access(context, user, AuditAction.URGENT_REFERRALS_VIEWED, entries)
    return response


@router.post("/acknowledge")
def acknowledge_referral(
    user: Reviewer,
    context: Context,
    alert_id: Annotated[int, Form(alias="alert", ge=1, le=MAX_ROW_ID)],
    note: Annotated[ShortText, Form()] = "",
) -> Response:
    with context.store.begin_write() as unit:
        case_id = alerts.acknowledge_referral(unit, alert_id, user, note)
        write_audit_entry(unit, user.actor, AuditAction.URGENT_REFERRAL_ACKNOWLEDGED, [case_id])
    return RedirectResponse("/urgent", 303)
