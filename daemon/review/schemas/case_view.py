"""View models of the case page. Their serialised keys are the interface to the scripts in `static/`."""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from daemon.review.formatting import format_date, format_findings, format_model_grade
from monai_bundle.structures import ARTERY, HAEMORRHAGE, LESIONS, MICROANEURYSM, STRUCTURES, VEIN
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import PixelPosition
from storage.models.review import Verdict
from storage.models.screening import Case, Photograph
from storage.repositories.review.queue import list_prior_entries
from storage.repositories.unit_of_work import UnitOfWork

MAX_PRIOR_CASES = 6
MAX_SUMMARY_PHOTOGRAPHS_PER_EYE = 4
DASH_PATTERN_BY_LABEL = {"optic cup": [2, 3], "macula": [10, 6], "soft exudate": [5, 3]}
LOW_CONTRAST_STRUCTURES = (HAEMORRHAGE, MICROANEURYSM)
"""Their colours have about the luminance of a fundus, so their contours are drawn with a light border."""


class ViewModel(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True)


class LayerView(ViewModel):
    label: str
    colour: str
    dash_pattern: list[int] = Field(serialization_alias="dashes")
    has_border: bool = Field(serialization_alias="edged")
    group: Literal["lesions", "vessels", "landmarks"]


class ImageReference(ViewModel):
    """The minimum that a browser needs to prefetch a photograph."""

    url: str | None
    """None if the archive has no source file."""
    analysed: bool
    version: str
    """Changes with the files, so that a prefetched image is discarded after reanalysis."""


class PhotographView(ImageReference):
    id: int
    eye: Eye | None
    fovea: PixelPosition | None
    disc_diameter: float | None = Field(serialization_alias="discDiameter")
    warning: str
    model_grade: str = Field(serialization_alias="modelGrade")
    """Empty if there is no result, or it is hidden."""
    urgency: int
    """The viewer opens each eye at its most urgent photograph."""
    mask_version: str = Field(serialization_alias="maskVersion")
    corrected_by: str = Field(serialization_alias="correctedBy")
    """The full name of the last reviewer who corrected the masks, or an empty string."""


class PriorCaseView(ViewModel):
    case_id: int = Field(serialization_alias="case")
    date: str
    title: str
    verdict: str
    findings: list[str]
    photographs: list[PhotographView]


class CaseView(ViewModel):
    photographs: list[PhotographView]
    prior_cases: list[PriorCaseView] = Field(serialization_alias="earlier")
    layers: list[LayerView]
    date: str


class ClaimResponse(ViewModel):
    conflict_message: str = Field(serialization_alias="barred")
    """Empty if the claim succeeded."""
    next_case_images: list[ImageReference] = Field(serialization_alias="ahead")


class VerdictResponse(ViewModel):
    message: str = Field(serialization_alias="saved")


class PriorImageView(ViewModel):
    eye: Eye | None
    url: str


class PriorStudyView(ViewModel):
    date: str
    title: str
    verdict: str = "From the PACS"
    photographs: list[PriorImageView]


class PriorStudiesResponse(ViewModel):
    studies: list[PriorStudyView] = Field(serialization_alias="visits")
    warnings: list[str]


LAYERS = [
    LayerView(
        label=structure.label,
        colour=f"#{bytes(structure.colour).hex()}",
        dash_pattern=DASH_PATTERN_BY_LABEL.get(structure.label, []),
        has_border=structure in LOW_CONTRAST_STRUCTURES,
        group="lesions" if structure in LESIONS else "vessels" if structure in (ARTERY, VEIN) else "landmarks",
    )
    for structure in STRUCTURES
]


