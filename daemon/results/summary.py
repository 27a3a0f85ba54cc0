"""Builds the `result.json` of an analysed photograph."""

from collections.abc import Sequence

from daemon.analysis.analyzer import PhotographAnalysis
from daemon.analysis.findings import PhotographFindings
from daemon.analysis.measurements.physical_units import add_micrometre_widths
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.transforms.geometry import Point
from storage.domain.result_summary import (
    AVR,
    CUP_TO_DISC,
    AnalysisStatus,
    DiseaseScores,
    PixelPosition,
    ResultSummary,
    RetinopathyGrade,
    describe_screening,
)
from storage.domain.triage import TriageFlag, TriageThresholds


def build_summary(
    analysis: PhotographAnalysis,
    triage_flags: Sequence[TriageFlag],
    thresholds: TriageThresholds,
    pixel_spacing_mm: float | None = None,
) -> ResultSummary:
    findings = analysis.findings
    measurements = add_micrometre_widths(findings.measurements, pixel_spacing_mm, findings.disc)
    return ResultSummary(
        status=AnalysisStatus.ANALYSED,
        gradable=findings.is_gradable,
        flagged=bool(triage_flags),
        reasons=tuple(flag.reason for flag in triage_flags),
        uncertainty=findings.uncertainty,
        uncertainty_by_group=findings.uncertainty_by_group,
        referral_score=findings.referral_score if findings.is_gradable else None,
        retinopathy=_build_retinopathy_grade(findings),
        scores=_build_disease_scores(findings),
        screened_for=findings.screened_conditions,
        fovea=_round_position(findings.fovea) if findings.fovea else None,
        disc=_round_position(findings.disc.centre) if findings.disc else None,
        cup_to_disc=findings.measurements.get_value(CUP_TO_DISC),
        avr=findings.measurements.get_value(AVR),
        disc_diameter=round(findings.disc.diameter, 1) if findings.disc else None,
        macula_in_view=findings.macula_in_view,
        predicted_laterality=findings.predicted_laterality,
        triage_flags=tuple(triage_flags),
        measurements=measurements.values,
        missing_measurements=measurements.missing,
        quality=findings.quality,
        thresholds=thresholds,
        bundle_version=analysis.bundle_version,
        note=describe_screening(findings.screened_conditions),
    )


def _build_retinopathy_grade(findings: PhotographFindings) -> RetinopathyGrade | None:
    probabilities = findings.scores.grade_probabilities
    if not (probabilities and findings.is_gradable):
        return None
    rounded = [round(probability, 4) for probability in probabilities]
    return RetinopathyGrade.model_validate({"grade": findings.scores.grade, "probabilities": rounded})


def _build_disease_scores(findings: PhotographFindings) -> DiseaseScores | None:
    probabilities = findings.scores.probabilities
    if Diagnosis.UNGRADABLE not in probabilities:
        return None
    names = list(DiseaseScores.model_fields) if findings.is_gradable else [Diagnosis.UNGRADABLE]
    return DiseaseScores(**{name: round(probabilities[Diagnosis(name)], 4) for name in names})


def _round_position(point: Point) -> PixelPosition:
    return PixelPosition(x=round(point.x, 1), y=round(point.y, 1))
