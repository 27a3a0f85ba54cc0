"""Records and withdraws analysis results."""

import secrets
from collections.abc import Sequence

from sqlalchemy import select

from storage.domain.artifacts import MASK_DERIVED_NAMES, ArtifactName, ResultArtifact
from storage.domain.dicom_entities import StudyQuery
from storage.domain.events import EventType
from storage.domain.result_summary import ResultSummary
from storage.domain.states import DeliveryState, PhotographState, SkipReason
from storage.domain.work_items import CaseReference, ResultReference
from storage.models.review import Verdict
from storage.models.screening import Case, File, Photograph, Result
from storage.repositories.cases import update_case_triage
from storage.repositories.photograph_queries import build_study_conditions, build_superseded_condition
from storage.repositories.transitions import attach_artifact, transition_photograph, update_photograph
from storage.repositories.unit_of_work import UnitOfWork


def record_result(
    unit: UnitOfWork,
    photograph_id: int,
    bundle_version: str,
    summary: ResultSummary,
    artifacts: Sequence[ResultArtifact],
) -> None:
    """Store a result, enqueue its DICOM instances and triage the case.

    If an active result under `bundle_version` exists, it keeps its summary, and `artifacts` replace its discarded
    files. The analysis is discarded if the photograph was rejected, or its laterality was corrected, while it ran.
    """
    with update_photograph(unit, photograph_id, EventType.ANALYSED) as photograph:
        is_source_discarded = photograph.stale and ArtifactName.SOURCE not in photograph.current_files
        if is_source_discarded or photograph.skip_reason == SkipReason.REJECTED:
            return
        result = unit.session.scalar(
            select(Result).filter_by(photograph_id=photograph_id, bundle=bundle_version, withdrawn_at=None)
        )
        if result is None:
            result = Result(bundle=bundle_version, created_at=unit.now, summary=summary)
            photograph.results.append(result)
        for artifact in artifacts:
            attach_artifact(photograph, artifact, result)
        transition_photograph(photograph, PhotographState.UNSENT)
        photograph.missing_since = None
        photograph.attempts = 0
        update_case_triage(unit, [photograph.case])


def list_result_file_names(unit: UnitOfWork, photograph_id: int, bundle_version: str) -> set[str]:
    """Return the names of the files that the active result under `bundle_version` has, or must not get again."""
    result = unit.session.scalar(
        select(Result).filter_by(photograph_id=photograph_id, bundle=bundle_version, withdrawn_at=None)
    )
    if result is None:
        return set()
    is_active = File.delivery_state.is_distinct_from(DeliveryState.WITHDRAWN)
    names = set(unit.session.scalars(select(File.name).where(File.result_id == result.id, is_active)))
    return names.union(MASK_DERIVED_NAMES) if result.corrections else names


def choose_result_directory_name(unit: UnitOfWork, photograph_id: int, bundle_version: str) -> str:
    """Return `bundle_version`, with a random suffix if that directory has withdrawn files, which must stay intact."""
    statement = select(File.id).filter_by(photograph_id=photograph_id, delivery_state=DeliveryState.WITHDRAWN)
    has_withdrawn_file = unit.session.scalar(statement.join(Result).filter_by(bundle=bundle_version).limit(1))
    return f"{bundle_version}-{secrets.token_hex(4)}" if has_withdrawn_file else bundle_version


def list_superseded_results(unit: UnitOfWork, query: StudyQuery) -> list[ResultReference]:
    """Return the active results that match `query`, and whose photograph has a later result and is DELIVERED.

    A result whose masks a reviewer has corrected is never superseded.
    """
    statement = (
        select(Result.photograph_id, Result.id)
        .join(Photograph)
        .join(Case)
        .where(*build_study_conditions(query), Result.withdrawn_at.is_(None))
        .where(Photograph.state == PhotographState.DELIVERED, build_superseded_condition())
        .where(~Result.corrections.any())
        .order_by(Result.id)
    )
    return [ResultReference(*row) for row in unit.session.execute(statement)]


def list_withdrawable_cases(unit: UnitOfWork, query: StudyQuery) -> list[CaseReference]:
    """Return the cases that match `query` and have a result or a verdict that may stand in the PACS."""
    has_result = Photograph.results.any(Result.withdrawn_at.is_(None)) | Photograph.missing_since.is_not(None)
    has_verdict = select(Verdict.id).where(Verdict.case_id == Case.id, Verdict.withdrawn_at.is_(None)).exists()
    statement = select(Case).where(*build_study_conditions(query), Case.photographs.any(has_result) | has_verdict)
    return [
        CaseReference(case.id, case.study, tuple(photograph.id for photograph in case.photographs))
        for case in unit.session.scalars(statement.order_by(Case.id))
    ]
