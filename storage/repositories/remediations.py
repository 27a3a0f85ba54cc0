"""The queue of files whose copy in a PACS must be rejected or replaced."""

from collections.abc import Collection, Mapping
from datetime import datetime

from pydicom.uid import generate_uid
from sqlalchemy import func, select

from storage.domain.artifacts import ArtifactName, ResultArtifact
from storage.domain.events import EventType
from storage.domain.states import REJECTIONS, URGENT_REMEDIATIONS, DeliveryState, PhotographState, Remediation
from storage.domain.work_items import OutboundInstance
from storage.models.review import Verdict
from storage.models.screening import Event, File, Photograph, Result
from storage.repositories.deliveries import build_remediation_condition, list_instances
from storage.repositories.transitions import attach_artifact, transition_file, transition_photograph, update_photograph
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.withdrawal import schedule_remediation, withdraw_file

FRACTIONAL_SEGMENTATION_NAMES = (ArtifactName.UNCERTAINTY, ArtifactName.PROBABILITY)


def list_remediations(unit: UnitOfWork, photograph_id: int) -> list[OutboundInstance]:
    return list_instances(unit, File.photograph_id == photograph_id, build_remediation_condition(list(Remediation)))


def list_active_instances(unit: UnitOfWork, photograph_id: int) -> list[OutboundInstance]:
    """Return the photograph's outbound instances that are not WITHDRAWN, oldest first."""
    return list_instances(unit, File.photograph_id == photograph_id, File.delivery_state != DeliveryState.WITHDRAWN)


def list_instances_by_uid(unit: UnitOfWork, sop_uids: Collection[str]) -> list[OutboundInstance]:
    return list_instances(unit, File.sop_uid.in_(sop_uids))


def list_photograph_ids_to_remediate(
    unit: UnitOfWork, pacs_names: Collection[str], remediations: Collection[Remediation] = URGENT_REMEDIATIONS
) -> list[int]:
    """Return the photographs from `pacs_names` that have a file with one of `remediations`, newest first."""
    statement = (
        select(File.photograph_id, Photograph.pacs).join(Photograph).where(build_remediation_condition(remediations))
    )
    rows = unit.session.execute(statement)
    return sorted({photograph_id for photograph_id, pacs in rows if pacs in pacs_names}, reverse=True)


def list_sibling_ids_to_remediate(unit: UnitOfWork, photograph_id: int) -> list[int]:
    """Return the other photographs of the same case and PACS that have a file with an urgent remediation."""
    photograph = unit.session.get_one(Photograph, photograph_id)
    statement = (
        select(Photograph.id)
        .filter_by(case_id=photograph.case_id, pacs=photograph.pacs)
        .where(Photograph.id != photograph_id, Photograph.files.any(build_remediation_condition(URGENT_REMEDIATIONS)))
    )
    return list(unit.session.scalars(statement.order_by(Photograph.id)))


def complete_remediations(unit: UnitOfWork, instances: Collection[OutboundInstance]) -> None:
    """Clear the remediation of each instance, unless another process has changed it since it was read."""
    for outbound in instances:
        file = unit.session.get_one(File, outbound.id)
        if file.remediation == outbound.remediation:
            file.remediation = Remediation.RETIRED if file.remediation in REJECTIONS else None


def reject_instances(unit: UnitOfWork, instances: Collection[OutboundInstance]) -> None:
    for outbound in instances:
        with update_photograph(unit, outbound.photograph_id, EventType.FILE_WITHDRAWN, artifact_name=outbound.name):
            withdraw_file(unit.session.get_one(File, outbound.id), Remediation.REJECT_INCORRECT)


def replace_rejection_note(
    unit: UnitOfWork, note: OutboundInstance, instances: Collection[OutboundInstance], remediation: Remediation
) -> None:
    """Cancel `note`, and schedule a new one that references only `instances`."""
    with update_photograph(unit, note.photograph_id, EventType.FILE_WITHDRAWN, artifact_name=note.name):
        transition_file(unit.session.get_one(File, note.id), DeliveryState.WITHDRAWN)
        for outbound in instances:
            schedule_remediation(unit.session.get_one(File, outbound.id), remediation)


def replace_instances(
    unit: UnitOfWork, replacements: Mapping[OutboundInstance, ResultArtifact | None], remediation: Remediation
) -> None:
    """Withdraw each instance with `remediation`, and enqueue its replacement.

    Args:
        replacements: None for a damaged file, which the next analysis or the verdict report writer creates again.
    """
    for outbound, artifact in replacements.items():
        file = unit.session.get_one(File, outbound.id)
        previous_state = file.delivery_state
        if previous_state == DeliveryState.WITHDRAWN:  # A command has withdrawn it since it was read.
            continue
        with update_photograph(unit, file.photograph_id, EventType.REPLACED, artifact_name=file.name) as photograph:
            withdraw_file(file, remediation)
            if verdict := unit.session.scalar(select(Verdict).filter_by(report_uid=file.sop_uid)):
                verdict.report_uid = artifact.sop_uid if artifact else generate_uid(None)
                verdict.report_due = artifact is None
            if artifact:
                replacement = attach_artifact(photograph, artifact, file.result)
                if previous_state in (DeliveryState.WITHHELD, DeliveryState.DECLINED):
                    transition_file(replacement, previous_state)
            elif file.result and file.result is photograph.current_result:
                transition_photograph(photograph, PhotographState.UNANALYSED)


def find_restore_time(unit: UnitOfWork) -> datetime | None:
    return unit.session.scalar(select(func.max(Event.timestamp)).where(Event.action == EventType.RESTORED))


def get_bundle_version(unit: UnitOfWork, outbound: OutboundInstance) -> str:
    return unit.session.get_one(Result, outbound.result_id).bundle


def adopt_instance(unit: UnitOfWork, outbound: OutboundInstance, artifact: ResultArtifact) -> bool:
    """Substitute `artifact`, which the PACS holds, for an instance that is still DUE. Return False if it is not."""
    file = unit.session.get_one(File, outbound.id)
    if file.delivery_state != DeliveryState.DUE:
        return False
    with update_photograph(unit, file.photograph_id, EventType.ADOPTED, artifact_name=file.name):
        archived_file = artifact.archived_file
        file.path, file.sha256, file.size = archived_file.path, archived_file.sha256, archived_file.size
        file.sop_uid = artifact.sop_uid
        file.sent_at = unit.now
        transition_file(file, DeliveryState.DONE)
        # 0.1.0 may have created it.
        schedule_remediation(file, Remediation.REENCODE if file.name in FRACTIONAL_SEGMENTATION_NAMES else None)
    return True
