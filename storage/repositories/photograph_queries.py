"""Read-only queries that select photographs."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, select, union_all
from sqlalchemy.orm import aliased

from storage.domain.artifacts import ArchivedFile, ArtifactName
from storage.domain.dicom_entities import InstanceReference, StudyQuery
from storage.domain.events import EventType
from storage.domain.states import (
    MAX_RETRIEVAL_ATTEMPTS,
    MAX_TOTAL_RETRIEVAL_ATTEMPTS,
    DeliveryState,
    PhotographOrigin,
    PhotographState,
    SkipReason,
)
from storage.domain.work_items import PendingPhotograph
from storage.models.screening import Case, Event, File, Photograph, Result
from storage.repositories.patients import is_same_patient_across_issuers
from storage.repositories.unit_of_work import UnitOfWork

MAX_CONTROL_INSTANCES = 10


def list_pending_photographs(
    unit: UnitOfWork, pacs_names: Collection[str], photograph_ids: Collection[int] | None = None
) -> list[PendingPhotograph]:
    """Return the photographs to analyse, including automatic retries, in ascending order of failed retrievals.

    Args:
        photograph_ids: Restricts the result, unless it is None.
    """
    is_retried = Photograph.attempts.between(MAX_RETRIEVAL_ATTEMPTS, MAX_TOTAL_RETRIEVAL_ATTEMPTS - 1) | (
        Photograph.crash_count > 0
    )
    pending_ids = union_all(
        select(Photograph.id).filter_by(state=PhotographState.UNANALYSED),
        select(Photograph.id).filter_by(state=PhotographState.FAILED).where(is_retried),
    )
    # Columns are selected in place of ORM rows, because a backfill can leave very many photographs pending.
    uid_columns = (Photograph.study_uid, Photograph.series_uid, Photograph.sop_uid, Photograph.sop_class)
    statement = (
        select(
            Photograph.id,
            Photograph.pacs,
            Photograph.variant,
            Photograph.frame_number,
            Photograph.stale,
            File,
            *uid_columns,
        )
        .outerjoin(File, (File.photograph_id == Photograph.id) & (File.name == ArtifactName.SOURCE))
        .where(Photograph.id.in_(pending_ids))
        .order_by(Photograph.attempts, Photograph.id)
    )
    if photograph_ids is not None:
        statement = statement.where(Photograph.id.in_(photograph_ids))
    return [
        PendingPhotograph(
            id=photograph_id,
            pacs=pacs,
            instance=InstanceReference(*uids),
            source=source.archived_file if source else None,
            is_stale=is_stale,
            has_reused_uid=variant > 0 and frame_number == 1,
            frame_number=frame_number,
        )
        for photograph_id, pacs, variant, frame_number, is_stale, source, *uids in unit.session.execute(statement)
        if pacs in pacs_names
    ]


def find_source_file(unit: UnitOfWork, photograph_id: int) -> ArchivedFile | None:
    return unit.session.get_one(Photograph, photograph_id).current_files.get(ArtifactName.SOURCE)


def find_duplicate_photograph_id(unit: UnitOfWork, photograph_id: int, pacs_names: Collection[str]) -> int | None:
    """Return a copy from one of `pacs_names`, of the same patient, that is analysed or will be analysed first."""
    photograph = unit.session.get_one(Photograph, photograph_id)
    if photograph.results:
        return None
    statement = select(Photograph).filter_by(
        sop_uid=photograph.sop_uid, study_uid=photograph.study_uid, digest=photograph.digest
    )
    for candidate in unit.session.scalars(statement.order_by(Photograph.id)):
        is_analysed_first = candidate.state == PhotographState.UNANALYSED and candidate.id < photograph_id
        if (
            candidate.pacs in pacs_names
            and is_same_patient_across_issuers(photograph.case.patient.identity, candidate.case.patient.identity)
            and (candidate.results or is_analysed_first)
        ):
            return candidate.id
    return None


def list_source_instances(
    unit: UnitOfWork, pacs: str, photograph_id: int, *, whole_case: bool
) -> list[InstanceReference]:
    """Return the instance that `pacs` listed for the photograph, or those for its whole case.

    The list is empty if any of them came from another PACS or was pushed by a camera.
    """
    photograph = unit.session.get_one(Photograph, photograph_id)
    sources = photograph.case.photographs if whole_case else [photograph]
    if all(source.origin == PhotographOrigin.LISTED and source.pacs == pacs for source in sources):
        return [source.instance for source in sources]
    return []


def list_photograph_ids(unit: UnitOfWork, query: StudyQuery, delivery_state: DeliveryState | None = None) -> list[int]:
    """Return the photographs that match `query` and, if it is given, have a file in `delivery_state`."""
    conditions = [Photograph.files.any(File.delivery_state == delivery_state)] if delivery_state else []
    return _list_ids(unit, query, *conditions)


def list_retryable_photograph_ids(
    unit: UnitOfWork, query: StudyQuery, states: Collection[PhotographState]
) -> list[int]:
    """Return the photographs in `states` that match `query`. A withdrawn one is selected only by accession number."""
    conditions = [Photograph.state.in_(states), Photograph.skip_reason.is_distinct_from(SkipReason.REJECTED)]
    if not query.accession:
        conditions.append(~_build_withdrawn_condition())
    return _list_ids(unit, query, *conditions)


def list_outdated_photograph_ids(unit: UnitOfWork, query: StudyQuery, bundle_version: str) -> list[int]:
    """Return the photographs that match `query` and have a result, but no active one under `bundle_version`.

    A withdrawn photograph may belong to another patient, so it is included only if `query` has an accession number.
    """
    conditions = [
        Photograph.results.any(),
        ~Photograph.results.any((Result.bundle == bundle_version) & Result.withdrawn_at.is_(None)),
        Photograph.skip_reason.is_distinct_from(SkipReason.REJECTED),
        Photograph.state != PhotographState.UNANALYSED,
    ]
    if not query.accession:
        conditions += [~_build_withdrawn_condition(), ~Photograph.results.any(Result.bundle == bundle_version)]
    return _list_ids(unit, query, *conditions)


def list_control_instances(unit: UnitOfWork, pacs: str, excluded_study_uid: str = "") -> list[InstanceReference]:
    """Return the latest photographs that `pacs` has listed and sent, outside the study `excluded_study_uid`."""
    statement = (
        select(Photograph)
        .filter_by(pacs=pacs, origin=PhotographOrigin.LISTED, missing_since=None)
        .where(Photograph.digest != "", Photograph.study_uid != excluded_study_uid)
        .order_by(Photograph.id.desc())
        .limit(MAX_CONTROL_INSTANCES)
    )
    return [photograph.instance for photograph in unit.session.scalars(statement)]


def build_study_conditions(query: StudyQuery) -> list[ColumnElement[bool]]:
    """Translate `query` into conditions on Case."""
    conditions = []
    if query.since:
        conditions.append(Case.study_date >= query.since)
    if query.until:
        conditions.append(Case.study_date <= query.until)
    if query.accession:
        conditions.append(Case.accession == query.accession)
    return conditions


def build_superseded_condition() -> ColumnElement[bool]:
    """Match each Result whose photograph has a later one."""
    later = aliased(Result)
    return select(later.id).where(later.photograph_id == Result.photograph_id, later.id > Result.id).exists()


def _build_withdrawn_condition() -> ColumnElement[bool]:
    """Match each Photograph whose latest result is withdrawn, or that was orphaned before it had a result."""
    is_latest_withdrawn = Photograph.results.any(Result.withdrawn_at.is_not(None) & ~build_superseded_condition())
    withdrawals = select(Event.id).where(Event.photograph_id == Photograph.id, Event.action == EventType.WITHDRAWN)
    return is_latest_withdrawn | (~Photograph.results.any() & withdrawals.exists())


def _list_ids(unit: UnitOfWork, query: StudyQuery, *conditions: ColumnElement[bool]) -> list[int]:
    statement = select(Photograph.id).join(Case).where(*build_study_conditions(query), *conditions)
    return list(unit.session.scalars(statement.order_by(Photograph.id)))
