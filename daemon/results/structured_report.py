"""Maps a result summary to the content of its DICOM structured report."""

from collections.abc import Iterator
from typing import NamedTuple

from pydicom import Dataset
from pydicom.sr.coding import Code

from daemon.analysis.measurements.lesions import QUADRANTS, WHOLE_FIELD
from daemon.analysis.measurements.summary import get_lesion_measurement_name
from daemon.analysis.measurements.vascular import MICROMETRE_NAME_BY_WIDTH, VASCULAR_MEASUREMENTS, VascularQuantity
from monai_bundle.structures import LESIONS
from storage.dicom.codes import COUNT_UNIT, DEGREES_UNIT, DISC_DIAMETERS_UNIT, MICROMETRES_UNIT, PIXELS_UNIT, RATIO_UNIT
from storage.dicom.measurement_report import Quantity, create_measurement_report
from storage.domain.result_summary import AVR, CUP_TO_DISC, EXUDATE_DISTANCE, ResultSummary


class ReportItem(NamedTuple):
    concept_name: str
    """The code value that is sent to the PACS is derived from this text, so it must not change."""
    unit: Code
    omit_if_zero: bool = False


def _define_lesion_items() -> dict[str, ReportItem]:
    items = {}
    for lesion in LESIONS:
        for quadrant in (WHOLE_FIELD, *QUADRANTS):
            count_name = get_lesion_measurement_name(lesion, "count", quadrant)
            area_name = get_lesion_measurement_name(lesion, "area", quadrant)
            for name, unit in ((count_name, COUNT_UNIT), (area_name, PIXELS_UNIT)):
                # An empty quadrant adds no information to the total of its lesion type.
                items[name] = ReportItem(name.replace("_", " "), unit, omit_if_zero=quadrant != WHOLE_FIELD)
    return items


def _define_vascular_items() -> dict[str, ReportItem]:
    items = {}
    for name, (quantity, vessel_type, _) in VASCULAR_MEASUREMENTS.items():
        is_equivalent = quantity is VascularQuantity.CENTRAL_EQUIVALENT
        concept_name = f"central retinal {vessel_type} equivalent" if is_equivalent else name.replace("_", " ")
        if name in MICROMETRE_NAME_BY_WIDTH:
            items[name] = ReportItem(f"{concept_name} in pixels", PIXELS_UNIT)
            items[MICROMETRE_NAME_BY_WIDTH[name]] = ReportItem(f"{concept_name} in micrometres", MICROMETRES_UNIT)
        else:
            is_angle = quantity is VascularQuantity.BIFURCATION_ANGLE
            items[name] = ReportItem(concept_name, DEGREES_UNIT if is_angle else RATIO_UNIT)
    return items


_VASCULAR_ITEMS = _define_vascular_items()
REPORT_ITEM_BY_MEASUREMENT = {
    CUP_TO_DISC: ReportItem("vertical cup-to-disc ratio", RATIO_UNIT),
    AVR: ReportItem("artery-vein ratio", RATIO_UNIT),
    EXUDATE_DISTANCE: ReportItem("distance from fovea to nearest hard exudate", DISC_DIAMETERS_UNIT),
    **_define_lesion_items(),
    **_VASCULAR_ITEMS,
}


def build_structured_report(header: Dataset, summary: ResultSummary) -> Dataset:
    """Build the report of the measurements, the triage flags and the reasons for missing measurements."""
    comments = [summary.note, *(flag.message for flag in summary.triage_flags)]
    vascular_concepts_by_reason: dict[str, list[str]] = {}
    for name, reason in summary.missing_measurements.items():
        item = REPORT_ITEM_BY_MEASUREMENT.get(name)
        concept_name = item.concept_name if item else name.replace("_", " ")
        if name in _VASCULAR_ITEMS:
            vascular_concepts_by_reason.setdefault(reason, []).append(concept_name)
        else:
            comments.append(f"Not measured: {concept_name}. {reason}")
    comments += (f"Not measured: {', '.join(names)}. {reason}" for reason, names in vascular_concepts_by_reason.items())
    return create_measurement_report(header, list(_iterate_quantities(summary)), comments, summary.bundle_version)


def _iterate_quantities(summary: ResultSummary) -> Iterator[Quantity]:
    if summary.referral_score is not None:
        yield Quantity("referral score", RATIO_UNIT, summary.referral_score)
    if summary.retinopathy:
        yield Quantity("predicted ICDR grade", COUNT_UNIT, summary.retinopathy.grade)
    for name, score in summary.scores or ():
        if score is not None:
            yield Quantity(f"{name.replace('_', ' ')} score", RATIO_UNIT, score)
    yield Quantity("uncertainty", RATIO_UNIT, summary.uncertainty)
    for name, measurement in summary.measurements.items():
        item = REPORT_ITEM_BY_MEASUREMENT[name]
        if measurement.value or not item.omit_if_zero:
            low, high = measurement.low, measurement.high
            interval = None if low is None or high is None else (low, high)
            yield Quantity(item.concept_name, item.unit, measurement.value, interval)
