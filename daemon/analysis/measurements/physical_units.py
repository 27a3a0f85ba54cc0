"""Converts vessel widths to micrometres, with the pixel spacing that the camera states."""

import math

from pydicom import Dataset
from pydicom.errors import BytesLengthException

from daemon.analysis.measurements.summary import MeasurementSet
from daemon.analysis.measurements.vascular import MICROMETRE_NAME_BY_WIDTH
from monai_bundle.transforms.geometry import Circle
from storage.domain.result_summary import Measurement

MIN_DISC_DIAMETER_MM = 1.0
MAX_DISC_DIAMETER_MM = 3.0
"""Converters write placeholders such as 1 mm, or a print resolution. Those give a disc far outside these limits."""


def get_pixel_spacing_mm(header: Dataset) -> float | None:
    """Return PixelSpacing. None if it is absent or malformed, or its two values differ by more than 1%."""
    try:
        row_spacing, column_spacing = map(float, header.get("PixelSpacing") or ())
    except BytesLengthException, TypeError, ValueError:
        return None
    return (row_spacing + column_spacing) / 2 if math.isclose(row_spacing, column_spacing, rel_tol=0.01) else None


def add_micrometre_widths(
    measurements: MeasurementSet, pixel_spacing_mm: float | None, disc: Circle | None
) -> MeasurementSet:
    """Return a copy of `measurements` in which each width also has a value in micrometres, or a reason."""
    values = dict(measurements.values)
    missing = dict(measurements.missing)
    for name, micrometre_name in MICROMETRE_NAME_BY_WIDTH.items():
        if name in missing:
            missing[micrometre_name] = missing[name]
        elif pixel_spacing_mm is None:
            missing[micrometre_name] = "The photograph states no usable pixel spacing."
        elif not (disc and MIN_DISC_DIAMETER_MM <= disc.diameter * pixel_spacing_mm <= MAX_DISC_DIAMETER_MM):
            missing[micrometre_name] = "The size of the optic disc does not confirm the stated pixel spacing."
        elif name in values:
            values[micrometre_name] = Measurement(value=round(values[name].value * pixel_spacing_mm * 1000, 1))
    return MeasurementSet(values, missing)
