"""Deletes archived source photographs that came from a PACS and are no longer needed. Results are never pruned."""

from datetime import datetime, timedelta
from itertools import batched

from sqlalchemy import Select, select, union
from sqlalchemy.orm import aliased

from storage.archive import Archive
from storage.database.engine import Database
from storage.domain.artifacts import ArtifactName
from storage.domain.events import EventType
from storage.domain.states import IN_FLIGHT_DELIVERY_STATES, PhotographOrigin, PhotographState
from storage.maintenance.lock import acquire_maintenance_lock
from storage.models.review import Verdict
from storage.models.screening import Case, Event, File, Photograph
from storage.repositories.cases import build_waiting_condition
from storage.repositories.unit_of_work import insert_event

FILES_PER_TRANSACTION = 200


def prune_sources(database: Database, retention_days: int, now: datetime, actor: str) -> int:
    """Delete the sources of closed cases that have had no event for `retention_days`, and return their count.

    Files are deleted before each commit, so the next call completes an interrupted one.
    """
    archive = Archive(database.archive_directory)
    select_expired = _select_expired_sources(now - timedelta(retention_days))
    reason = f"its case was unchanged for {retention_days} days"
    pruned_count = 0
    with acquire_maintenance_lock(database.archive_directory):
        with database.open_read_session() as session:
            candidate_ids = session.scalars(select_expired.with_only_columns(File.id)).all()
        for file_ids in batched(candidate_ids, FILES_PER_TRANSACTION, strict=False):
            with database.begin_transaction() as session:
                # The conditions are evaluated again under the write lock, because a case may have been reopened.
                for file in session.scalars(select_expired.where(File.id.in_(file_ids))).all():
                    archive.get_path(file.archived_file).unlink(missing_ok=True)
                    case_id = file.photograph.case_id
                    insert_event(session, now, EventType.SOURCE_PRUNED, actor, reason, case_id, file.photograph_id)
                    session.delete(file)
                    pruned_count += 1
    return pruned_count


def _select_expired_sources(cutoff: datetime) -> Select[File]:
    open_case_ids = union(
        select(Case.id).where(build_waiting_condition()).correlate(None),
        select(Verdict.case_id).filter_by(report_due=True),
    )
    sibling = aliased(File)
    in_flight_files = select(sibling.id).where(
        sibling.photograph_id == Photograph.id, sibling.delivery_state.in_(IN_FLIGHT_DELIVERY_STATES)
    )
    recent_events = select(Event.id).where(
        Event.case_id == Case.id, Event.timestamp >= cutoff, Event.action != EventType.SOURCE_PRUNED
    )
    return (
        select(File)
        .join(Photograph, Photograph.id == File.photograph_id)
        .join(Case, Case.id == Photograph.case_id)
        .where(
            File.name == ArtifactName.SOURCE,
            Photograph.origin == PhotographOrigin.LISTED,  # A pushed photograph may exist in no PACS.
            Photograph.state.in_((PhotographState.DELIVERED, PhotographState.SKIPPED)),
            Case.id.not_in(open_case_ids),
            ~in_flight_files.exists(),
            ~recent_events.exists(),
        )
    )
