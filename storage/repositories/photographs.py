"""State changes of a photograph from registration until analysis."""

from collections.abc import Sequence
from dataclasses import asdict

from sqlalchemy import select

from storage.domain.artifacts import ArchivedFile, ArtifactName
from storage.domain.dicom_entities import Eye, InstanceReference, Study
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.states import MAX_RETRIEVAL_ATTEMPTS, PhotographOrigin, PhotographState, SkipReason, TombstoneKind
from storage.models.screening import Case, File, Photograph
from storage.repositories.cases import (
    get_or_create_case,
    list_study_cases,
    list_unflagged_related_cases,
    update_case_triage,
)
from storage.repositories.corrections import apply_laterality_correction, move_photograph_if_reassigned
from storage.repositories.patients import find_matching_case, resolve_case_from_header
from storage.repositories.tombstones import is_study_erased, select_tombstoned_uids
from storage.repositories.transitions import record_photograph_event, transition_photograph, update_photograph
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.withdrawal import WITHDRAWN_MESSAGE, withdraw_photographs


def filter_new_instances(
    unit: UnitOfWork, pacs: str, study: Study, instances: Sequence[InstanceReference]
) -> list[InstanceReference]:
    """Return the distinct instances that are not registered for `pacs`, created by fundusd, or erased."""
    sop_uids = [instance.uid for instance in instances]
    generated_uids = set(unit.session.scalars(select(File.sop_uid).where(File.sop_uid.in_(sop_uids))))
    erased_uids = select_tombstoned_uids(unit, TombstoneKind.ERASED, sop_uids if is_study_erased(unit, study) else ())
    select_keys = select(Photograph.pacs, Photograph.study_uid, Photograph.series_uid, Photograph.sop_uid)
    registered_keys = set(map(tuple, unit.session.execute(select_keys.where(Photograph.sop_uid.in_(sop_uids)))))
    instances_by_key = {
        (pacs, instance.study_uid, instance.series_uid, instance.uid): instance
        for instance in instances
        if instance.uid not in generated_uids and instance.uid not in erased_uids
    }
    return [instance for key, instance in instances_by_key.items() if key not in registered_keys]


def register_instances(
    unit: UnitOfWork, pacs: str, study: Study, instances: Sequence[InstanceReference], filter_message: str = ""
) -> int:
    """Register the new instances of a query response, and return their count.

    Args:
        filter_message: Explains why a filter excludes the study. If it is not empty, the instances are marked SKIPPED.
    """
    new_instances = filter_new_instances(unit, pacs, study, instances)
    if not new_instances and (not list_study_cases(unit, study.uid) or is_study_erased(unit, study)):
        return 0
    matching_case = find_matching_case(unit, pacs, study)
    case = matching_case or get_or_create_case(unit, study)
    case.has_other_modality |= study.has_other_modality
    # A photograph is both new and withdrawn if a restore has lost it.
    withdrawn_uids = select_tombstoned_uids(unit, TombstoneKind.WITHDRAWN, (instance.uid for instance in new_instances))
    for instance in new_instances:
        photograph = _insert_photograph(unit, pacs, instance, case, PhotographOrigin.LISTED)
        record_photograph_event(unit, photograph, EventType.LISTED)
        if filter_message:
            transition_photograph(photograph, PhotographState.SKIPPED, filter_message, SkipReason.FILTERED)
            record_photograph_event(unit, photograph, EventType.SKIPPED, filter_message)
        elif instance.uid in withdrawn_uids:
            withdraw_photographs(unit, [photograph.id], SYSTEM_ACTOR, WITHDRAWN_MESSAGE)
    if not matching_case:
        update_case_triage(unit, list_study_cases(unit, study.uid))
    return len(new_instances)


def register_pushed_instance(
    unit: UnitOfWork, pacs: str, study: Study, instance: InstanceReference, digest: str
) -> int | None:
    """Register an instance that was received by C-STORE.

    Returns:
        The photograph ID under which to archive it; None if it is archived, erased or created by fundusd.
    """
    if unit.session.scalar(select(File.id).filter_by(sop_uid=instance.uid)):
        return None
    if is_study_erased(unit, study):
        return None
    variants = unit.session.scalars(
        select(Photograph).filter_by(
            sop_uid=instance.uid, pacs=pacs, series_uid=instance.series_uid, study_uid=instance.study_uid
        )
    ).all()
    if any(variant.digest == digest and variant.case.patient.identity == study.patient for variant in variants):
        return None
    if unretrieved := next((variant for variant in variants if not variant.digest and variant.frame_number == 1), None):
        unretrieved.arrived_at = unit.now
        return unretrieved.id
    case = get_or_create_case(unit, study)
    photograph = _insert_photograph(unit, pacs, instance, case, PhotographOrigin.PUSHED, variant=len(variants))
    photograph.arrived_at = unit.now
    record_photograph_event(unit, photograph, EventType.PUSHED)
    return photograph.id


