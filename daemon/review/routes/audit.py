"""The audit log page, and its export."""

from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from daemon.review.auth.dependencies import Auditor, Context, audit_access
from daemon.review.context import ReviewContext
from daemon.review.formatting import format_person_name
from daemon.review.reports.table import XLSX_MEDIA_TYPE, ReportRow, ReportTable
from daemon.review.routes.reports import create_download_response
from daemon.review.schemas.parameters import MAX_ROW_ID, ShortText
from daemon.review.templating import render_page
from storage.domain.review import AuditAction, InvalidRequestError
from storage.domain.search import AuditCategory, AuditFilter
from storage.models.auth import AuditLogEntry
from storage.repositories.auth.accounts import list_accounts
from storage.repositories.auth.audit_search import search_audit_log

router = APIRouter(prefix="/audit")

PAGE_SIZE = 200
MAX_EXPORTED_ENTRIES = 100_000

FilterDate = Annotated[date, Field(ge=date(1900, 1, 1), le=date(9000, 1, 1))]


@router.post("")
def submit_filter(
    _: Auditor,
    context: Context,
    request: Request,
    patient_term: Annotated[ShortText, Form(alias="patient")] = "",
    actor_term: Annotated[ShortText, Form(alias="who")] = "",
    category: Annotated[AuditCategory | Literal[""], Form()] = "",
    first_date: Annotated[FilterDate | None, Form(alias="from")] = None,
    last_date: Annotated[FilterDate | None, Form(alias="until")] = None,
) -> Response:
    audit_filter = AuditFilter(patient_term, actor_term, category or None, first_date, last_date)
    return RedirectResponse(f"/audit?key={context.audit_filters.store_value(request, audit_filter)}", 303)


@router.get("")
def show_entries(
    user: Auditor,
    context: Context,
    request: Request,
    key: str = "",
    before_id: Annotated[int, Query(alias="before", ge=0, le=MAX_ROW_ID)] = 0,
) -> Response:
    audit_filter = _get_filter(context, request, key)
    entries, full_names = _search_entries(context, audit_filter, PAGE_SIZE, before_id)
    audit_access(context, user, AuditAction.AUDIT_LOG_VIEWED, [entry.case_id for entry in entries if entry.case_id])
    return render_page(
        request,
        "audit.html",
        entries=entries,
        full_names=full_names,
        audit_filter=audit_filter,
        categories=AuditCategory,
        key=key,
        page_size=PAGE_SIZE,
    )


@router.get("/entries.xlsx")
def export_entries(user: Auditor, context: Context, request: Request, key: str = "") -> Response:
    entries, full_names = _search_entries(context, _get_filter(context, request, key), MAX_EXPORTED_ENTRIES + 1)
    if len(entries) > MAX_EXPORTED_ENTRIES:
        raise InvalidRequestError(f"An export holds {MAX_EXPORTED_ENTRIES:,} entries. Narrow the search by date.")
    rows = []
    for entry in entries:
        time_text = entry.timestamp.astimezone(context.settings.schedule.effective_timezone).isoformat(" ", "seconds")
        cells = [time_text, full_names.get(entry.actor, ""), entry.actor, entry.address, entry.action]
        if case := entry.case:
            cells += [format_person_name(case.patient.name), case.patient.identifier, case.accession]
        rows.append(ReportRow(cells, case_id=entry.case_id))
    table = ReportTable("", "", ("When", "Person", "Account", "From", "What", "Patient", "ID", "Accession"), rows)
    content = table.encode_xlsx()
    audit_access(context, user, AuditAction.AUDIT_LOG_EXPORTED, table.case_ids)
    return create_download_response("audit-log.xlsx", content, XLSX_MEDIA_TYPE)


def _get_filter(context: ReviewContext, request: Request, key: str) -> AuditFilter:
    audit_filter = context.audit_filters.find_value(request, key) if key else AuditFilter()
    if audit_filter is None:
        raise InvalidRequestError("This search has expired. Open the audit log, and search again.")
    return audit_filter


def _search_entries(
    context: ReviewContext, audit_filter: AuditFilter, limit: int, before_id: int = 0
) -> tuple[list[AuditLogEntry], dict[str, str]]:
    """Return the entries, and the full name of each account."""
    with context.store.begin_read() as unit:
        entries = search_audit_log(unit, audit_filter, context.settings.schedule.effective_timezone, limit, before_id)
        return entries, {account.name: account.full_name for account in list_accounts(unit)}
