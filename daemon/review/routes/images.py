"""Photographs, their overlays, and prior studies from the PACS."""

import threading
from concurrent.futures import Future
from datetime import timedelta
from itertools import groupby
from typing import Literal

from fastapi import APIRouter, HTTPException, Response

from daemon.imaging.contours import RegionOfInterest
from daemon.imaging.jpeg import RenderedImage
from daemon.review.auth.dependencies import AuthenticatedUser, Context, Reviewer, audit_access
from daemon.review.context import ReviewContext
from daemon.review.formatting import format_date
from daemon.review.imaging.prior_studies import PriorStudies
from daemon.review.routes.cases import get_entry_or_404
from daemon.review.schemas.case_view import PriorImageView, PriorStudiesResponse, PriorStudyView
from daemon.review.schemas.parameters import RowId
from storage.domain.artifacts import ArchivedFile, ArtifactName
from storage.domain.review import AuditAction
from storage.repositories.auth.audit_log import has_recent_entry
from storage.repositories.review.queue import find_photograph

router = APIRouter()

AUDIT_DEDUPLICATION_WINDOW = timedelta(minutes=5)
ImageSize = Literal["preview", "full"]
_audit_lock = threading.Lock()


@router.get("/photographs/{photograph_id}/{size}.jpg")
def get_photograph(user: Reviewer, context: Context, photograph_id: RowId, size: ImageSize) -> Response:
    source = _get_audited_file(context, user, photograph_id, ArtifactName.SOURCE)
    return _create_jpeg_response(context.image_cache.get_photograph(source), size)


@router.get("/photographs/{photograph_id}/outlines")
def get_contours(user: Reviewer, context: Context, photograph_id: RowId) -> Response:
    segmentation = _get_audited_file(context, user, photograph_id, ArtifactName.SEGMENTATION)
    return Response(context.image_cache.get_contours_json(segmentation), media_type="application/json")


@router.get("/photographs/{photograph_id}/heat.png")
def get_heatmap(user: Reviewer, context: Context, photograph_id: RowId) -> Response:
    uncertainty = _get_audited_file(context, user, photograph_id, ArtifactName.UNCERTAINTY)
    return Response(context.image_cache.get_heatmap(uncertainty).png, media_type="image/png")


@router.get("/photographs/{photograph_id}/doubts")
def list_uncertain_regions(user: Reviewer, context: Context, photograph_id: RowId) -> list[RegionOfInterest]:
    uncertainty = _get_audited_file(context, user, photograph_id, ArtifactName.UNCERTAINTY)
    return context.image_cache.get_heatmap(uncertainty).uncertain_regions


@router.get("/cases/{case_id}/earlier")
def poll_prior_studies(user: Reviewer, context: Context, case_id: RowId) -> PriorStudiesResponse | None:
    """Return null while the query is running, so that a slow PACS does not block the page's other requests."""
    future = _load_prior_studies(context, user, case_id)
    if not future.done():
        return None
    result = future.result()
    if not (result.is_complete or result.images):
        context.prior_studies.invalidate_case(case_id)
    studies = [
        PriorStudyView(
            date=str(study_date or ""),
            title=format_date(study_date),
            photographs=[
                PriorImageView(eye=image.eye, url=f"/cases/{case_id}/earlier/{image.key}") for image in images
            ],
        )
        for study_date, images in groupby(result.images, lambda image: image.study_date)
    ]
    return PriorStudiesResponse(studies=studies, warnings=sorted(result.warnings))


@router.get("/cases/{case_id}/earlier/{key}/{size}.jpg")
def get_prior_photograph(user: Reviewer, context: Context, case_id: RowId, key: str, size: ImageSize) -> Response:
    for prior_image in _load_prior_studies(context, user, case_id).result().images:
        if prior_image.key == key:
            return _create_jpeg_response(prior_image.image, size)
    raise HTTPException(404, "The PACS no longer gives this photograph.")


def _create_jpeg_response(image: RenderedImage, size: ImageSize) -> Response:
    content = image.full_jpeg if size == "full" else image.preview_jpeg
    return Response(content, headers={"Picture-Size": f"{image.width}x{image.height}"}, media_type="image/jpeg")


def _get_audited_file(
    context: ReviewContext, user: AuthenticatedUser, photograph_id: int, name: ArtifactName
) -> ArchivedFile:
    with context.store.begin_read() as unit:
        photograph = find_photograph(unit, photograph_id)
        archived_file = photograph.current_files.get(name) if photograph else None
    if not (photograph and archived_file):
        raise HTTPException(404, "The archive has no such picture.")
    _audit_once(context, user, photograph.case_id, AuditAction.PHOTOGRAPHS_SENT, AuditAction.CASE_OPENED)
    return archived_file


def _load_prior_studies(context: ReviewContext, user: AuthenticatedUser, case_id: int) -> Future[PriorStudies]:
    with context.store.begin_read() as unit:
        get_entry_or_404(unit, case_id)
    _audit_once(context, user, case_id, AuditAction.PRIOR_STUDIES_QUERIED)
    return context.prior_studies.load_async(case_id)


def _audit_once(
    context: ReviewContext, user: AuthenticatedUser, case_id: int, action: AuditAction, *implying_actions: AuditAction
) -> None:
    """Audit `action` unless it, or an action that implies it, was audited recently: one view is a dozen requests."""
    with _audit_lock:
        with context.store.begin_read() as unit:
            actions = (action, *implying_actions)
            is_audited = has_recent_entry(unit, user.actor, actions, case_id, AUDIT_DEDUPLICATION_WINDOW)
        if not is_audited:
            audit_access(context, user, action, [case_id])
