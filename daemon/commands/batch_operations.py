"""Implementation of the batch commands. Each function prints its outcome; an int return value is the exit code."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import date

import typer

from daemon.batch.discovery import StudyDiscovery
from daemon.batch.filters import get_listing_exclusion_reason
from daemon.batch.requests import ACCESSION_NOT_FOUND_MESSAGE, process_request
from daemon.batch.runner import BatchRunner
from daemon.commands.options import get_operator_name
from daemon.context import SiteContext, open_bundle
from daemon.errors import FundusdError, PacsUnavailableError
from daemon.pacs import create_pacs_client
from daemon.run_state import BatchRunState
from storage.database.locks import acquire_daemon_lock
from storage.domain.dicom_entities import StudyQuery
from storage.domain.states import DeliveryState, PhotographState
from storage.errors import DatabaseLockedError
from storage.maintenance.tombstone_journal import publish_tombstones
from storage.repositories.batch_requests import enqueue_batch_request, list_pending_requests
from storage.repositories.deliveries import list_outbound_instances, set_delivery_state
from storage.repositories.photograph_queries import (
    list_outdated_photograph_ids,
    list_photograph_ids,
    list_retryable_photograph_ids,
)
from storage.repositories.photographs import filter_new_instances, reset_for_analysis
from storage.repositories.reporting.messages import requeue_withheld_messages
from storage.repositories.results import list_superseded_results, list_withdrawable_cases
from storage.repositories.statistics import count_photographs_by_state, has_pending_work
from storage.repositories.tombstones import add_withdrawal_tombstones
from storage.repositories.withdrawal import withdraw_photographs, withdraw_superseded_result

NOTHING_TO_WITHDRAW_MESSAGE = "There is no such result, or it is already withdrawn."


def run_batch(context: SiteContext, since: date | None, *, print_timings: bool) -> int:
    """Run one batch. The caller must hold the daemon lock."""
    run_state = BatchRunner(context).run(since)
    if print_timings:
        print("\n".join(f"{stage}: {seconds:.2f} s" for stage, seconds in run_state.timer.seconds_by_stage.items()))
    _process_pending_requests(context, run_state)
    return _report_outcome(context, run_state)


def run_or_enqueue_query(context: SiteContext, query: StudyQuery) -> int:
    """Process `query` now, or enqueue it if another process holds the daemon lock."""
    with _try_acquire_daemon_lock(context) as is_acquired:
        if not is_acquired:
            with context.store.begin_write() as unit:
                request_id = enqueue_batch_request(unit, query)
            deferral = "" if query.accession or not context.settings.schedule.stop_at else ", outside clinic hours"
            print(
                f"Queued as request {request_id}. The running service or batch will process it{deferral}. "
                "`fundusd status` shows its state."
            )
            return 0
        run_state = BatchRunner(context).run_query(query)
        _process_pending_requests(context, run_state)
        if query.accession and not run_state.errors:
            with context.store.begin_read() as unit:
                if not list_photograph_ids(unit, query):
                    raise FundusdError(ACCESSION_NOT_FOUND_MESSAGE)
        return _report_outcome(context, run_state)


def print_dry_run(context: SiteContext, query: StudyQuery) -> int:
    """List the new instances that match `query`, without retrieving, recording or sending anything.

    An empty query selects the date range of the next scheduled run.
    """
    run_state = BatchRunState()
    instance_count = 0
    for pacs_settings in context.settings.pacs:
        if not pacs_settings.search:
            continue
        try:
            with create_pacs_client(pacs_settings, context.settings) as pacs_client:
                instance_count += _print_new_studies(context, StudyDiscovery(pacs_client, context, run_state), query)
        except PacsUnavailableError as error:
            run_state.record_error(error)
    with context.store.begin_read() as unit:
        waiting_count = count_photographs_by_state(unit).waiting
    print(f"Would fetch {instance_count} new objects, in addition to {waiting_count} that are waiting.")
    return 1 if run_state.errors else 0


def reset_failed_photographs(context: SiteContext, query: StudyQuery, *, include_skipped: bool) -> None:
    states = [PhotographState.FAILED, PhotographState.SKIPPED] if include_skipped else [PhotographState.FAILED]
    with context.store.begin_read() as unit:
        photograph_ids = list_retryable_photograph_ids(unit, query, states)
    _reset_photographs(context, photograph_ids, "retry", retrieve_again=True)
    print(f"Retrying {len(photograph_ids)} photographs.")


def reset_outdated_photographs(context: SiteContext, query: StudyQuery) -> None:
    """Mark for analysis the photographs that match `query` and have no result from the active bundle."""
    bundle_version = open_bundle(context.settings.compute).version
    with context.store.begin_read() as unit:
        photograph_ids = list_outdated_photograph_ids(unit, query, bundle_version)
    _reset_photographs(context, photograph_ids, f"for bundle {bundle_version}", retrieve_again=False)
    print(f"Analysing {len(photograph_ids)} photographs with bundle {bundle_version}.")


def requeue_unsent_instances(context: SiteContext, query: StudyQuery) -> None:
    """Set the DECLINED and WITHHELD instances, and the WITHHELD messages, that match `query` to DUE."""
    with context.store.begin_write() as unit:
        requeue_withheld_messages(unit, query, get_operator_name())
    for delivery_state in (DeliveryState.DECLINED, DeliveryState.WITHHELD):
        with context.store.begin_read() as unit:
            photograph_ids = list_photograph_ids(unit, query, delivery_state)
        for photograph_id in photograph_ids:
            with context.store.begin_write() as unit:
                for outbound in list_outbound_instances(unit, photograph_id, delivery_state):
                    set_delivery_state(unit, outbound, DeliveryState.DUE, actor=get_operator_name())


def withdraw_study(context: SiteContext, query: StudyQuery, reason: str, case_id: int | None) -> int:
    """Withdraw the results and verdicts of one patient's cases that match `query`.

    Args:
        case_id: Selects one case. Without it, the operator is asked if several patients match.
    """
    with context.store.begin_read() as unit:
        cases = list_withdrawable_cases(unit, query)
    if case_id is None and len({case.study.patient for case in cases}) > 1:
        print("Several patients have that accession number.")
        for case in cases:
            patient = case.study.patient
            print(f"Case {case.id}: {patient.name!r}, ID {patient.identifier!r}, study date {case.study.date}")
        case_id = typer.prompt("Case to withdraw (or pass --case)", type=int)
    cases = [case for case in cases if case_id in (None, case.id)]
    if not cases:
        raise FundusdError(NOTHING_TO_WITHDRAW_MESSAGE)
    photograph_ids = [photograph_id for case in cases for photograph_id in case.photograph_ids]
    with context.store.begin_write() as unit:
        withdraw_photographs(unit, photograph_ids, get_operator_name(), reason)
        add_withdrawal_tombstones(unit, photograph_ids)
    for warning in publish_tombstones(context.database):
        typer.echo(warning, err=True)
    print(f"Withdrew the results and verdicts of {len(cases)} cases. `fundusd retry --accession` analyses them again.")
    return _send_rejection_notes(context)


def withdraw_superseded_results(context: SiteContext, query: StudyQuery, reason: str) -> int:
    with context.store.begin_read() as unit:
        results = list_superseded_results(unit, query)
    if not results:
        raise FundusdError(NOTHING_TO_WITHDRAW_MESSAGE)
    for photograph_id, result_id in results:
        with context.store.begin_write() as unit:
            withdraw_superseded_result(unit, photograph_id, result_id, get_operator_name(), reason)
    print(f"Withdrew {len(results)} results.")
    return _send_rejection_notes(context)


def _send_rejection_notes(context: SiteContext) -> int:
    with _try_acquire_daemon_lock(context) as is_acquired:
        if not is_acquired:
            print("The running service will send the rejection notes.")
            return 0
        runner = BatchRunner(context)
        runner.send_priority_deliveries()
        return _report_outcome(context, runner.update_reports())


def _process_pending_requests(context: SiteContext, run_state: BatchRunState) -> None:
    """Attempt each PENDING request once, including those that arrive meanwhile, and add its outcome to `run_state`."""
    attempted_ids: set[int] = set()
    while True:
        with context.store.begin_read() as unit:
            request_ids = {request.id for request in list_pending_requests(unit)} - attempted_ids
        if not request_ids:
            return
        attempted_ids |= request_ids
        for request_id in sorted(request_ids):
            runner = BatchRunner(context)
            process_request(context, runner, request_id)
            counters = asdict(runner.run_state.counters)
            run_state.errors.extend(message for message in counters.pop("errors") if message not in run_state.errors)
            run_state.increment_counters(**counters)


@contextmanager
def _try_acquire_daemon_lock(context: SiteContext) -> Iterator[bool]:
    """Yield True with the daemon lock held, or False if another process holds it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(acquire_daemon_lock(context.database))
        except DatabaseLockedError:
            is_acquired = False
        else:
            is_acquired = True
        yield is_acquired


