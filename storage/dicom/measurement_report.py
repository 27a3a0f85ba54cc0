"""The TID 1500 structured report of a photograph's measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from storage.dicom import codes
from storage.dicom.common import (
    PRODUCT_NAME,
    SeriesNumber,
    build_series_arguments,
    copy_source_attributes,
    create_placeholder_source,
    format_series_description,
    get_laterality,
)

DEVICE_OBSERVER_UID = generate_uid(entropy_srcs=[PRODUCT_NAME])


@dataclass(frozen=True)
class Quantity:
    name: str
    """The Code Meaning, from which the private code value is derived."""
    unit: Code
    value: float
    interval: tuple[float, float] | None = None
    """A 90% prediction interval for an expert's value."""


def create_measurement_report(
    source: Dataset, quantities: Sequence[Quantity], comments: Sequence[str], bundle_version: str
) -> Dataset:
    placeholder = create_placeholder_source(source)
    laterality = get_laterality(source)
    measurement_group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(generate_uid(None), "fundus photograph"),
        algorithm_id=sr.AlgorithmIdentification(PRODUCT_NAME, bundle_version),
        finding_sites=[
            sr.FindingSite(codes.EYE, laterality=codes.LATERALITY_CODES[laterality] if laterality else None)
        ],
        source_images=[sr.SourceImageForMeasurementGroup.from_source_image(placeholder)],
    )
    observer = sr.ObserverContext(
        sr.CodedConcept.from_code(codes.DEVICE),
        sr.DeviceObserverIdentifyingAttributes(DEVICE_OBSERVER_UID, PRODUCT_NAME),
    )
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=observer), codes.FUNDUS_PHOTOGRAPHY, [measurement_group]
    )
    report = sr.ComprehensiveSR(
        [placeholder],
        content[0],
        is_complete=True,
        series_description=format_series_description("measurements", source),
        **build_series_arguments(SeriesNumber.MEASUREMENT_REPORT),
    )
    copy_source_attributes(report, source)
    # Appended last, because highdicom copies and validates the whole content tree several times, which is slow.
    group_items = report.ContentSequence[-1].ContentSequence[0].ContentSequence
    group_items.extend(_create_measurement(quantity)[0] for quantity in quantities)
    group_items.extend(sr.TextContentItem(codes.COMMENT, text, "CONTAINS") for text in comments)
    codes.apply_standard_codes(report)
    return report


def _create_measurement(quantity: Quantity) -> sr.Measurement:
    measurement = sr.Measurement(codes.create_code(quantity.name), float(quantity.value), quantity.unit)
    if quantity.interval:
        bounds = zip((codes.INTERVAL_LOWER_BOUND, codes.INTERVAL_UPPER_BOUND), quantity.interval, strict=True)
        measurement[0].ContentSequence = [
            sr.NumContentItem(concept, float(bound), quantity.unit, relationship_type="HAS PROPERTIES")
            for concept, bound in bounds
        ]
    return measurement
