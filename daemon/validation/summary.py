"""The typed form of `validation.json`."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from daemon.errors import FundusdError
from daemon.validation.evidence import Problem, ScoredImage, group_by_eye, group_by_patient
from daemon.validation.scoring import ValidationRun
from daemon.validation.statistics import Accuracy, GradeAgreement, compute_accuracy, compute_grade_agreement

SUMMARY_FILE_NAME = "validation.json"


class CameraAccuracy(BaseModel, frozen=True):
    camera: str
    by_eye: Accuracy
    by_patient: Accuracy


class ValidationSummary(BaseModel, frozen=True):
    bundle: str
    image_count: int
    """The number of images scored."""
    ungradable_image_count: int
    """Those of them that the model could not grade."""
    by_eye: Accuracy
    by_patient: Accuracy
    grade_agreement: GradeAgreement | None
    cameras: list[CameraAccuracy]
    problems: list[Problem]
    images: list[ScoredImage]


def summarise_run(run: ValidationRun, bundle_version: str) -> ValidationSummary:
    images_by_camera: dict[str, list[ScoredImage]] = {}
    for image in run.images:
        images_by_camera.setdefault(image.camera, []).append(image)
    eyes = group_by_eye(run.images)
    return ValidationSummary(
        bundle=bundle_version,
        image_count=len(run.images),
        ungradable_image_count=sum(image.referral_score is None for image in run.images),
        by_eye=compute_accuracy(eyes),
        by_patient=compute_accuracy(group_by_patient(run.images)),
        grade_agreement=compute_grade_agreement(eyes),
        cameras=[
            CameraAccuracy(
                camera=camera,
                by_eye=compute_accuracy(group_by_eye(images)),
                by_patient=compute_accuracy(group_by_patient(images)),
            )
            for camera, images in sorted(images_by_camera.items())
        ],
        problems=run.problems,
        images=run.images,
    )


def read_summary(path: Path) -> ValidationSummary:
    """Read SUMMARY_FILE_NAME. `path` is the file or its directory."""
    path = path / SUMMARY_FILE_NAME if path.is_dir() else path
    try:
        return ValidationSummary.model_validate_json(path.read_bytes())
    except ValidationError:
        raise FundusdError(f"{path} is not a {SUMMARY_FILE_NAME} from `fundusd validate`.") from None
