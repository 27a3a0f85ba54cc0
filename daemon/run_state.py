"""The progress of one batch run, shared by its main thread and its sender threads."""

import logging
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime

from daemon.timing import StageTimer
from storage.clock import get_utc_now
from storage.domain.batch_runs import RunCounters

logger = logging.getLogger(__name__)


@dataclass
class BatchRunState:
    stop_event: threading.Event = field(default_factory=threading.Event)
    deadline: datetime | None = None
    counters: RunCounters = field(default_factory=RunCounters)
    timer: StageTimer = field(default_factory=StageTimer)
    was_interrupted: bool = False
    last_progress_time: float = field(default_factory=time.monotonic)
    """The watchdog's heartbeat, from time.monotonic()."""
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    @property
    def errors(self) -> list[str]:
        return self.counters.errors

    def record_progress(self) -> None:
        self.last_progress_time = time.monotonic()

    def should_stop(self) -> bool:
        """Return True once `stop_event` is set or `deadline` has passed.

        It is called before each unit of work, so it also records progress.
        """
        self.record_progress()
        if self.stop_event.is_set() or (self.deadline is not None and get_utc_now() >= self.deadline):
            self.was_interrupted = True
            self.record_error("The batch was stopped before it had finished. The next batch does the remaining work.")
        return self.was_interrupted

    def record_error(self, cause: Exception | str) -> None:
        """Log and keep the message of `cause`, once per run."""
        message = str(cause)
        with self._lock:
            if message not in self.errors:
                logger.error("%s", message)
                self.errors.append(message)

    def increment_counters(
        self, *, analysed: int = 0, flagged: int = 0, skipped: int = 0, failed: int = 0, sent: int = 0
    ) -> None:
        with self._lock:
            self.counters.analysed += analysed
            self.counters.flagged += flagged
            self.counters.skipped += skipped
            self.counters.failed += failed
            self.counters.sent += sent

    def __str__(self) -> str:
        counters = self.counters
        return (
            f"Analysed {counters.analysed} photographs and flagged {counters.flagged}; "
            f"skipped {counters.skipped}; failed {counters.failed}; sent {counters.sent} objects."
        )
