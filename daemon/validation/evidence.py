"""The model's results beside a site's grades. The field names are keys of `validation.json`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum

from pydantic import BaseModel

from daemon.triage.calibration import PilotCase, combine_referable_values
from storage.domain.dicom_entities import Eye
from storage.domain.triage import Reason

MIN_REFERABLE_GRADE = 2
MIN_SIGHT_THREATENING_GRADE = 3


class ProblemKind(StrEnum):
    ROW_WITHOUT_IMAGE = "row_without_image"
    IMAGE_WITHOUT_ROW = "image_without_row"
    ROW_WITHOUT_GRADE = "row_without_grade"
    REPEATED_ROW = "repeated_row"
    AMBIGUOUS = "ambiguous"
    NOT_ANALYSED = "not_analysed"


class Problem(BaseModel, frozen=True):
    """A row or an image that was not scored."""

    kind: ProblemKind
    row: int | None
    image: str
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"Row {self.row}" if self.row else "", self.image, self.message)))


class ScoredImage(BaseModel, frozen=True):
    """One analysed photograph and its reference grade. It has no patient ID."""

    row: int
    image: str
    patient_index: int
    eye_index: int
    eye: Eye | None
    camera: str
    """According to the sheet, or else to the DICOM header."""
    dicom_camera: str
    grade: int | None
    """None if the grader found it ungradable."""
    oedema: bool | None
    model_grade: int | None
    referral_score: float | None
    """None if the model found it ungradable."""
    referral_threshold: float
    reasons: tuple[Reason, ...]

    @property
    def is_referable(self) -> bool | None:
        if self.oedema:
            return True
        return None if self.grade is None else self.grade >= MIN_REFERABLE_GRADE

    @property
    def triage_score(self) -> float:
        """A photograph without a referral score is queued at any threshold, so it counts as 1."""
        return 1.0 if self.referral_score is None else self.referral_score


class ImageGroup(BaseModel, frozen=True):
    """The photographs of one eye or one patient, judged by the worst of them."""

    images: tuple[ScoredImage, ...]

    @property
    def is_referable(self) -> bool | None:
        return combine_referable_values([image.is_referable for image in self.images])

    @property
    def is_sight_threatening(self) -> bool:
        return any(image.oedema or (image.grade or 0) >= MIN_SIGHT_THREATENING_GRADE for image in self.images)

    @property
    def triage_score(self) -> float:
        return max(image.triage_score for image in self.images)

    @property
    def is_referred(self) -> bool:
        return any(image.triage_score >= image.referral_threshold for image in self.images)

    @property
    def is_flagged(self) -> bool:
        return any(image.reasons for image in self.images)

    @property
    def grade(self) -> int | None:
        return max((image.grade for image in self.images if image.grade is not None), default=None)

    @property
    def model_grade(self) -> int | None:
        return max((image.model_grade for image in self.images if image.model_grade is not None), default=None)


def group_by_eye(images: Iterable[ScoredImage]) -> list[ImageGroup]:
    return _group_images(images, lambda image: image.eye_index)


def group_by_patient(images: Iterable[ScoredImage]) -> list[ImageGroup]:
    return _group_images(images, lambda image: image.patient_index)


def build_pilot_cases(images: Sequence[ScoredImage], default_camera: str) -> list[PilotCase]:
    """Return one calibration case for each patient. The header's camera takes precedence, since triage reads it."""
    return [
        PilotCase(
            study_date=None,
            referral_score=patient.triage_score,
            is_queued_for_other_reason=False,
            is_referable=patient.is_referable,
            cameras=frozenset(image.dicom_camera or image.camera or default_camera for image in patient.images),
        )
        for patient in group_by_patient(images)
    ]


def _group_images(images: Iterable[ScoredImage], get_key: Callable[[ScoredImage], int]) -> list[ImageGroup]:
    images_by_key = defaultdict(list)
    for image in images:
        images_by_key[get_key(image)].append(image)
    return [ImageGroup(images=tuple(group)) for group in images_by_key.values()]
