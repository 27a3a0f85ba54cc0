"""The transactional outbox: archived DICOM instances and their delivery to a PACS."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import ColumnElement, func, select

from storage.domain.artifacts import MASK_DERIVED_NAMES, ResultArtifact
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.states import (
    ANALYSED_STATES,
    REJECTIONS,
    URGENT_REMEDIATIONS,
    DeliveryState,
    PhotographState,
    Remediation,
)
from storage.domain.work_items import OutboundInstance
from storage.models.screening import Event, File, Photograph, Result
from storage.repositories.arrivals import list_arrival_deliveries
from storage.repositories.transitions import (
    attach_artifact,
    record_photograph_event,
    transition_file,
    transition_photograph,
    update_photograph,
)
from storage.repositories.unit_of_work import UnitOfWork

FIRST_PRIORITY_RETRY_DELAY = timedelta(minutes=1)
MAX_PRIORITY_RETRY_DOUBLINGS = 6
EVENT_TYPE_BY_DELIVERY_STATE = {
    DeliveryState.DUE: EventType.DUE,
    DeliveryState.DECLINED: EventType.DECLINED,
    DeliveryState.WITHHELD: EventType.WITHHELD,
}


def list_photograph_ids_to_deliver(
    unit: UnitOfWork, pacs_names: Collection[str], delivery_state: DeliveryState = DeliveryState.DUE
) -> list[int]:
    """Return the photographs from `pacs_names` that have a file in `delivery_state`."""
    statement = select(File.photograph_id, Photograph.pacs).join(Photograph)
    rows = unit.session.execute(statement.where(File.delivery_state == delivery_state))
    return sorted({photograph_id for photograph_id, pacs in rows if pacs in pacs_names})


def list_refused_photograph_ids(unit: UnitOfWork) -> dict[int, None]:
    """Return, as an ordered set, the photographs with a DUE file that has failed to store; fewest failures first."""
    statement = select(File.photograph_id).where(File.delivery_state == DeliveryState.DUE, File.store_failure_count > 0)
    ordered = statement.group_by(File.photograph_id).order_by(func.max(File.store_failure_count), File.photograph_id)
    return dict.fromkeys(unit.session.scalars(ordered))


def list_priority_deliveries(unit: UnitOfWork, pacs_names: Collection[str]) -> list[int]:
    """Return the IDs of photographs with a DUE report or note, or an untried remediation or arrival result.

    After a failed attempt, a report or note is left out for a delay that doubles with each failure.
    """
    is_due_report = (File.delivery_state == DeliveryState.DUE) & File.result_id.is_(None)
    photograph_ids = set(list_arrival_deliveries(unit, pacs_names))
    is_untried_remediation = build_remediation_condition(URGENT_REMEDIATIONS) & (File.store_failure_count == 0)
    for condition in (is_due_report, is_untried_remediation):
        rows = unit.session.execute(select(File, Photograph.pacs).join(Photograph).where(condition)).all()
        photograph_ids.update(
            file.photograph_id for file, pacs in rows if pacs in pacs_names and not _is_backing_off(unit, file)
        )
    return sorted(photograph_ids)


def build_remediation_condition(remediations: Collection[Remediation]) -> ColumnElement[bool]:
    """Match the files that await one of `remediations`. A replacement is suspended while its file is WITHDRAWN."""
    is_actionable = File.remediation.in_(REJECTIONS) | (File.delivery_state != DeliveryState.WITHDRAWN)
    return File.remediation.in_(remediations) & is_actionable


def list_outbound_instances(
    unit: UnitOfWork, photograph_id: int, delivery_state: DeliveryState = DeliveryState.DUE
) -> list[OutboundInstance]:
    return list_instances(unit, File.photograph_id == photograph_id, File.delivery_state == delivery_state)


def list_unconfirmed_instances(
    unit: UnitOfWork, pacs_names: Collection[str], sop_uids: Collection[str]
) -> list[OutboundInstance]:
    """Return the UNCONFIRMED instances among `sop_uids` whose photograph is from `pacs_names`."""
    instances = list_instances(unit, File.sop_uid.in_(sop_uids), File.delivery_state == DeliveryState.UNCONFIRMED)
    return [outbound for outbound in instances if outbound.source_pacs in pacs_names]


def has_unconfirmed_instance_older_than(unit: UnitOfWork, pacs_names: Collection[str], age: timedelta) -> bool:
    statement = select(File.id).join(Photograph).where(Photograph.pacs.in_(pacs_names))
    statement = statement.where(File.delivery_state == DeliveryState.UNCONFIRMED, File.sent_at < unit.now - age)
    return unit.session.scalar(statement.limit(1)) is not None


def get_result_files(unit: UnitOfWork, result_id: int) -> dict[str, OutboundInstance]:
    """Return all files of a result by name, including those that are not sent."""
    return {outbound.name: outbound for outbound in list_instances(unit, File.result_id == result_id)}


def enqueue_artifact(unit: UnitOfWork, photograph_id: int, artifact: ResultArtifact, actor: str) -> None:
    """Enqueue an instance that belongs to no result for the photograph's destination. Idempotent per SOP UID."""
    with update_photograph(
        unit, photograph_id, EventType.ENQUEUED, actor=actor, artifact_name=artifact.name
    ) as photograph:
        if all(file.sop_uid != artifact.sop_uid for file in photograph.files):
            attach_artifact(photograph, artifact)


