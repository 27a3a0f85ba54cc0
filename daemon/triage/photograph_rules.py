"""The triage rules for one photograph. The messages are shown to clinicians, and stored with the result."""

from collections.abc import Iterator, Mapping

from daemon.analysis.findings import PhotographFindings
from daemon.analysis.image_quality import is_in_distribution
from daemon.analysis.measurements.summary import get_lesion_measurement_name
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.structures import LESIONS
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import CUP_TO_DISC, EXUDATE_DISTANCE
from storage.domain.triage import SIGHT_THREATENING_URGENCY, Reason, TriageFlag, TriageThresholds

DESCRIPTION_BY_GROUP = {
    "vessels": "the arteries and veins",
    "disc": "the disc and cup",
    "lesions": "the lesions",
    "diagnosis": "the diagnosis",
}
MIN_UNGRADABLE_REFERRAL_SCORE = 0.8
"""An ungradable or unfamiliar photograph is queued regardless. Its score is unreliable, so FINDINGS needs more."""


def triage_photograph(
    findings: PhotographFindings, header_laterality: Eye | None, thresholds: TriageThresholds
) -> list[TriageFlag]:
    """Return the photograph's flags in descending order of urgency."""
    return sorted(_iterate_flags(findings, header_laterality, thresholds), key=lambda flag: -flag.urgency)


def _iterate_flags(
    findings: PhotographFindings, header_laterality: Eye | None, thresholds: TriageThresholds
) -> Iterator[TriageFlag]:
    if findings.is_gradable:
        yield from _iterate_disease_flags(findings, thresholds)
    else:
        yield from _iterate_ungradable_disease_flags(findings, thresholds)

    predicted_laterality = findings.predicted_laterality
    if header_laterality and predicted_laterality and header_laterality != predicted_laterality:
        yield Reason.LATERALITY.create_flag(
            f"The header says {header_laterality.name.lower()} eye, "
            f"but the picture looks like a {predicted_laterality.name.lower()} eye."
        )

    if findings.quality_defect:
        message = f"The photograph is {findings.quality_defect} to grade."
        if subtype_name := _name_probable_subtype(findings.scores.probabilities):
            message += f" The cause may be {subtype_name}."
        yield Reason.UNGRADABLE.create_flag(message)
    has_fundus_geometry = is_in_distribution(findings.quality) and (findings.disc or findings.fovea)
    if findings.scores.is_unfamiliar or not (has_fundus_geometry or findings.quality_defect):
        yield Reason.UNFAMILIAR.create_flag(
            "It is unlike the photographs that the model learnt from, and may be misjudged."
        )

    if findings.uncertainty >= thresholds.uncertainty:
        uncertainty_by_group = findings.triage_uncertainty_by_group
        description = DESCRIPTION_BY_GROUP[max(uncertainty_by_group, key=uncertainty_by_group.__getitem__)]
        yield Reason.UNCERTAINTY.create_flag(f"The model is unsure of {description}.", findings.uncertainty)


def _iterate_ungradable_disease_flags(
    findings: PhotographFindings, thresholds: TriageThresholds
) -> Iterator[TriageFlag]:
    if findings.referral_score < max(thresholds.referral_score, MIN_UNGRADABLE_REFERRAL_SCORE):
        return
    probability = findings.scores.probabilities.get(Diagnosis.SIGHT_THREATENING, 0)
    if thresholds.sight_threatening is not None and probability >= thresholds.sight_threatening:
        yield _create_sight_threatening_flag("What can be seen suggests sight-threatening retinopathy.", probability)
    else:
        yield Reason.FINDINGS.create_flag("What can be seen suggests referable retinopathy.", findings.referral_score)


