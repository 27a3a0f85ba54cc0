"""The queue page, the case search, and the redirect to the next case."""

from typing import Annotated

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from daemon.review.auth.dependencies import Context, Reviewer, audit_access
from daemon.review.schemas.parameters import ShortText
from daemon.review.schemas.queue_filter import QueueFilterParameters, UrlQueueFilter
from daemon.review.templating import render_page
from storage.domain.review import AuditAction
from storage.domain.triage import Reason
from storage.repositories.review import queue
from storage.repositories.review.alerts import count_unacknowledged_referrals
from storage.repositories.review.claims import claim_case

router = APIRouter()

PAGE_SIZE = 50
MAX_SEARCH_RESULTS = 100


@router.get("/queue")
def show_queue(
    user: Reviewer,
    context: Context,
    request: Request,
    queue_filter: QueueFilterParameters,
    offset: Annotated[int, Query(alias="start", ge=0, le=10**9)] = 0,
) -> Response:
    # Skipping only affects which case opens next. The queue page lists every waiting case.
    queue_filter = queue_filter.clear_skipped_cases()
    with context.store.begin_read() as unit:
        entries = queue.list_waiting_entries(unit, queue_filter, PAGE_SIZE, offset)
        total = queue.count_waiting_entries(unit, queue_filter)
        unacknowledged_count = count_unacknowledged_referrals(unit)
        context.prefetch_cases(queue.list_next_case_ids(unit, user.name, queue_filter))
    audit_access(context, user, AuditAction.QUEUE_VIEWED, [entry.case.id for entry in entries])
    return render_page(
        request,
        "queue.html",
        entries=entries,
        total=total,
        unacknowledged_count=unacknowledged_count,
        queue_filter=queue_filter,
        term="",
        offset=offset,
        page_size=PAGE_SIZE,
        reasons=[*reversed(Reason)],
        requires_second_reading=context.settings.review.second_reading,
    )


@router.post("/search")
def submit_search(_: Reviewer, context: Context, request: Request, term: Annotated[ShortText, Form()] = "") -> Response:
    """Redirect to the results, so that the Back button works and no patient identifier appears in a URL."""
    return RedirectResponse(f"/search?key={context.search_terms.store_value(request, term)}", 303)


@router.get("/search")
def search_cases(user: Reviewer, context: Context, request: Request, key: str = "") -> Response:
    term = context.search_terms.find_value(request, key)
    if not term:
        return RedirectResponse("/queue", 303)
    with context.store.begin_read() as unit:
        entries = queue.search_entries(unit, term, MAX_SEARCH_RESULTS)
    audit_access(context, user, AuditAction.CASES_SEARCHED, [entry.case.id for entry in entries])
    return render_page(
        request, "search.html", entries=entries, queue_filter=UrlQueueFilter(), term=term, page_size=MAX_SEARCH_RESULTS
    )


@router.get("/next")
def redirect_to_next_case(user: Reviewer, context: Context, queue_filter: QueueFilterParameters) -> Response:
    """Choose and claim the next case in one transaction, so that concurrent reviewers get different cases."""
    with context.store.begin_write() as unit:
        case_ids = queue.list_next_case_ids(unit, user.name, queue_filter)
        if case_ids and (entry := queue.find_entry(unit, case_ids[0])):
            claim_case(unit, entry.case, user.name, context.claim_duration)
    if case_ids:
        return RedirectResponse(queue_filter.build_url(f"/cases/{case_ids[0]}"), 303)
    return RedirectResponse(queue_filter.clear_skipped_cases().build_url("/queue"), 303)
