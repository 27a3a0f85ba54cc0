"""Triages an analysis and encodes its result files in memory."""

from dataclasses import dataclass

from pydicom import Dataset

from daemon.analysis.analyzer import PhotographAnalysis
from daemon.analysis.measurements.physical_units import get_pixel_spacing_mm
from daemon.results.structured_report import build_structured_report
from daemon.results.summary import build_summary
from daemon.triage.photograph_rules import triage_photograph
from storage.dicom.common import SeriesNumber, encode_dataset, get_laterality
from storage.dicom.segmentation import create_segmentation
from storage.domain.artifacts import ArtifactName
from storage.domain.result_summary import ResultSummary, UnanalysedSummary
from storage.domain.triage import TriageThresholds


@dataclass(frozen=True)
class ResultFile:
    name: ArtifactName
    content: bytes
    sop_uid: str | None = None
    """The SOP Instance UID, or None for a file that is not DICOM and is not sent to the PACS."""


@dataclass(frozen=True)
class PhotographResult:
    summary: ResultSummary
    files: list[ResultFile]

    def get_file_content(self, name: ArtifactName) -> bytes:
        return next(file.content for file in self.files if file.name == name)


def build_result(header: Dataset, analysis: PhotographAnalysis, thresholds: TriageThresholds) -> PhotographResult:
    """Build all result files. The DICOM objects take their patient, study and laterality from `header`."""
    triage_flags = triage_photograph(analysis.findings, get_laterality(header), thresholds)
    summary = build_summary(analysis, triage_flags, thresholds, get_pixel_spacing_mm(header))
    segmentations = (
        (ArtifactName.SEGMENTATION, analysis.mask_frames, "segmentation", SeriesNumber.SEGMENTATION),
        (ArtifactName.UNCERTAINTY, analysis.uncertainty_frames, "uncertainty", SeriesNumber.UNCERTAINTY),
        (ArtifactName.PROBABILITY, analysis.probability_frames, "probability", SeriesNumber.PROBABILITY),
    )
    datasets = {
        name: create_segmentation(header, frames, title, series_number, analysis.bundle_version)
        for name, frames, title, series_number in segmentations
        if frames
    }
    datasets[ArtifactName.REPORT] = build_structured_report(header, summary)
    files = [ResultFile(name, encode_dataset(dataset), dataset.SOPInstanceUID) for name, dataset in datasets.items()]
    files += [ResultFile(ArtifactName.OVERLAY, analysis.overlay_png), build_summary_file(summary)]
    return PhotographResult(summary, files)


def build_summary_file(summary: ResultSummary | UnanalysedSummary) -> ResultFile:
    return ResultFile(ArtifactName.SUMMARY, summary.encode_json())
