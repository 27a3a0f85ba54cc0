"""Executes the requests that commands have queued for the holder of the daemon lock."""

import logging

from daemon.batch.runner import BatchRunner
from daemon.context import SiteContext
from storage.domain.batch_runs import RequestState
from storage.repositories.batch_requests import list_pending_requests, record_request_attempt
from storage.repositories.photograph_queries import list_photograph_ids

ACCESSION_NOT_FOUND_MESSAGE = "No PACS lists a photograph under that accession number."
MAX_ATTEMPTS_AFTER_SEARCH = 7
"""From this attempt, a complete search finishes a request despite other errors. Its photographs stay pending."""

logger = logging.getLogger(__name__)


def process_request(context: SiteContext, runner: BatchRunner, request_id: int) -> bool:
    """Attempt a request with an unused `runner`, and record its state. Return False if it is still PENDING."""
    with context.store.begin_read() as unit:
        request = next((request for request in list_pending_requests(unit) if request.id == request_id), None)
    if request is None:
        return True
    run_state = runner.run_query(request.query)
    logger.info("Request %d: %s", request_id, run_state)
    message = next(iter(run_state.errors), "")
    has_attempts_left = request.attempt_count + 1 < MAX_ATTEMPTS_AFTER_SEARCH
    with context.store.begin_write() as unit:
        if not runner.is_search_complete or run_state.was_interrupted or (message and has_attempts_left):
            state = RequestState.PENDING
        elif request.query.accession and not list_photograph_ids(unit, request.query):
            state = RequestState.FAILED
            message = ACCESSION_NOT_FOUND_MESSAGE
        else:
            state = RequestState.DONE
        record_request_attempt(unit, request_id, state, message)
    return state != RequestState.PENDING
