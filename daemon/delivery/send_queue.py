"""Schedules the sending to one PACS: on a dedicated thread, and on several associations when there is a backlog."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Self

from daemon.context import SiteContext
from daemon.delivery.sender import DeliveryFailures, PhotographSender
from daemon.errors import PacsUnavailableError, SettingsError
from daemon.run_state import BatchRunState
from daemon.settings.pacs import PacsSettings
from storage.domain.states import Remediation
from storage.repositories.patients import get_photograph_studies
from storage.repositories.remediations import list_photograph_ids_to_remediate

MIN_CONCURRENT_BACKLOG = 12
"""Fewer waiting photographs are sent on one association."""
MAX_ROUND_PHOTOGRAPHS = 128
"""The photographs that are divided among the associations at a time."""

logger = logging.getLogger(__name__)


class PacsSender:
    """The database is the delivery queue; only photograph IDs are queued in memory.

    The photographs of one study or patient are sent one at a time, in the order of their submission. Leaving the
    `with` block waits for the submitted tasks.
    """

    def __init__(self, pacs_settings: PacsSettings, context: SiteContext, run_state: BatchRunState) -> None:
        self.pacs_settings = pacs_settings
        self.source_names = context.settings.list_source_names(pacs_settings)
        self.is_retrieval_active = False
        """Set while the batch retrieves photographs, which takes one of the permitted associations."""
        self._context = context
        self._run_state = run_state
        self._failures = DeliveryFailures()
        self._create_sender = partial(PhotographSender, pacs_settings, context, run_state, self._failures)
        self._sender = self._create_sender(is_concurrent=False)
        # Each photograph is verified with its source, so that PACS's limit applies too.
        self._max_associations = min(
            pacs.max_associations for pacs in (pacs_settings, *map(context.settings.get_pacs, self.source_names))
        )
        self._backlog: deque[int] = deque()
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._futures: deque[Future[None]] = deque()
        self._is_cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._is_cancelled = exception_type is not None
        self._executor.shutdown(cancel_futures=self._is_cancelled)
        self._sender.close()
        if exception_type is None:
            self._raise_task_errors()

    def submit_photographs(self, photograph_ids: Iterable[int]) -> None:
        """Queue the sending of each photograph's due instances."""
        self._raise_task_errors()
        self._backlog.extend(list(photograph_ids))
        self._futures.append(self._executor.submit(self._send_backlog, self._backlog))

    def submit_reencoding(self) -> None:
        """Queue the replacement of invalidly encoded instances. There may be years of them, so call this last."""
        if self._context.settings.send:
            with self._context.store.begin_read() as unit:
                photograph_ids = list_photograph_ids_to_remediate(unit, self.source_names, [Remediation.REENCODE])
            self.submit_photographs(photograph_ids)

    def submit_confirmation(self) -> None:
        """Queue a check that the PACS holds the instances that it accepted. Missing ones become DUE again."""
        if self._context.settings.send:
            self._raise_task_errors()
            self._backlog = deque()  # Later photographs must not join a task that precedes the check.
            self._futures.append(self._executor.submit(self._run_task, self._sender.confirm_sent_instances))

    def wait_until_idle(self) -> None:
        """Wait for the submitted tasks, and release the association."""
        self._executor.submit(self._sender.close).result()
        self._raise_task_errors()

    def _raise_task_errors(self) -> None:
        while self._futures and self._futures[0].done():
            self._futures.popleft().result()

    def _should_stop(self) -> bool:
        is_unavailable = self.pacs_settings.name in self._failures.unavailable_pacs_names
        return self._is_cancelled or is_unavailable or self._run_state.should_stop()

    def _run_task(self, task: Callable[[], None]) -> None:
        if self._should_stop():
            return
        try:
            with self._run_state.timer.measure_stage("send"):
                task()
        except (PacsUnavailableError, SettingsError) as error:
            self._sender.record_outage(self.pacs_settings, error)

    def _send_backlog(self, backlog: deque[int]) -> None:
        while backlog and not self._should_stop():
            association_count = self._max_associations - self.is_retrieval_active
            if association_count > 1 and len(backlog) >= MIN_CONCURRENT_BACKLOG:
                self._run_task(partial(self._send_concurrently, backlog, association_count))
            else:
                self._run_task(partial(self._sender.send_photograph, backlog.popleft()))

    def _send_concurrently(self, backlog: deque[int], association_count: int) -> None:
        """Send one round. If the PACS fails, return the unfinished photographs to `backlog`, for one association."""
        self._sender.close()
        groups = self._take_independent_groups(backlog)
        waiting_groups = deque(groups)
        with ThreadPoolExecutor(association_count) as executor:
            futures = [executor.submit(self._send_groups, waiting_groups) for _ in range(association_count)]
        backlog.extendleft(reversed([photograph_id for group in groups for photograph_id in group]))
        for future in futures:
            try:
                future.result()
            except PacsUnavailableError as error:
                # The PACS may allow fewer associations than are configured. A real outage recurs on one.
                logger.info("Sending continues on one association: %s", error)
                self._max_associations = 1

    def _take_independent_groups(self, backlog: deque[int]) -> list[deque[int]]:
        """Remove photographs from the front of `backlog`, in groups that share no study and no Patient ID."""
        groups: list[deque[int]] = []
        group_index_by_key: dict[tuple[str, str], int] = {}
        photograph_ids = [backlog[index] for index in range(min(len(backlog), MAX_ROUND_PHOTOGRAPHS))]
        with self._context.store.begin_read() as unit:
            study_by_id = get_photograph_studies(unit, photograph_ids)
        for photograph_id in photograph_ids:
            study = study_by_id.get(photograph_id)
            keys = (("study", study.uid), ("patient", study.patient.identifier)) if study else ()
            group_indices = {group_index_by_key[key] for key in keys if key in group_index_by_key}
            if len(group_indices) > 1:
                break
            if not group_indices:
                group_indices.add(len(groups))
                groups.append(deque())
            (group_index,) = group_indices
            group_index_by_key |= dict.fromkeys(keys, group_index)
            groups[group_index].append(backlog.popleft())
        return groups

    def _send_groups(self, waiting_groups: deque[deque[int]]) -> None:
        """Send groups on a new connection until none waits. A photograph leaves its group once it is finished."""
        with closing(self._create_sender(is_concurrent=True)) as sender:
            try:
                while group := _pop_group(waiting_groups):
                    while group and not self._should_stop():
                        sender.send_photograph(group[0])
                        group.popleft()
            except BaseException:
                waiting_groups.clear()
                raise


def _pop_group(waiting_groups: deque[deque[int]]) -> deque[int] | None:
    try:
        return waiting_groups.popleft()
    except IndexError:  # Another thread may take the last group between a test and the call.
        return None