def register_frames(unit: UnitOfWork, first_frame_id: int, frame_count: int) -> dict[int, int]:
    """Register frames 2 to `frame_count` of a photograph's instance, unless they are registered.

    Returns:
        The photograph ID of each of those frames that has never been archived, by frame number.
    """
    first_frame = unit.session.get_one(Photograph, first_frame_id)
    pacs, instance = first_frame.pacs, first_frame.instance
    statement = select(Photograph).filter_by(
        sop_uid=instance.uid, pacs=pacs, series_uid=instance.series_uid, study_uid=instance.study_uid
    )
    rows = list(unit.session.scalars(statement))
    for frame_number in sorted(set(range(2, frame_count + 1)) - {row.frame_number for row in rows}):
        frame = _insert_photograph(unit, pacs, instance, first_frame.case, first_frame.origin, variant=len(rows))
        frame.frame_number = frame_number
        record_photograph_event(unit, frame, EventType.LISTED, f"frame {frame_number} of photograph {first_frame_id}")
        rows.append(frame)
    return {row.frame_number: row.id for row in rows if 1 < row.frame_number <= frame_count and not row.digest}


def record_retrieval(
    unit: UnitOfWork,
    photograph_id: int,
    source: ArchivedFile,
    study: Study,
    eye: Eye | None,
    camera: str,
    digest: str = "",
) -> None:
    """Record the archived source and its header attributes, and mark the photograph UNANALYSED.

    The header's `study` determines the case. A difference from an earlier retrieval is applied as a correction.

    Args:
        digest: Digest of the image content. Defaults to `source.sha256`.
    """
    with update_photograph(unit, photograph_id, EventType.FETCHED) as photograph:
        previous_case = photograph.case
        if photograph.digest:
            move_photograph_if_reassigned(unit, photograph, study)
            apply_laterality_correction(unit, photograph_id, eye)
        else:
            photograph.case = resolve_case_from_header(unit, photograph, study)
        photograph.eye = eye
        photograph.camera = camera
        photograph.digest = digest or source.sha256
        photograph.attempts = 0
        photograph.stale = False
        transition_photograph(photograph, PhotographState.UNANALYSED)
        for previous_source in [file for file in photograph.files if file.name == ArtifactName.SOURCE]:
            unit.session.delete(previous_source)
        photograph.files.append(File(name=ArtifactName.SOURCE, **asdict(source)))
        unit.session.flush()
        unit.session.expire(photograph, ["files"])
        update_case_triage(unit, [previous_case, photograph.case, *list_unflagged_related_cases(unit, photograph.case)])


def record_retrieval_failure(unit: UnitOfWork, photograph_id: int, error_message: str) -> bool:
    """Increment the photograph's count of failed retrievals.

    At MAX_RETRIEVAL_ATTEMPTS, an UNANALYSED photograph becomes FAILED and its case is queued for review.

    Returns:
        True if this call changed the state to FAILED.
    """
    with update_photograph(unit, photograph_id, EventType.POSTPONED, error_message) as photograph:
        photograph.attempts += 1
        if photograph.state != PhotographState.UNANALYSED:
            return False
        if photograph.attempts < MAX_RETRIEVAL_ATTEMPTS:
            photograph.message = error_message
            return False
        transition_photograph(photograph, PhotographState.FAILED, error_message)
        update_case_triage(unit, [photograph.case])
        return True


def mark_skipped(
    unit: UnitOfWork, photograph_id: int, message: str, skip_reason: SkipReason = SkipReason.UNSUPPORTED
) -> None:
    """Exclude the photograph from analysis.

    A current result remains valid even if a new bundle or filter excludes its source. That photograph returns to
    UNSENT or DELIVERED.
    """
    with update_photograph(unit, photograph_id, EventType.SKIPPED, message) as photograph:
        new_state = PhotographState.UNSENT if photograph.current_result else PhotographState.SKIPPED
        transition_photograph(photograph, new_state, message, skip_reason)
        photograph.attempts = 0
        update_case_triage(unit, [photograph.case])


def mark_failed(unit: UnitOfWork, photograph_id: int, error_message: str) -> None:
    """Mark the photograph FAILED without automatic retries, and queue its case for review."""
    with update_photograph(unit, photograph_id, EventType.FAILED, error_message) as photograph:
        transition_photograph(photograph, PhotographState.FAILED, error_message)
        photograph.attempts = 0
        update_case_triage(unit, [photograph.case])


def reset_for_analysis(
    unit: UnitOfWork, photograph_id: int, actor: str, reason: str, *, retrieve_again: bool = False
) -> None:
    """Mark the photograph UNANALYSED, keeping its results.

    Args:
        retrieve_again: Prefer the copy in the PACS to the archived source.
    """
    with update_photograph(unit, photograph_id, EventType.REOPENED, reason, actor=actor) as photograph:
        transition_photograph(photograph, PhotographState.UNANALYSED)
        photograph.attempts = 0
        photograph.stale = retrieve_again


def _insert_photograph(
    unit: UnitOfWork, pacs: str, instance: InstanceReference, case: Case, origin: PhotographOrigin, variant: int = 0
) -> Photograph:
    photograph = Photograph(
        pacs=pacs,
        study_uid=instance.study_uid,
        series_uid=instance.series_uid,
        sop_uid=instance.uid,
        variant=variant,
        sop_class=instance.sop_class,
        case=case,
        state=PhotographState.UNANALYSED,
        origin=origin,
    )
    unit.session.add(photograph)
    unit.session.flush()
    return photograph
