"""Builds the files of a correction in memory, and archives them in the transaction that records the verdict."""

import secrets
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from daemon.analysis.analyzer import STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT
from daemon.delivery.verdict_reports import build_source_header
from daemon.imaging.illustration import draw_corrected_overlay
from daemon.review.corrections.masks import apply_mask_edits, list_edited_labels, update_measurements
from storage.archive import Archive
from storage.dicom.common import SeriesNumber, encode_dataset, mark_as_corrected
from storage.dicom.seg_frames import encode_binary_frames, iterate_binary_masks
from storage.domain.artifacts import ArtifactName, ResultArtifact
from storage.domain.result_summary import ResultSummary
from storage.domain.review import InvalidRequestError
from storage.models.screening import Case, MaskCorrection, Photograph
from storage.repositories.review.mask_corrections import AuthoredEdits, record_mask_correction
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.verdict_reports import build_reported_photograph

SEGMENT_BY_LABEL = {segment.label: segment for segment in (*STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT)}


@dataclass(frozen=True)
class PreparedCorrection:
    authored_edits: AuthoredEdits
    labels: list[str]
    summary: ResultSummary
    content_by_name: dict[ArtifactName, bytes]
    sop_uid_by_name: dict[ArtifactName, str]


def prepare_correction(archive: Archive, photograph: Photograph, authored_edits: AuthoredEdits) -> PreparedCorrection:
    """Apply the edits to the photograph's current masks. Call this outside a write transaction: it decodes.

    Raises:
        InvalidRequestError: An edit does not fit the masks, or the archive lacks the photograph or its masks.
    """
    # highdicom takes a second to import.
    from daemon.results.structured_report import build_structured_report
    from storage.dicom.segmentation import create_segmentation

    files, summary, edits = photograph.current_files, photograph.corrected_summary, authored_edits.edits
    if not (summary and ArtifactName.SOURCE in files and ArtifactName.SEGMENTATION in files):
        raise InvalidRequestError("The archive no longer has a photograph whose outlines were corrected.")
    current_masks = iterate_binary_masks(archive.read_file(files[ArtifactName.SEGMENTATION]))
    mask_by_label = apply_mask_edits({label: mask.view(np.bool_) for label, mask in current_masks}, edits)
    previous_labels = photograph.current_correction.labels if photograph.current_correction else []
    labels = sorted({*previous_labels, *list_edited_labels(edits)})
    summary = update_measurements(summary, mask_by_label, edits)

    # Like the instances that they replace, the new ones state the laterality of the source's header.
    header = build_source_header(archive, replace(build_reported_photograph(photograph), laterality=photograph.eye))
    segments = (replace(SEGMENT_BY_LABEL[label], is_corrected=label in labels) for label in mask_by_label)
    rows, columns = next(iter(mask_by_label.values())).shape
    frames = encode_binary_frames(segments, mask_by_label.values(), (rows, columns))
    segmentation = create_segmentation(
        header, frames, "segmentation", SeriesNumber.CORRECTED_SEGMENTATION, summary.bundle_version
    )
    note = f"Outlines corrected by {authored_edits.full_name}, and measured again. The scores are automated."
    # The triage messages quote the model's measurements.
    report = build_structured_report(header, summary.model_copy(update={"note": note, "triage_flags": ()}))
    report.SeriesNumber = SeriesNumber.CORRECTED_MEASUREMENT_REPORT.value
    dataset_by_name = {ArtifactName.SEGMENTATION: segmentation, ArtifactName.REPORT: report}
    for dataset in dataset_by_name.values():
        mark_as_corrected(dataset, authored_edits.full_name)
    content_by_name = {name: encode_dataset(dataset) for name, dataset in dataset_by_name.items()}
    content_by_name[ArtifactName.OVERLAY] = draw_corrected_overlay(
        archive.read_file(files[ArtifactName.SOURCE]), content_by_name[ArtifactName.SEGMENTATION]
    )
    sop_uid_by_name = {name: str(dataset.SOPInstanceUID) for name, dataset in dataset_by_name.items()}
    return PreparedCorrection(authored_edits, labels, summary, content_by_name, sop_uid_by_name)


def store_corrections(unit: UnitOfWork, archive: Archive, case: Case, corrections: list[PreparedCorrection]) -> None:
    """Archive and record each correction whose masks are still current, which a repeated request's are not."""
    for prepared, photograph in product(corrections, case.photographs):
        edits = prepared.authored_edits.edits
        if (edits.photograph_id, edits.mask_version) == (photograph.id, photograph.mask_version):
            _store_correction(unit, archive, photograph, prepared)


def _store_correction(unit: UnitOfWork, archive: Archive, photograph: Photograph, prepared: PreparedCorrection) -> None:
    directory_name = f"correction-{secrets.token_hex(6)}"
    artifacts = [
        ResultArtifact(
            name,
            archive.write_file(photograph.id, f"{directory_name}/{name}", content),
            prepared.sop_uid_by_name.get(name),
        )
        for name, content in prepared.content_by_name.items()
    ]
    correction = MaskCorrection(
        created_at=unit.now,
        reviewer_name=prepared.authored_edits.reviewer_name,
        full_name=prepared.authored_edits.full_name,
        labels=prepared.labels,
        summary=prepared.summary,
    )
    record_mask_correction(unit, photograph, correction, artifacts)