def _reset_photographs(
    context: SiteContext, photograph_ids: Iterable[int], reason: str, *, retrieve_again: bool
) -> None:
    # One transaction per photograph, so that a large reset does not block reviewers' writes.
    for photograph_id in photograph_ids:
        with context.store.begin_write() as unit:
            reset_for_analysis(unit, photograph_id, get_operator_name(), reason, retrieve_again=retrieve_again)


def _print_new_studies(context: SiteContext, discovery: StudyDiscovery, query: StudyQuery) -> int:
    """Print each study that has unregistered instances. Return the number of instances that pass the filter."""
    studies = discovery.find_studies(StudyQuery(discovery.get_search_start_date()) if query.is_empty else query)
    instance_count = 0
    for study, instances in discovery.iterate_study_instances(studies):
        with context.store.begin_read() as unit:
            new_count = len(filter_new_instances(unit, discovery.pacs_name, study, instances))
        if not new_count:
            continue
        skip_reason = get_listing_exclusion_reason(study, context.settings.filter)
        if not skip_reason:
            instance_count += new_count
        accession = "".join(filter(str.isprintable, study.accession))
        study_date = study.date or "no date"
        print(f"{discovery.pacs_name}  {study_date}  {accession:<16}{new_count:>4} objects  {skip_reason}".rstrip())
    return instance_count


def _report_outcome(context: SiteContext, run_state: BatchRunState) -> int:
    """Print the run's counters. Return 1 if it had errors or work is still pending, and 0 otherwise."""
    with context.store.begin_read() as unit:
        print(f"{run_state} {count_photographs_by_state(unit).waiting} waiting.")
        return 1 if run_state.errors or has_pending_work(unit) else 0