def _iterate_disease_flags(findings: PhotographFindings, thresholds: TriageThresholds) -> Iterator[TriageFlag]:
    probabilities = findings.scores.probabilities

    def reaches_threshold(diagnosis: Diagnosis, threshold: float | None) -> bool:
        return threshold is not None and probabilities.get(diagnosis, -1) >= threshold

    other_diagnoses = [
        diagnosis
        for diagnosis, threshold in (
            (Diagnosis.MACULAR_DEGENERATION, thresholds.macular_degeneration),
            (Diagnosis.OTHER_DISEASE, thresholds.other_disease),
        )
        if reaches_threshold(diagnosis, threshold)
    ]
    for diagnosis in other_diagnoses:
        chance = _format_chance(probabilities[diagnosis])
        message = f"The chance of {_name_disease(diagnosis, probabilities)} is put at {chance}."
        yield Reason.OTHER_DISEASE.create_flag(message, probabilities[diagnosis])

    # Drusen and atrophy raise the referral score too. The eye is queued anyway, under the more probable disease.
    score = findings.referral_score
    is_explained = score < 0.5 and any(probabilities[diagnosis] > score for diagnosis in other_diagnoses)
    if reaches_threshold(Diagnosis.SIGHT_THREATENING, thresholds.sight_threatening):
        probability = probabilities[Diagnosis.SIGHT_THREATENING]
        message = (
            f"Sight-threatening retinopathy is suspected ({_format_chance(probability)}). {_describe_lesions(findings)}"
        )
        yield _create_sight_threatening_flag(message, probability)
    elif (score >= thresholds.referral_score and not is_explained) or findings.has_confident_haemorrhage:
        yield Reason.FINDINGS.create_flag(_describe_lesions(findings), score)

    ratio = findings.measurements.get_value(CUP_TO_DISC)
    if reaches_threshold(Diagnosis.GLAUCOMA, thresholds.glaucoma):
        message = f"The chance of glaucoma is put at {_format_chance(probabilities[Diagnosis.GLAUCOMA])}"
        message += f"; the vertical cup-to-disc ratio is {ratio:.2f}." if ratio else "."
        yield Reason.CUPPING.create_flag(message, probabilities[Diagnosis.GLAUCOMA])
    elif ratio is not None and ratio >= thresholds.cup_to_disc:
        yield Reason.CUPPING.create_flag(f"The vertical cup-to-disc ratio is {ratio:.2f}, which is suspicious.", ratio)


def _name_disease(diagnosis: Diagnosis, probabilities: Mapping[Diagnosis, float]) -> str:
    if diagnosis == Diagnosis.MACULAR_DEGENERATION:
        return "age-related macular degeneration"
    subtype_name = _name_probable_subtype(probabilities)
    return f"another eye disease, probably {subtype_name}," if subtype_name else "another eye disease"


def _name_probable_subtype(probabilities: Mapping[Diagnosis, float]) -> str | None:
    names = {Diagnosis.MYOPIA: "pathological myopia", Diagnosis.CATARACT: "cataract"}
    return next((name for subtype, name in names.items() if probabilities.get(subtype, 0) >= 0.5), None)


def _create_sight_threatening_flag(message: str, probability: float) -> TriageFlag:
    return TriageFlag(Reason.FINDINGS, message, SIGHT_THREATENING_URGENCY + round(99 * probability))


def _format_chance(probability: float) -> str:
    return f"{min(probability, 0.99):.0%}"


def _describe_lesions(findings: PhotographFindings) -> str:
    count_phrases = [
        f"{count:.0f} {lesion.label}{'s' if count > 1 else ''}"
        for lesion in LESIONS
        if (count := findings.measurements.get_value(get_lesion_measurement_name(lesion, "count")))
    ]
    message = f"The chance of referable retinopathy is put at {_format_chance(findings.referral_score)}; "
    message += f"found: {', '.join(count_phrases)}." if count_phrases else "no single lesion was outlined."
    exudate_distance = findings.measurements.get_value(EXUDATE_DISTANCE)
    if exudate_distance is not None and exudate_distance <= 1:
        message += " An exudate lies within one disc diameter of the fovea."
    return message
