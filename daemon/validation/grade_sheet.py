"""Reads a site's sheet of reference grades."""

from dataclasses import dataclass, replace
from pathlib import Path

from daemon.validation.evidence import Problem, ProblemKind
from monai_bundle.errors import SheetError
from monai_bundle.sheets.columns import EYE_COLUMN, GRADE_COLUMN, IMAGE_COLUMN, OEDEMA_COLUMN, PATIENT_COLUMN
from monai_bundle.sheets.reader import SheetColumn, SheetRow, read_sheet
from monai_bundle.sheets.values import is_missing, parse_grade, parse_identifier, parse_laterality, parse_presence
from storage.domain.dicom_entities import Eye

MAX_REPORTED_ERRORS = 10
ACCESSION_COLUMN = SheetColumn("accession", ("accession number", "accession no"))
GRADE_COLUMNS = (
    GRADE_COLUMN,
    PATIENT_COLUMN,
    OEDEMA_COLUMN,
    SheetColumn("camera", ("camera model", "device"), is_required=False),
)


@dataclass(frozen=True)
class GradeRow:
    number: int
    key: str
    """The image's name or the accession number."""
    grade: int | None
    """ICDR. None is ungradable."""
    oedema: bool | None
    eye: Eye | None
    patient: str
    camera: str

    def agrees_with(self, other: GradeRow) -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in ("grade", "oedema", "eye", "patient"))


@dataclass(frozen=True)
class GradeSheet:
    rows: list[GradeRow]
    problems: list[Problem]
    """The rows without a key or a grade."""


def read_grade_sheet(path: Path, *, by_accession: bool) -> GradeSheet:
    """Read a sheet with one row for each image or, with `by_accession`, for each eye of a study.

    Raises:
        SheetError: A value is invalid. Omitting its row could bias the figures, so nothing is analysed.
    """
    key_column = ACCESSION_COLUMN if by_accession else IMAGE_COLUMN
    eye_column = replace(EYE_COLUMN, is_required=by_accession)
    sheet = GradeSheet([], [])
    error_messages = []
    for row in read_sheet(path, (key_column, *GRADE_COLUMNS, eye_column)):
        key = parse_identifier(row.cells[key_column.name])
        if not key:
            message = f"It has no {key_column.name}."
            sheet.problems.append(
                Problem(kind=ProblemKind.ROW_WITHOUT_IMAGE, row=row.number, image="", message=message)
            )
        elif is_missing(row.cells["grade"]):
            image = "" if by_accession else key
            message = "It has no grade."
            sheet.problems.append(
                Problem(kind=ProblemKind.ROW_WITHOUT_GRADE, row=row.number, image=image, message=message)
            )
        else:
            try:
                sheet.rows.append(_parse_row(row, key))
            except SheetError as error:
                error_messages.append(str(error))
    if len(error_messages) > MAX_REPORTED_ERRORS:
        error_messages[MAX_REPORTED_ERRORS:] = [f"{len(error_messages) - MAX_REPORTED_ERRORS} more rows are invalid."]
    if error_messages:
        raise SheetError("\n".join(error_messages))
    if not sheet.rows:
        raise SheetError(f"{path} has no row with both {key_column.name} and grade.")
    return sheet


def _parse_row(row: SheetRow, key: str) -> GradeRow:
    laterality = row.parse_cell("eye", parse_laterality)
    patient, camera = ("" if is_missing(row.cells[name]) else row.cells[name] for name in ("patient", "camera"))
    return GradeRow(
        number=row.number,
        key=key,
        grade=row.parse_cell("grade", parse_grade),
        oedema=row.parse_cell("oedema", parse_presence),
        eye=Eye(laterality) if laterality else None,
        patient=parse_identifier(patient).casefold(),
        camera=camera,
    )
