"""The case page's table of measurements."""

from dataclasses import dataclass, replace

from daemon.analysis.measurements.summary import get_lesion_measurement_name
from daemon.review.formatting import format_probability
from monai_bundle.structures import CUP, HARD_EXUDATE, LESIONS
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import AVR, CUP_TO_DISC, EXUDATE_DISTANCE, ResultSummary
from storage.models.screening import Case

TITLE_BY_LATERALITY = {Eye.RIGHT: "Right", None: "Unknown", Eye.LEFT: "Left"}
LABEL_BY_SCORE = {
    "sight_threatening": "Sight-threatening",
    "glaucoma": "Glaucoma",
    "macular_degeneration": "Macular degeneration",
    "other_disease": "Other disease",
}
LABEL_AND_FORMAT_BY_MEASUREMENT = {
    CUP_TO_DISC: ("Cup / disc", ".2f"),
    AVR: ("Artery / vein", ".2f"),
    EXUDATE_DISTANCE: ("Exudate, DD", ".1f"),
    **{get_lesion_measurement_name(lesion, "count"): (f"{lesion.label.capitalize()}s", ".0f") for lesion in LESIONS},
}
SEGMENT_BY_MEASUREMENT = {
    CUP_TO_DISC: CUP.label,
    EXUDATE_DISTANCE: HARD_EXUDATE.label,
    **{get_lesion_measurement_name(lesion, "count"): lesion.label for lesion in LESIONS},
}


@dataclass(frozen=True)
class MeasurementCell:
    value: str
    interval: str = ""
    missing_reason: str = ""
    segment_label: str = ""
    """The correctable segment from which the value is measured."""


@dataclass(frozen=True)
class MeasurementColumn:
    photograph_id: int
    title: str
    cells: dict[str, MeasurementCell]
    """By row label."""
    corrected_labels: list[str]
    """The segments that a reviewer has corrected."""


def build_measurement_columns(case: Case) -> list[MeasurementColumn]:
    """Return a column for each photograph with a current result, titled like its pane in the viewer."""
    has_scores = any(
        photograph.current_summary and photograph.current_summary.scores for photograph in case.accepted_photographs
    )
    columns = []
    for laterality, side in TITLE_BY_LATERALITY.items():
        photographs = [photograph for photograph in case.accepted_photographs if photograph.laterality == laterality]
        for field_number, photograph in enumerate(photographs, 1):
            if summary := photograph.corrected_summary:
                title = f"{side} {field_number}" if len(photographs) > 1 else side
                cells = _build_cells(summary, has_scores=has_scores)
                corrected_labels = photograph.current_correction.labels if photograph.current_correction else []
                columns.append(MeasurementColumn(photograph.id, title, cells, corrected_labels))
    return columns


def _build_cells(summary: ResultSummary, *, has_scores: bool) -> dict[str, MeasurementCell]:
    """With `has_scores`, include the classifiers' rows, which are empty for a result of a bundle without them."""
    score = summary.referral_score if summary.gradable else None
    cells = {"Referable": MeasurementCell("ungradable" if score is None else format_probability(score))}
    if has_scores:
        scores = dict(summary.scores or {})
        for name, label in LABEL_BY_SCORE.items():
            cells[label] = MeasurementCell("\u2013" if scores.get(name) is None else format_probability(scores[name]))
    return cells | {
        label: replace(_build_cell(summary, name, format_spec), segment_label=SEGMENT_BY_MEASUREMENT.get(name, ""))
        for name, (label, format_spec) in LABEL_AND_FORMAT_BY_MEASUREMENT.items()
    }


def _build_cell(summary: ResultSummary, name: str, format_spec: str) -> MeasurementCell:
    measurement = summary.measurements.get(name)
    if measurement is None:
        return MeasurementCell("\u2013", missing_reason=summary.missing_measurements.get(name, ""))
    if name == CUP_TO_DISC and measurement.value == 0:
        return MeasurementCell("no cup", missing_reason="The model outlined no optic cup.")
    interval = f"{measurement.low:{format_spec}}\u2013{measurement.high:{format_spec}}" if measurement.high else ""
    return MeasurementCell(f"{measurement.value:{format_spec}}", interval)
