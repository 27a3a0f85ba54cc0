"""The photographer's live list of today's studies. It shows no finding, score, triage reason or image."""

from datetime import datetime, time, timedelta

from fastapi import APIRouter, Request, Response

from daemon.review.auth.dependencies import AuthenticatedUser, Context, Photographer, audit_access
from daemon.review.context import ReviewContext
from daemon.review.templating import render_page
from daemon.triage.capture_advice import get_study_advice
from storage.domain.review import AuditAction
from storage.repositories.arrivals import get_latest_event_id, list_cases_of_day
from storage.repositories.auth.audit_log import list_audited_case_ids
from storage.repositories.unit_of_work import UnitOfWork

router = APIRouter(prefix="/arrivals")

MAX_DISPLAYED_STUDIES = 100
MAX_VERSION_AGE_SECONDS = 30
"""The advice also changes with time alone: at midnight, and when a check takes too long."""
AUDIT_INTERVAL = timedelta(hours=12)
"""A case that stays on the page is logged once in this interval, and not at each refresh."""


@router.get("")
def show_arrivals(user: Photographer, context: Context, request: Request) -> Response:
    return _render_studies(user, context, request, "arrivals.html")


@router.get("/studies")
def get_changed_studies(user: Photographer, context: Context, request: Request, version: str = "") -> Response:
    """Return the list as an HTML fragment, or status 204 if `version` is current."""
    with context.store.begin_read() as unit:
        if version == _get_version(unit):
            return Response(status_code=204)
    return _render_studies(user, context, request, "arrival_list.html")


def _get_version(unit: UnitOfWork) -> str:
    return f"{get_latest_event_id(unit)}-{unit.now.timestamp() // MAX_VERSION_AGE_SECONDS:.0f}"


def _render_studies(user: AuthenticatedUser, context: ReviewContext, request: Request, template_name: str) -> Response:
    schedule = context.settings.schedule
    with context.store.begin_read() as unit:
        version = _get_version(unit)
        today = schedule.get_local_date(unit.now)
        day_start = datetime.combine(today, time(), schedule.effective_timezone)
        all_cases = list_cases_of_day(unit, today, day_start, MAX_DISPLAYED_STUDIES)
        cases = [case for case in all_cases if case.accepted_photographs]
        case_ids = {case.id for case in cases}
        audited_ids = list_audited_case_ids(unit, user.actor, AuditAction.ARRIVALS_VIEWED, case_ids, AUDIT_INTERVAL)
        response = render_page(
            request,
            template_name,
            studies=[(case, get_study_advice(case, unit.now)) for case in cases],
            version=version,
            today=today,
            is_truncated=len(all_cases) == MAX_DISPLAYED_STUDIES,
            analyses_on_arrival=context.settings.analyses_on_arrival,
        )
    if unaudited_ids := case_ids - audited_ids:
        audit_access(context, user, AuditAction.ARRIVALS_VIEWED, sorted(unaudited_ids))
    return response