def build_case_view(unit: UnitOfWork, case: Case, *, hide_model: bool) -> CaseView:
    prior_cases = [
        PriorCaseView(
            case_id=entry.case.id,
            date=str(entry.case.study_date or ""),
            title=format_date(entry.case.study_date),
            verdict=entry.verdict.outcome.label if entry.verdict else "Not reviewed",
            findings=[f"{eye.eye}: {format_findings(eye.grading)}" for eye in entry.verdict.eyes]
            if entry.verdict
            else [],
            photographs=photographs,
        )
        for entry in list_prior_entries(unit, case, MAX_PRIOR_CASES)
        if (photographs := _build_photograph_views(entry.case, hide_model=hide_model))
    ]
    photographs = _build_photograph_views(case, hide_model=hide_model)
    return CaseView(photographs=photographs, prior_cases=prior_cases, layers=LAYERS, date=str(case.study_date or ""))


def build_summary_photographs(
    verdict: Verdict, viewable_photograph_ids: Collection[int]
) -> dict[Eye | None, list[int]]:
    """Return the IDs of the photographs to print, by the eye under which they were graded, most urgent first."""
    photographs = sorted(
        (covered for covered in verdict.coverage.photographs if covered.id in viewable_photograph_ids),
        key=lambda covered: -max(covered.urgency_by_reason.values(), default=0),
    )
    return {
        eye: [covered.id for covered in photographs if covered.eye == eye][:MAX_SUMMARY_PHOTOGRAPHS_PER_EYE]
        for eye in (*Eye, None)
    }


def describe_model_results(case: Case) -> str:
    """Return a sentence with the model's grade for each eye's photograph with the highest referral score."""
    phrases = []
    for eye in Eye:
        summaries = [
            photograph.current_summary
            for photograph in case.accepted_photographs
            if photograph.laterality == eye and photograph.current_summary
        ]
        worst = max(summaries, key=lambda summary: (summary.gradable, summary.referral_score or 0), default=None)
        phrases.append(f"{eye} {format_model_grade(worst) if worst else 'no result'}")
    return f"Model: {'; '.join(phrases)}."


def build_image_references(case: Case, *, hide_model: bool) -> list[ImageReference]:
    references = (_build_image_reference(photograph, hide_model=hide_model) for photograph in case.accepted_photographs)
    return [reference for reference in references if reference.url]


def _build_photograph_views(case: Case, *, hide_model: bool) -> list[PhotographView]:
    return [_build_photograph_view(photograph, hide_model=hide_model) for photograph in case.accepted_photographs]


def _build_image_reference(photograph: Photograph, *, hide_model: bool) -> ImageReference:
    files = photograph.current_files
    versioned_names = (ArtifactName.SOURCE,) if hide_model else (ArtifactName.SOURCE, ArtifactName.SEGMENTATION)
    return ImageReference(
        url=f"/photographs/{photograph.id}" if ArtifactName.SOURCE in files else None,
        analysed=not hide_model and ArtifactName.SEGMENTATION in files and ArtifactName.UNCERTAINTY in files,
        version="".join(files[name].sha256[:8] for name in versioned_names if name in files),
    )


def _build_photograph_view(photograph: Photograph, *, hide_model: bool) -> PhotographView:
    summary = None if hide_model else photograph.current_summary
    correction = None if hide_model else photograph.current_correction
    reference = _build_image_reference(photograph, hide_model=hide_model)
    return PhotographView(
        **dict(reference),
        id=photograph.id,
        eye=photograph.laterality,
        fovea=summary.fovea if summary else None,
        disc_diameter=summary.disc_diameter if summary else None,
        warning=_get_warning(photograph, has_source=reference.url is not None),
        model_grade=format_model_grade(summary) if summary else "",
        urgency=max((flag.urgency for flag in summary.triage_flags), default=0) if summary else 0,
        mask_version=photograph.mask_version,
        corrected_by=correction.full_name if correction else "",
    )


def _get_warning(photograph: Photograph, *, has_source: bool) -> str:
    summary = photograph.current_summary
    if summary is None:
        return f"Not analysed. {photograph.message}".strip()
    if not has_source:
        return "No longer in the archive"
    if photograph.corrected_eye:
        return "Side set by a reviewer"
    if summary.predicted_laterality and summary.predicted_laterality != photograph.eye:
        return "Looks like the other eye" if photograph.eye else "Side judged from the picture: its header has none"
    return ""
