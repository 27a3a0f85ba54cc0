"""Batch runs, batch requests and the study inventory."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from storage.domain.dicom_entities import StudyQuery


@dataclass
class RunCounters:
    """`sent` counts DICOM instances, of which a photograph has several. The other counters count photographs."""

    analysed: int = 0
    flagged: int = 0
    skipped: int = 0
    failed: int = 0
    sent: int = 0
    errors: list[str] = field(default_factory=list)
    """Messages of the errors that prevented part of the work."""


@dataclass(frozen=True)
class BatchRunRecord:
    started_at: datetime
    ended_at: datetime | None
    """None if the run is in progress or was killed."""
    counters: RunCounters


class RequestState(StrEnum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    """No PACS lists the requested accession number. A request that meets an outage stays PENDING."""


@dataclass(frozen=True)
class BatchRequestRecord:
    id: int
    query: StudyQuery
    state: RequestState
    attempt_count: int
    message: str


@dataclass(frozen=True, slots=True)
class InventoryEntry:
    """A row of `listed_studies`, whose model describes the fields."""

    uid_digest: str
    patient_digest: str
    instance_count: int | None
    photograph_count: int | None = None
    checked_at: datetime | None = None
    is_baseline: bool = False
