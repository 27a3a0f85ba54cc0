"""The Reports page, and the export of each table."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from daemon.review.auth.dependencies import Context, Reviewer, audit_access
from daemon.review.context import ReviewContext
from daemon.review.reports.definitions import REPORT_BUILDERS, ReportOptions
from daemon.review.reports.table import XLSX_MEDIA_TYPE, ReportTable
from daemon.review.templating import render_page
from storage.domain.review import AuditAction, User

router = APIRouter(prefix="/reports")

MAX_DISPLAYED_ROWS = 50
PeriodDays = Annotated[int, Query(ge=1, le=36500)]


@router.get("")
def show_reports(user: Reviewer, context: Context, request: Request, days: PeriodDays = 30) -> Response:
    with context.store.begin_read() as unit:
        options = ReportOptions(unit.now - timedelta(days), context.settings.follow_up_policy, MAX_DISPLAYED_ROWS, user)
        tables = {name: build_report(unit, options) for name, build_report in REPORT_BUILDERS.items()}
    case_ids = [case_id for table in tables.values() for case_id in table.case_ids]
    audit_access(context, user, AuditAction.REPORTS_VIEWED, case_ids)
    return render_page(request, "reports.html", tables=tables, days=days)


@router.get("/{name}.csv")
def export_csv_report(user: Reviewer, context: Context, name: str, days: PeriodDays = 30) -> Response:
    table = _build_full_report(context, user, name, days)
    audit_access(context, user, AuditAction.REPORT_EXPORTED, table.case_ids, name=name)
    return create_download_response(f"{name}.csv", table.encode_csv(), "text/csv")


@router.get("/{name}.xlsx")
def export_xlsx_report(user: Reviewer, context: Context, name: str, days: PeriodDays = 30) -> Response:
    table = _build_full_report(context, user, name, days)
    content = table.encode_xlsx()
    audit_access(context, user, AuditAction.REPORT_EXPORTED_AS_XLSX, table.case_ids, name=name)
    return create_download_response(f"{name}.xlsx", content, XLSX_MEDIA_TYPE)


def create_download_response(file_name: str, content: bytes, media_type: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return Response(content, headers=headers, media_type=media_type)


def _build_full_report(context: ReviewContext, user: User, name: str, days: int) -> ReportTable:
    if name not in REPORT_BUILDERS:
        raise HTTPException(404, f"The reports are: {', '.join(REPORT_BUILDERS)}.")
    with context.store.begin_read() as unit:
        options = ReportOptions(unit.now - timedelta(days), context.settings.follow_up_policy, max_rows=None, user=user)
        return REPORT_BUILDERS[name](unit, options)
