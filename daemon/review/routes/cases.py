"""A case's page, claim, verdict and printable summary."""

from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response

from daemon.review.auth.dependencies import Context, Reviewer, audit_access
from daemon.review.context import ReviewContext
from daemon.review.corrections.files import prepare_correction, store_corrections
from daemon.review.imaging.heatmap import LEGEND_COLOURS, MAX_SCALE_PROBABILITY
from daemon.review.reading_policy import is_model_hidden, requires_second_reading
from daemon.review.schemas.case_view import (
    ClaimResponse,
    VerdictResponse,
    build_case_view,
    build_image_references,
    build_summary_photographs,
    describe_model_results,
)
from daemon.review.schemas.measurement_table import build_measurement_columns
from daemon.review.schemas.parameters import RowId
from daemon.review.schemas.queue_filter import QueueFilterParameters
from daemon.review.schemas.verdict_form import MAX_NOTE_LENGTH, VerdictForm, encode_initial_values
from daemon.review.templating import render_page
from storage.domain.review import AuditAction, ConflictError, InvalidRequestError
from storage.repositories.auth.audit_log import write_audit_entry
from storage.repositories.review import verdicts
from storage.repositories.review.claims import claim_case, release_claim
from storage.repositories.review.mask_corrections import list_applicable_edits
from storage.repositories.review.queue import QueueEntry, find_entry, list_next_case_ids
from storage.repositories.unit_of_work import UnitOfWork

router = APIRouter(prefix="/cases/{case_id}")

PREFETCH_CASE_COUNT = 2


def get_entry_or_404(unit: UnitOfWork, case_id: int) -> QueueEntry:
    if entry := find_entry(unit, case_id):
        return entry
    raise HTTPException(404, "There is no such case.")


@router.get("")
def show_case(
    user: Reviewer, context: Context, request: Request, case_id: RowId, queue_filter: QueueFilterParameters
) -> Response:
    with context.store.begin_write() as unit:
        claim_conflict_message = _try_claim_case(unit, context, case_id, user.name)
        write_audit_entry(unit, user.actor, AuditAction.CASE_OPENED, [case_id])
    with context.store.begin_read() as unit:
        entry = get_entry_or_404(unit, case_id)
        hide_model = is_model_hidden(context.settings.review, user.name, entry)
        case_view = build_case_view(unit, entry.case, hide_model=hide_model)
        revised_verdict = verdicts.find_revised_verdict(unit, entry, user.name)
        response = render_page(
            request,
            "case.html",
            entry=entry,
            claim_conflict_message=claim_conflict_message,
            reading=verdicts.get_next_reading(entry, user.name),
            revision=verdicts.compute_case_revision(unit, entry.case),
            verdict_history=verdicts.list_visible_verdicts(unit, entry, user.name),
            initial_values=encode_initial_values(revised_verdict) if revised_verdict else "",
            case_view=case_view,
            hide_model=hide_model,
            queue_filter=queue_filter,
            measurement_columns=[] if hide_model else build_measurement_columns(entry.case),
            legend_colours=LEGEND_COLOURS,
            max_scale_probability=MAX_SCALE_PROBABILITY,
            recall_settings=context.settings.recall,
            max_note_length=MAX_NOTE_LENGTH,
        )
    if prior_case_ids := [prior_case.case_id for prior_case in case_view.prior_cases]:
        audit_access(context, user, AuditAction.PRIOR_CASES_VIEWED, prior_case_ids)
    return response


@router.post("/claim")
def renew_claim(user: Reviewer, context: Context, case_id: RowId, queue_filter: QueueFilterParameters) -> ClaimResponse:
    """Renew the claim, and prefetch the next cases. The page calls this once rendered, and then while in use."""
    with context.store.begin_write() as unit:
        conflict_message = _try_claim_case(unit, context, case_id, user.name)
    with context.store.begin_read() as unit:
        next_ids = list_next_case_ids(unit, user.name, queue_filter.add_skipped_case(case_id), PREFETCH_CASE_COUNT)
        next_case_images = []
        if next_ids:
            next_entry = get_entry_or_404(unit, next_ids[0])
            hide_model = is_model_hidden(context.settings.review, user.name, next_entry)
            next_case_images = build_image_references(next_entry.case, hide_model=hide_model)
    context.prefetch_cases(next_ids)
    return ClaimResponse(conflict_message=conflict_message, next_case_images=next_case_images)


@router.post("/release")
def leave_case(user: Reviewer, context: Context, case_id: RowId) -> None:
    with context.store.begin_write() as unit:
        release_claim(unit, user.name, case_id)


@router.post("/verdict")
def save_verdict(
    user: Reviewer, context: Context, case_id: RowId, form: Annotated[VerdictForm, Form()]
) -> VerdictResponse:
    with context.store.begin_read() as unit:
        entry = get_entry_or_404(unit, case_id)
        grading = form.build_grading(entry.case, context.list_viewable_photograph_ids(entry.case))
        if grading.mask_edits and is_model_hidden(context.settings.review, user.name, entry):
            raise InvalidRequestError("The outlines can be corrected only after your reading is saved.")
        corrections = [
            prepare_correction(context.site.archive, photograph, authored_edits)
            for photograph, authored_edits in list_applicable_edits(unit, entry, user, grading)
        ]
    with context.store.begin_write() as unit:
        entry = get_entry_or_404(unit, case_id)
        was_model_hidden = is_model_hidden(context.settings.review, user.name, entry)
        verdict = verdicts.record_verdict(
            unit,
            entry.case,
            user,
            grading,
            expected_revision=form.revision,
            requires_second_reading=requires_second_reading(context.settings.review, entry, grading),
            replaced_verdict_id=form.replaced_verdict_id,
        )
        reading = verdict.reading.label.lower()
        write_audit_entry(
            unit, user.actor, AuditAction.VERDICT_RECORDED, [case_id], verdict_id=verdict.id, reading=reading
        )
        for edits in grading.mask_edits:
            write_audit_entry(
                unit, user.actor, AuditAction.MASKS_CORRECTED, [case_id], photograph_id=edits.photograph_id
            )
        if verdict.report_uid:
            store_corrections(unit, context.site.archive, entry.case, corrections)
        message = f"Saved the last case: {verdict.outcome.label.lower()}."
        if was_model_hidden:
            message += f" {describe_model_results(entry.case)}"
        response = VerdictResponse(message=message)
    context.report_writer.wake()
    return response


@router.get("/summary")
def show_summary(user: Reviewer, context: Context, request: Request, case_id: RowId) -> Response:
    with context.store.begin_read() as unit:
        entry = get_entry_or_404(unit, case_id)
        if entry.verdict is None:
            raise InvalidRequestError("This case has no verdict yet, so there is no summary to print.")
        response = render_page(
            request,
            "summary.html",
            entry=entry,
            verdict=entry.verdict,
            sent_at=verdicts.find_report_send_time(unit, entry.verdict),
            photographs=build_summary_photographs(entry.verdict, context.list_viewable_photograph_ids(entry.case)),
            organisation=context.settings.review.organisation,
        )
    audit_access(context, user, AuditAction.SUMMARY_OPENED, [case_id])
    return response


def _try_claim_case(unit: UnitOfWork, context: ReviewContext, case_id: int, reviewer_name: str) -> str:
    """Return the reason why the reviewer cannot save a verdict now, or an empty string if the claim succeeded."""
    try:
        claim_case(unit, get_entry_or_404(unit, case_id).case, reviewer_name, context.claim_duration)
    except ConflictError as error:
        return str(error)
    return ""
