"""Runs the analysis pipeline on graded photographs, and collects the evidence."""

import io
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from PIL import Image
from pydicom import Dataset

from daemon.compute.pipeline import AnalysisJob, AnalysisPipeline
from daemon.errors import UnreadableError
from daemon.ingest.decoding import decode_image
from daemon.ingest.header import get_camera_name, get_text
from daemon.ingest.parsing import translate_header_errors
from daemon.results.builder import PhotographResult
from daemon.triage.thresholds import normalize_camera_name
from daemon.validation.evidence import Problem, ProblemKind, ScoredImage
from daemon.validation.grade_sheet import GradeRow, GradeSheet
from daemon.validation.sources import GradedSource
from storage.dicom.common import get_laterality
from storage.domain.artifacts import ArtifactName

MAX_PICTURE_COUNT = 400
PICTURE_SIZE_PIXELS = (1408, 1000)


@dataclass
class ValidationRun:
    images: list[ScoredImage] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    pictures_by_image: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)
    """The photograph and the overlay, as JPEG, of each referable image that scored below its threshold."""


def score_sources(
    sheet: GradeSheet,
    sources: Iterable[GradedSource | Problem],
    pipeline: AnalysisPipeline,
    on_scored: Callable[[int], None],
) -> ValidationRun:
    """Analyse `sources`. Every row of `sheet` ends in the images or the problems of the run.

    Args:
        on_scored: Called with the number of rows that have been scored.
    """
    run = ValidationRun(problems=list(sheet.problems))
    builder = _ScoredImageBuilder()
    pending_sources: dict[int, GradedSource] = {}
    scored_row_numbers: set[int] = set()

    def iterate_jobs() -> Iterator[AnalysisJob[int]]:
        for index, item in enumerate(sources):
            if isinstance(item, Problem):
                run.problems.append(item)
            else:
                pending_sources[index] = item
                yield AnalysisJob(index, item.source.header, item.source.image)

    for outcome in pipeline.process_jobs(iterate_jobs()):
        graded_source = pending_sources.pop(outcome.key)
        if outcome.result is None:
            run.problems.append(_build_analysis_problem(graded_source, outcome.message))
            continue
        try:
            image = builder.build_image(graded_source, outcome.result)
        except UnreadableError as error:
            run.problems.append(_build_analysis_problem(graded_source, str(error)))
            continue
        if image is None:
            message = "Its eye is unknown, or has no row."
            run.problems.append(
                Problem(kind=ProblemKind.IMAGE_WITHOUT_ROW, row=None, image=graded_source.name, message=message)
            )
            continue
        run.images.append(image)
        is_missed = image.is_referable and image.triage_score < image.referral_threshold
        if is_missed and len(run.pictures_by_image) < MAX_PICTURE_COUNT:
            run.pictures_by_image[image.image] = _encode_pictures(graded_source, outcome.result)
        scored_row_numbers.add(image.row)
        on_scored(len(scored_row_numbers))
    run.problems += _list_unscored_rows(sheet, scored_row_numbers | {problem.row or 0 for problem in run.problems})
    run.problems.sort(key=lambda problem: (problem.row is None, problem.row))
    return run


class _ScoredImageBuilder:
    """Numbers the patients and eyes. An image whose patient or eye is unknown is a group of its own."""

    def __init__(self) -> None:
        self._patient_indices: dict[Hashable, int] = {}
        self._eye_indices: dict[Hashable, int] = {}
        self._camera_spellings: dict[str, str] = {}

    @translate_header_errors()
    def build_image(self, graded_source: GradedSource, result: PhotographResult) -> ScoredImage | None:
        """Return None if the photograph is matched by eye, and no row has its eye."""
        header, summary = graded_source.source.header, result.summary
        header_eye = get_laterality(header)
        rows = graded_source.rows
        if graded_source.is_matched_by_eye:
            rows = tuple(row for row in rows if row.eye and row.eye == (header_eye or summary.predicted_laterality))
        if not rows:
            return None
        row = rows[0]
        eye = row.eye or header_eye
        patient_key = _get_patient_key(row, header, is_accession=graded_source.is_matched_by_eye)
        patient_index = self._patient_indices.setdefault(patient_key, len(self._patient_indices))
        # One eye at two visits, in two studies with their own rows, has two grades.
        visit_key = row.key if graded_source.is_matched_by_eye else get_text(header, "StudyDate")
        eye_key = (patient_index, eye, visit_key) if eye else row.number
        dicom_camera = get_camera_name(header)
        camera = row.camera or dicom_camera
        return ScoredImage(
            row=row.number,
            image=graded_source.name,
            patient_index=patient_index,
            eye_index=self._eye_indices.setdefault(eye_key, len(self._eye_indices)),
            eye=eye,
            camera=self._camera_spellings.setdefault(normalize_camera_name(camera), camera),
            dicom_camera=dicom_camera,
            grade=row.grade,
            oedema=row.oedema,
            model_grade=summary.retinopathy.grade if summary.retinopathy else None,
            referral_score=summary.referral_score,
            referral_threshold=summary.thresholds.referral_score,
            reasons=summary.reasons,
        )


def _get_patient_key(row: GradeRow, header: Dataset, *, is_accession: bool) -> Hashable:
    if row.patient:
        return row.patient
    if patient_id := get_text(header, "PatientID"):
        return get_text(header, "IssuerOfPatientID"), patient_id
    return ("accession", row.key, None) if is_accession else row.number


def _build_analysis_problem(graded_source: GradedSource, message: str) -> Problem:
    row_number = None if graded_source.is_matched_by_eye else graded_source.rows[0].number
    return Problem(kind=ProblemKind.NOT_ANALYSED, row=row_number, image=graded_source.name, message=message)


def _list_unscored_rows(sheet: GradeSheet, reported_row_numbers: set[int]) -> list[Problem]:
    message = "No photograph was found and scored for this accession number and eye."
    return [
        Problem(kind=ProblemKind.ROW_WITHOUT_IMAGE, row=row.number, image="", message=message)
        for row in sheet.rows
        if row.number not in reported_row_numbers
    ]


def _encode_pictures(graded_source: GradedSource, result: PhotographResult) -> tuple[bytes, bytes]:
    photograph = Image.fromarray(decode_image(graded_source.source.image))
    overlay = Image.open(io.BytesIO(result.get_file_content(ArtifactName.OVERLAY)))
    return _encode_jpeg(photograph), _encode_jpeg(overlay)


def _encode_jpeg(image: Image.Image) -> bytes:
    image.thumbnail(PICTURE_SIZE_PIXELS)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
