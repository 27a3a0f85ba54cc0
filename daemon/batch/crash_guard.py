"""Isolates a photograph that kills the daemon, as by a segmentation fault or by exhausting the memory.

A photograph's crash count is incremented before it is processed and reset afterwards, so it survives only a crash.
A power cut leaves the same trace, so a photograph is given up only after MAX_CRASH_COUNT consecutive crashes.
"""

from contextlib import suppress

from daemon.errors import EXPECTED_ERRORS
from daemon.run_state import BatchRunState
from storage.domain.states import MAX_CRASH_COUNT, MIN_REPORTED_CRASH_COUNT
from storage.errors import StorageError
from storage.repositories.crash_counts import get_crash_counts, increment_crash_count, set_crash_counts
from storage.repositories.photographs import mark_failed
from storage.repositories.unit_of_work import DataStore

CRASH_MESSAGE = "fundusd crashed repeatedly while it processed this photograph."


class CrashGuard:
    """A reusable context manager. An expected error that ends the block counts as no crash."""

    def __init__(self, store: DataStore, run_state: BatchRunState) -> None:
        self._store = store
        self._run_state = run_state
        self._active_ids: set[int] = set()

    def __enter__(self) -> None:
        self._active_ids.clear()

    def __exit__(self, _exception_type: object, error: BaseException | None, _traceback: object) -> None:
        if self._active_ids and isinstance(error, EXPECTED_ERRORS):
            with suppress(StorageError), self._store.begin_write() as unit:
                set_crash_counts(unit, self._active_ids, 0)

    def triage_suspects(self) -> set[int]:
        """Fail the photographs on which the daemon has crashed repeatedly.

        Returns:
            The IDs of the photographs that were in progress at a crash. They must be processed last, one at a time.
        """
        with self._store.begin_read() as unit:
            crash_counts = get_crash_counts(unit)
        for photograph_id, crash_count in crash_counts.items():
            if crash_count >= MIN_REPORTED_CRASH_COUNT:
                is_abandoned = crash_count >= MAX_CRASH_COUNT
                with self._store.begin_write() as unit:
                    mark_failed(unit, photograph_id, CRASH_MESSAGE)
                    set_crash_counts(unit, [photograph_id], 0 if is_abandoned else crash_count)
                self._run_state.increment_counters(failed=is_abandoned)
        return set(crash_counts)

    def record_start(self, photograph_id: int) -> None:
        with self._store.begin_write() as unit:
            increment_crash_count(unit, photograph_id)
        self._active_ids.add(photograph_id)

    def record_end(self, photograph_id: int) -> None:
        if photograph_id in self._active_ids:
            with self._store.begin_write() as unit:
                set_crash_counts(unit, [photograph_id], 0)
            self._active_ids.remove(photograph_id)
