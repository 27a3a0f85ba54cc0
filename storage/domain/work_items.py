"""Units of work that the repositories return to the batch."""

from dataclasses import dataclass
from typing import NamedTuple

from storage.domain.artifacts import ArchivedFile
from storage.domain.dicom_entities import Eye, InstanceReference, PatientIdentity, Study
from storage.domain.states import DeliveryState, Remediation


@dataclass(frozen=True)
class PendingPhotograph:
    """A photograph that awaits analysis."""

    id: int
    pacs: str
    instance: InstanceReference
    source: ArchivedFile | None
    is_stale: bool
    """The PACS may have a newer copy than `source`."""
    has_reused_uid: bool
    """A camera pushed it under the UIDs of a different photograph."""
    frame_number: int = 1


@dataclass(frozen=True)
class OutboundInstance:
    """An archived file and its delivery status."""

    id: int
    """The ID of the row in `files`."""
    photograph_id: int
    result_id: int | None
    """None for a verdict report or a rejection note."""
    name: str
    archived_file: ArchivedFile
    source_pacs: str
    """The name of the PACS that the photograph came from."""
    delivery_state: DeliveryState | None
    store_failure_count: int
    missing_count: int
    patient: PatientIdentity
    """The current patient of its case. After a correction, the archived file still names the previous one."""
    accession: str
    sop_uid: str | None
    was_sent: bool
    remediation: Remediation | None


@dataclass(frozen=True)
class SourcePhotograph:
    """What is stored about a photograph, for comparison with its PACS."""

    id: int
    pacs: str
    instance: InstanceReference
    study: Study
    eye: Eye | None
    is_retrieved: bool
    is_missing: bool
    """Its results were withdrawn because the PACS did not list it."""
    frame_number: int


class ResultReference(NamedTuple):
    photograph_id: int
    result_id: int


class CaseReference(NamedTuple):
    id: int
    study: Study
    photograph_ids: tuple[int, ...]