def add_result_artifact(unit: UnitOfWork, sibling: OutboundInstance, artifact: ResultArtifact) -> OutboundInstance:
    """Enqueue an additional instance for the result to which `sibling` belongs."""
    with update_photograph(unit, sibling.photograph_id, EventType.ENQUEUED, artifact_name=artifact.name) as photograph:
        file = attach_artifact(photograph, artifact, unit.session.get_one(Result, sibling.result_id))
        unit.session.flush()
        return _build_outbound_instance(file)


def mark_sent(unit: UnitOfWork, outbound: OutboundInstance, *, needs_confirmation: bool) -> None:
    with _update_file(unit, outbound, EventType.SENT) as file:
        file.sent_at = unit.now
        transition_file(file, DeliveryState.UNCONFIRMED if needs_confirmation else DeliveryState.DONE)


def mark_confirmed(unit: UnitOfWork, outbound_instances: Collection[OutboundInstance]) -> None:
    file_ids = [outbound.id for outbound in outbound_instances]
    for file in unit.session.scalars(select(File).where(File.id.in_(file_ids))).all():
        transition_file(file, DeliveryState.DONE)
        record_photograph_event(unit, file.photograph, EventType.CONFIRMED, artifact_name=file.name)


def record_store_failure(unit: UnitOfWork, outbound: OutboundInstance, error_message: str) -> None:
    """Count a failed attempt to store the instance, which remains DUE."""
    with _update_file(unit, outbound, EventType.STORE_FAILED, error_message) as file:
        file.store_failure_count += 1


def record_missing_instance(unit: UnitOfWork, outbound: OutboundInstance, reason: str) -> None:
    """Enqueue again an instance that the PACS accepted but does not have."""
    with _update_file(unit, outbound, EventType.INSTANCE_MISSING, reason) as file:
        file.missing_count += 1
        file.sent_at = None
        transition_file(file, DeliveryState.DUE)


def set_delivery_state(
    unit: UnitOfWork,
    outbound: OutboundInstance,
    delivery_state: DeliveryState,
    reason: str = "",
    actor: str = SYSTEM_ACTOR,
) -> None:
    """Set `delivery_state`, which must be DUE, DECLINED or WITHHELD, and reset the failure counts."""
    with _update_file(unit, outbound, EVENT_TYPE_BY_DELIVERY_STATE[delivery_state], reason, actor) as file:
        file.store_failure_count = 0
        file.missing_count = 0
        transition_file(file, delivery_state)


def can_regenerate_file(unit: UnitOfWork, outbound: OutboundInstance) -> bool:
    """Return False for a file that no analysis creates: a verdict report, a rejection note or part of a correction."""
    if outbound.result_id is None:
        return False
    return not (outbound.name in MASK_DERIVED_NAMES and unit.session.get_one(Result, outbound.result_id).corrections)


def discard_damaged_file(unit: UnitOfWork, outbound: OutboundInstance, error_message: str) -> None:
    """Delete the record of a result's file, so that the next analysis creates it again under a new UID."""
    with update_photograph(
        unit, outbound.photograph_id, EventType.FILE_DISCARDED, error_message, artifact_name=outbound.name
    ) as photograph:
        unit.session.delete(unit.session.get_one(File, outbound.id))
        unit.session.flush()
        unit.session.expire(photograph, ["files"])
        transition_photograph(photograph, PhotographState.UNANALYSED, error_message)


@contextmanager
def _update_file(
    unit: UnitOfWork, outbound: OutboundInstance, event_type: EventType, reason: str = "", actor: str = SYSTEM_ACTOR
) -> Iterator[File]:
    with update_photograph(
        unit, outbound.photograph_id, event_type, reason, actor=actor, artifact_name=outbound.name
    ) as photograph:
        yield unit.session.get_one(File, outbound.id)
        if reason and photograph.state in ANALYSED_STATES:
            photograph.message = reason


def _is_backing_off(unit: UnitOfWork, file: File) -> bool:
    if not file.store_failure_count:
        return False
    failed_at = unit.session.scalar(
        select(Event.timestamp)
        .filter_by(photograph_id=file.photograph_id, action=f"{EventType.STORE_FAILED} {file.name}")
        .order_by(Event.id.desc())
        .limit(1)
    )
    delay = FIRST_PRIORITY_RETRY_DELAY * 2 ** min(file.store_failure_count - 1, MAX_PRIORITY_RETRY_DOUBLINGS)
    return failed_at is not None and failed_at <= unit.now < failed_at + delay


def list_instances(unit: UnitOfWork, *conditions: ColumnElement[bool]) -> list[OutboundInstance]:
    files = unit.session.scalars(select(File).where(*conditions).order_by(File.id))
    return [_build_outbound_instance(file) for file in files]


def _build_outbound_instance(file: File) -> OutboundInstance:
    case = file.photograph.case
    return OutboundInstance(
        id=file.id,
        photograph_id=file.photograph_id,
        result_id=file.result_id,
        name=file.name,
        archived_file=file.archived_file,
        source_pacs=file.photograph.pacs,
        delivery_state=file.delivery_state,
        store_failure_count=file.store_failure_count,
        missing_count=file.missing_count,
        patient=case.patient.identity,
        accession=case.accession,
        sop_uid=file.sop_uid,
        was_sent=file.sent_at is not None,
        remediation=file.remediation,
    )
