"""Progress reporting for `fundusd` and `fundus-train`."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import Progress

LOG_INTERVAL_SECONDS = 15

log = logging.getLogger(__name__)


class ProgressReporter:
    """A context manager that shows a progress bar if stderr is a terminal, and otherwise logs periodically."""

    def __init__(self, title: str, total: int) -> None:
        self.title = title
        self.total = total
        self.completed_count = 0
        console = Console(stderr=True)
        self._bar = Progress(console=console, disable=not console.is_terminal, transient=True, redirect_stdout=False)
        self._task_id = self._bar.add_task(title, total=total)
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self) -> None:
        """Increment the completed count, like the method of the same name in `rich.progress`."""
        self.set_completed(self.completed_count + 1)

    def set_completed(self, completed_count: int, note: str = "") -> None:
        self.completed_count = completed_count
        self._bar.update(self._task_id, completed=completed_count, description=f"{self.title} {note}")
        is_log_due = completed_count == self.total or time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS
        if self._bar.disable and is_log_due:
            log.info("%s: %d of %d %s", self.title, completed_count, self.total, note)
            self._last_log_time = time.monotonic()
