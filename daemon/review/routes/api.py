"""The read-only JSON API. Operation IDs and parameter names are released."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query
from fastapi.openapi.utils import get_openapi

from daemon.review.auth.dependencies import ApiClient, Context, audit_access
from daemon.review.routes.cases import get_entry_or_404
from daemon.review.schemas.api import (
    CaseDetail,
    CaseList,
    VerdictResource,
    build_case_detail,
    build_case_summaries,
    build_verdict_resource,
)
from daemon.review.schemas.api_requests import (
    DEFAULT_LIMIT,
    MAX_LIMIT,
    CaseSearch,
    ChangeTime,
    reject_unknown_parameters,
)
from daemon.review.schemas.parameters import MAX_ROW_ID, RowId
from storage.domain.review import AuditAction
from storage.domain.triage import Reason
from storage.repositories.review import queue
from storage.repositories.review.verdicts import list_final_verdicts

router = APIRouter(prefix="/api", dependencies=[Depends(reject_unknown_parameters)])

Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Offset = Annotated[int, Query(ge=0, le=MAX_ROW_ID)]


@router.get("/cases", operation_id="cases_api_cases_get")
def list_cases(
    user: ApiClient,
    context: Context,
    show: Literal["queue", "all"] = "queue",
    reason: Reason | None = None,
    changed_since: ChangeTime | None = None,
    limit: Limit = DEFAULT_LIMIT,
    offset: Offset = 0,
) -> CaseList:
    """List the queue, most urgent first, or all cases, newest first."""
    search = CaseSearch(show=show, reason=reason, changed_since=changed_since, limit=limit, offset=offset)
    return search_cases(user, context, search)


@router.post("/cases/search", operation_id="search_cases")
def search_cases(user: ApiClient, context: Context, search: CaseSearch) -> CaseList:
    """List the cases that match. This changes nothing: it is a POST so that no identifier appears in a URL."""
    queue_filter = search.queue_filter
    with context.store.begin_read() as unit:
        if search.show == "queue":
            entries = queue.list_waiting_entries(unit, queue_filter, search.limit, search.offset)
            total = queue.count_waiting_entries(unit, queue_filter)
        else:
            entries = queue.list_all_entries(unit, queue_filter, search.limit, search.offset)
            total = queue.count_all_entries(unit, queue_filter)
        cases = build_case_summaries(unit, entries, context.settings.follow_up_policy)
    audit_access(context, user, AuditAction.API_CASES_LISTED, [case.id for case in cases])
    return CaseList(total=total, cases=cases)


@router.get("/cases/{number}", operation_id="case_api_cases__number__get")
def get_case(user: ApiClient, context: Context, number: RowId) -> CaseDetail:
    """Get the case with this ID, including each photograph's result and the verdict history."""
    with context.store.begin_read() as unit:
        case_detail = build_case_detail(unit, get_entry_or_404(unit, number), context.settings.follow_up_policy)
    audit_access(context, user, AuditAction.API_CASE_READ, [number])
    return case_detail


@router.get("/verdicts", operation_id="verdicts_api_verdicts_get")
def list_verdicts(
    user: ApiClient, context: Context, after: Offset = 0, limit: Limit = DEFAULT_LIMIT
) -> list[VerdictResource]:
    """List final verdicts and amendments with an ID greater than `after`, oldest first."""
    with context.store.begin_read() as unit:
        verdicts = [build_verdict_resource(verdict) for verdict in list_final_verdicts(unit, after, limit)]
    audit_access(context, user, AuditAction.API_VERDICTS_LISTED, [verdict.case for verdict in verdicts])
    return verdicts


@router.get("/openapi.json", operation_id="description_api_openapi_json_get")
def get_openapi_document(_: ApiClient) -> dict[str, Any]:
    """Get the OpenAPI document of this API."""
    return get_openapi(title="fundusd", version="1", routes=router.routes)
