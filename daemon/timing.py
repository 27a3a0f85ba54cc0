"""Accumulates wall-clock time by pipeline stage."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class StageTimer:
    def __init__(self) -> None:
        self.seconds_by_stage: dict[str, float] = {}

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the `with` block to the total of `stage`."""
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.add_durations({stage: time.perf_counter() - start_time})

    def add_durations(self, seconds_by_stage: Mapping[str, float]) -> None:
        for stage, seconds in seconds_by_stage.items():
            self.seconds_by_stage[stage] = self.seconds_by_stage.get(stage, 0) + seconds
