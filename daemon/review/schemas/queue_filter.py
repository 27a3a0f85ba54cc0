"""The reviewer's queue filter, which is carried from page to page in the query string."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self
from urllib.parse import urlencode

from fastapi import Depends, Query

from storage.domain.review import QueueFilter, Reading
from storage.domain.triage import Reason

MAX_SKIPPED_CASES = 40


@dataclass(frozen=True)
class UrlQueueFilter(QueueFilter):
    def add_skipped_case(self, case_id: int) -> Self:
        return replace(self, skipped_case_ids=(*self.skipped_case_ids, case_id)[-MAX_SKIPPED_CASES:])

    def clear_skipped_cases(self) -> Self:
        return replace(self, skipped_case_ids=())

    def build_url(self, path: str, **extra_parameters: int) -> str:
        skipped = "-".join(map(str, self.skipped_case_ids))
        parameters = {"reason": self.reason, "reading": self.reading, "skipped": skipped, **extra_parameters}
        query = urlencode({name: value for name, value in parameters.items() if value})
        return f"{path}?{query}" if query else path


async def _parse_queue_filter(
    reason: Reason | Literal[""] = "",
    reading: Reading | Literal[""] = "",
    skipped: Annotated[str, Query(pattern=r"^([0-9]{1,9}(-[0-9]{1,9})*)?$", max_length=10 * MAX_SKIPPED_CASES)] = "",
) -> UrlQueueFilter:
    skipped_case_ids = tuple(int(case_id) for case_id in skipped.split("-") if case_id)
    return UrlQueueFilter(reason or None, reading or None, skipped_case_ids)


QueueFilterParameters = Annotated[UrlQueueFilter, Depends(_parse_queue_filter)]
