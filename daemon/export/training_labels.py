"""Selects what reviewers have said about each photograph. No output of the model is a label unless one confirmed it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from daemon.export.pseudonyms import Pseudonymiser
from daemon.export.tables import ReviewedCase
from monai_bundle.structures import CUP, DISC, LESIONS
from storage.domain.artifacts import ArchivedFile, ArtifactName
from storage.domain.coverage import CoveredPhotograph
from storage.domain.dicom_entities import Eye
from storage.domain.review import EyeGrading, Grade
from storage.models.review import Verdict
from storage.models.screening import Photograph

MASK_GROUPS = (tuple(lesion.label for lesion in LESIONS), (DISC.label, CUP.label))
"""The masks that are reviewed together. Vessels are hidden by default and cannot be edited, so they are no labels."""


@dataclass(frozen=True)
class TrainingExample:
    name: str
    """The photograph's pseudonym."""
    patient: str
    """The patient's pseudonym."""
    case_id: int
    photograph_id: int
    eye: Eye | None
    camera: str
    grading: EyeGrading | None
    source: ArchivedFile | None
    """None if it has been pruned."""
    segmentation: ArchivedFile | None
    mask_labels: tuple[str, ...]
    """The segments of `segmentation` that a reviewer corrected or accepted."""


def iterate_training_examples(cases: Iterable[ReviewedCase], pseudonymiser: Pseudonymiser) -> Iterator[TrainingExample]:
    """Yield each photograph that has a current result, and a final grade or reviewed masks."""
    for case, verdict in cases:
        for photograph in filter(lambda candidate: candidate.current_result, case.accepted_photographs):
            covered, grading = _find_grading(photograph, verdict)
            is_accepted = grading and grading.segmentation_acceptable and grading.grade != Grade.UNGRADABLE
            segmentation, mask_labels = _find_masks(photograph, covered.result_id if covered and is_accepted else None)
            if grading and grading.grade != Grade.UNGRADABLE and _is_replaced_by_retake(photograph):
                grading = None
            if grading or mask_labels:
                yield TrainingExample(
                    name=pseudonymiser.derive_photograph_pseudonym(photograph),
                    patient=pseudonymiser.derive_patient_pseudonym(case.patient),
                    case_id=case.id,
                    photograph_id=photograph.id,
                    eye=photograph.laterality,
                    camera=photograph.camera,
                    grading=grading,
                    source=photograph.current_files.get(ArtifactName.SOURCE),
                    segmentation=segmentation,
                    mask_labels=mask_labels,
                )


def _find_grading(
    photograph: Photograph, verdict: Verdict | None
) -> tuple[CoveredPhotograph | None, EyeGrading | None]:
    """Return None for a photograph that the reviewer did not see, or saw under no eye."""
    if verdict is None:
        return None, None
    for covered in verdict.coverage.photographs:
        if (covered.id, covered.digest) == (photograph.id, photograph.digest):
            return covered, next((eye.grading for eye in verdict.eyes if eye.eye == covered.eye), None)
    return None, None


def _is_replaced_by_retake(photograph: Photograph) -> bool:
    """Return True if it is ungradable and its eye has a gradable one, from which the grade may have been read."""
    gradable_ids = [
        sibling.id
        for sibling in photograph.case.accepted_photographs
        if sibling.laterality == photograph.laterality and sibling.current_summary and sibling.current_summary.gradable
    ]
    return bool(gradable_ids) and photograph.id not in gradable_ids


def _find_masks(photograph: Photograph, accepted_result_id: int | None) -> tuple[ArchivedFile | None, tuple[str, ...]]:
    """Return the latest corrected or accepted SEG, even if a later bundle has analysed the photograph again."""
    for result in reversed(photograph.results):
        corrected_labels = set(result.corrections[-1].labels if result.corrections else ())
        groups = (group for group in MASK_GROUPS if result.id == accepted_result_id or corrected_labels & set(group))
        labels = tuple(label for group in groups for label in group)
        if labels and not result.withdrawn_at:
            segmentation = photograph.get_files(result.id).get(ArtifactName.SEGMENTATION)
            return segmentation, labels if segmentation else ()
    return None, ()
