"""Derives the report's statements about one eye, from a verdict or from the model's results."""

from collections.abc import Iterator, Sequence

from daemon.triage.case_rules import list_unseen_landmarks
from monai_bundle.structures import CUP, DISC, LESIONS
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import ResultSummary
from storage.domain.review import EyeGrading, Grade
from storage.domain.states import PhotographState
from storage.domain.study_report import Assessment, EyeFindings
from storage.domain.triage import Reason
from storage.models.screening import Photograph, Result

DIAGNOSIS_BY_REASON = {
    Reason.FINDINGS: "suspected referable retinopathy",
    Reason.CUPPING: "suspected glaucoma",
    Reason.OTHER_DISEASE: "suspected other eye disease",
}
SIGHT_THREATENING_DIAGNOSIS = "suspected sight-threatening retinopathy"
INCONCLUSIVE_REASONS = {Reason.UNCERTAINTY, Reason.UNFAMILIAR, Reason.LATERALITY}


def build_reviewed_findings(grading: EyeGrading, photographs: Sequence[Photograph]) -> EyeFindings:
    """State the reviewer's findings. Only what they found or corrected is outlined, and nothing that they rejected."""
    has_retinopathy = grading.grade not in (Grade.NONE, Grade.UNGRADABLE)
    if grading.oedema or grading.grade in (Grade.SEVERE, Grade.PROLIFERATIVE):
        assessment = Assessment.SIGHT_THREATENING
    elif grading.referable or grading.glaucoma_suspect:
        assessment = Assessment.REFERABLE
    elif grading.grade == Grade.UNGRADABLE:
        assessment = Assessment.UNGRADABLE
    else:
        assessment = Assessment.OTHER_FINDING if grading.other_diseases else Assessment.NOT_REFERABLE
    photograph = _select_photograph(photographs)
    result = photograph.reviewed_result if photograph else None
    corrected_labels = result.corrections[-1].labels if result and result.corrections else []
    is_accepted = grading.segmentation_acceptable is not False
    has_corrected_lesions = any(lesion.label in corrected_labels for lesion in LESIONS)
    return EyeFindings(
        eye=grading.eye,
        assessment=assessment,
        diagnoses=tuple(_iterate_diagnoses(grading)),
        statements=tuple(f"{label}: {value}" for label, value in grading.list_findings()),
        photograph_id=photograph.id if photograph else None,
        result_id=result.id if result else None,
        outlined_labels=_list_outlined_labels(
            has_lesions=(is_accepted or has_corrected_lesions) and (has_retinopathy or grading.oedema),
            has_cupping=CUP.label in corrected_labels or (is_accepted and grading.glaucoma_suspect),
        ),
        grading=grading,
        outline_editors=_list_outline_editors(result),
    )


def build_automated_findings(eye: Eye | None, photographs: Sequence[Photograph]) -> EyeFindings:
    """State only what triage flagged. An eye that was not fully judged is never called free of disease."""
    photograph = _select_photograph(photographs)
    if photograph is None:
        return EyeFindings(eye, Assessment.NOT_PHOTOGRAPHED, (), ("Not photographed",))
    summaries = [summary for candidate in photographs if (summary := candidate.current_summary)]
    gradable_summaries = [summary for summary in summaries if summary.gradable]
    reasons = {reason for summary in summaries for reason in summary.reasons}
    diagnoses = [diagnosis for reason, diagnosis in DIAGNOSIS_BY_REASON.items() if reason in reasons]
    limitations = list(_iterate_limitations(photographs, gradable_summaries))
    if any(summary.is_sight_threatening for summary in summaries):
        assessment = Assessment.SIGHT_THREATENING
        diagnoses[:1] = [SIGHT_THREATENING_DIAGNOSIS]
    elif diagnoses:
        assessment = Assessment.REFERABLE
    elif not gradable_summaries:
        assessment = Assessment.UNGRADABLE
    else:
        assessment = Assessment.INCONCLUSIVE if limitations else Assessment.NOT_REFERABLE
    headline_by_assessment = {
        Assessment.UNGRADABLE: "Could not be graded",
        Assessment.INCONCLUSIVE: "Inconclusive",
        Assessment.NOT_REFERABLE: "No referable disease detected",
    }
    headlines = [diagnosis.capitalize() for diagnosis in diagnoses] or [headline_by_assessment[assessment]]
    result = photograph.current_result
    shown_reasons = result.summary.reasons if result else ()
    return EyeFindings(
        eye=eye,
        assessment=assessment,
        diagnoses=tuple(diagnoses),
        statements=(*headlines, *limitations),
        photograph_id=photograph.id,
        result_id=result.id if result else None,
        outlined_labels=_list_outlined_labels(
            has_lesions=Reason.FINDINGS in shown_reasons, has_cupping=Reason.CUPPING in shown_reasons
        ),
        outline_editors=_list_outline_editors(result),
    )


def _iterate_diagnoses(grading: EyeGrading) -> Iterator[str]:
    if grading.grade not in (Grade.NONE, Grade.UNGRADABLE):
        if grading.english_grade:
            yield f"retinopathy graded {grading.grade_label}"
        else:
            yield f"{grading.grade.label.lower().removesuffix(' retinopathy')} retinopathy"
    if grading.oedema:
        yield "maculopathy" if grading.english_grade else "macular oedema"
    if grading.glaucoma_suspect:
        yield DIAGNOSIS_BY_REASON[Reason.CUPPING]
    yield from (disease.label.lower() for disease in grading.other_diseases)


def _iterate_limitations(
    photographs: Sequence[Photograph], gradable_summaries: Sequence[ResultSummary]
) -> Iterator[str]:
    if not gradable_summaries:
        defects = (
            flag.message
            for photograph in photographs
            if (summary := photograph.current_summary)
            for flag in summary.triage_flags
            if flag.reason == Reason.UNGRADABLE
        )
        yield next(defects, "No photograph could be analysed.")
        return
    for landmark in list_unseen_landmarks(gradable_summaries):
        yield f"No photograph shows the {landmark}."
    if any(INCONCLUSIVE_REASONS.intersection(summary.reasons) for summary in gradable_summaries):
        yield "The software is unsure of this eye."
    if any(photograph.state == PhotographState.FAILED or not photograph.current_result for photograph in photographs):
        yield "A further photograph has no result."


def _select_photograph(photographs: Sequence[Photograph]) -> Photograph | None:
    """Select the photograph with the most urgent disease flag, or else the latest gradable view of the macula.

    At equal urgency, one with corrected masks comes first.
    """

    def rank_photograph(photograph: Photograph) -> tuple[int, bool, bool, bool, int]:
        summary = photograph.current_summary
        if summary is None:
            return -1, False, False, False, photograph.id
        urgencies = (flag.urgency for flag in summary.triage_flags if flag.reason in DIAGNOSIS_BY_REASON)
        is_corrected = bool(photograph.reviewed_result and photograph.reviewed_result.corrections)
        return max(urgencies, default=0), is_corrected, summary.gradable, summary.macula_in_view, photograph.id

    return max(photographs, key=rank_photograph, default=None)


def _list_outlined_labels(*, has_lesions: bool, has_cupping: bool) -> tuple[str, ...]:
    structures = (*(LESIONS if has_lesions else ()), *((DISC, CUP) if has_cupping else ()))
    return tuple(structure.label for structure in structures)


def _list_outline_editors(result: Result | None) -> tuple[str, ...]:
    return tuple(correction.full_name for correction in result.corrections) if result else ()
