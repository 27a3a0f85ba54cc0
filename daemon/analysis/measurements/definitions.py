"""The meaning and unit of each measurement. Each gets a column in `measurements.csv` and in `fundusd export`."""

from dataclasses import dataclass

from daemon.analysis.measurements.lesions import QUADRANTS, WHOLE_FIELD
from daemon.analysis.measurements.summary import get_lesion_measurement_name
from daemon.analysis.measurements.vascular import MICROMETRE_NAME_BY_WIDTH, VASCULAR_MEASUREMENTS, VascularQuantity
from monai_bundle.structures import LESIONS
from storage.domain.result_summary import AVR, CUP_TO_DISC, EXUDATE_DISTANCE


@dataclass(frozen=True)
class MeasurementDefinition:
    description: str
    unit: str = ""
    is_integer: bool = False
    has_interval: bool = False
    """Whether a bundle can give it a prediction interval."""


def _define_lesion_measurements() -> dict[str, MeasurementDefinition]:
    definitions = {}
    for lesion in LESIONS:
        for quadrant in (WHOLE_FIELD, *QUADRANTS):
            region = f"{quadrant} quadrant about the fovea" if quadrant else "whole field"
            definitions[get_lesion_measurement_name(lesion, "count", quadrant)] = MeasurementDefinition(
                f"The number of {lesion.label}s in the {region}.", is_integer=True
            )
            definitions[get_lesion_measurement_name(lesion, "area", quadrant)] = MeasurementDefinition(
                f"The total area of {lesion.label}s in the {region}.", "square source pixels", is_integer=True
            )
    return definitions


_DESCRIPTION_AND_UNIT_BY_QUANTITY = {
    VascularQuantity.CENTRAL_EQUIVALENT: ("The central retinal {} equivalent, by Knudtson's formula,", "source pixels"),
    VascularQuantity.CALIBRE: ("The length-weighted mean {} width", "source pixels"),
    VascularQuantity.TORTUOSITY: ("The arc length of the {} segments divided by their chord length", ""),
    VascularQuantity.BIFURCATION_ANGLE: ("The mean angle between the daughters of {} bifurcations", "degrees"),
    VascularQuantity.DENSITY: ("The fraction of the visible area that is {}", ""),
    VascularQuantity.FRACTAL_DIMENSION: ("The box-counting dimension of the {} skeleton", ""),
}


def _define_vascular_measurements() -> dict[str, MeasurementDefinition]:
    definitions = {}
    for name, (quantity, vessel_type, zone) in VASCULAR_MEASUREMENTS.items():
        template, unit = _DESCRIPTION_AND_UNIT_BY_QUANTITY[quantity]
        description = f"{template.format(vessel_type)} in {zone.label}"
        if zone.value:
            description += f", {zone.value[0]:g} to {zone.value[1]:g} disc diameters from the disc's centre"
        definitions[name] = MeasurementDefinition(f"{description}.", unit)
        if name in MICROMETRE_NAME_BY_WIDTH:
            definitions[MICROMETRE_NAME_BY_WIDTH[name]] = MeasurementDefinition(f"{description}.", "micrometres")
    return definitions


MEASUREMENT_DEFINITIONS = {
    CUP_TO_DISC: MeasurementDefinition("The cup's height divided by the disc's.", has_interval=True),
    AVR: MeasurementDefinition("The arteriolar-to-venular ratio, by Knudtson's formulas."),
    EXUDATE_DISTANCE: MeasurementDefinition(
        "The distance from the fovea to the nearest hard exudate.", "disc diameters"
    ),
    **_define_lesion_measurements(),
    **_define_vascular_measurements(),
}
