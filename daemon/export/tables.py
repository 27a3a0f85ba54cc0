"""The tables of `fundusd export`. Notes and other free text are omitted, since they may name a patient."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from operator import attrgetter

from daemon.export.pseudonyms import Pseudonymiser
from daemon.tables.columns import Column, ColumnType, nest_columns
from daemon.tables.result_columns import Summary, build_result_columns
from storage.domain.result_summary import AnalysisStatus, UnanalysedSummary
from storage.domain.review import EyeGrading, Grade
from storage.domain.states import PhotographState
from storage.models.review import Verdict
from storage.models.screening import Case, Photograph

MAX_AGE_YEARS = 90
"""Greater ages are rare enough to identify a patient."""

type ReviewedCase = tuple[Case, Verdict | None]


@dataclass(frozen=True)
class ResultRecord:
    photograph: Photograph
    summary: Summary


@dataclass(frozen=True)
class VerdictRecord:
    verdict: Verdict
    grading: EyeGrading


def iterate_result_records(cases: Iterable[ReviewedCase]) -> Iterator[ResultRecord]:
    """Yield each photograph that has a current result or has failed."""
    for case, _ in cases:
        for photograph in case.photographs:
            if summary := photograph.corrected_summary:
                yield ResultRecord(photograph, summary)
            elif photograph.state == PhotographState.FAILED:
                yield ResultRecord(photograph, UnanalysedSummary(status=AnalysisStatus.FAILED, message=""))


def iterate_verdict_records(cases: Iterable[ReviewedCase]) -> Iterator[VerdictRecord]:
    for _, verdict in cases:
        if verdict:
            yield from (VerdictRecord(verdict, eye.grading) for eye in verdict.eyes)


def build_result_table_columns(pseudonymiser: Pseudonymiser) -> list[Column[ResultRecord]]:
    return [
        *nest_columns(_build_case_columns(pseudonymiser), attrgetter("photograph.case")),
        Column("eye", ColumnType.TEXT, "R or L.", attrgetter("photograph.laterality")),
        Column(
            "photograph",
            ColumnType.TEXT,
            "The photograph's pseudonym.",
            lambda record: pseudonymiser.derive_photograph_pseudonym(record.photograph),
        ),
        Column("camera", ColumnType.TEXT, "The camera in the DICOM header.", attrgetter("photograph.camera")),
        Column(
            "corrected_segments",
            ColumnType.TEXT,
            "The masks that a reviewer corrected, separated by commas. Their measurements follow the correction.",
            lambda record: ", ".join(item.labels) if (item := record.photograph.current_correction) else None,
        ),
        *nest_columns((column for column in build_result_columns() if column.name != "message"), attrgetter("summary")),
    ]


def build_verdict_table_columns(pseudonymiser: Pseudonymiser) -> list[Column[VerdictRecord]]:
    grading_columns: list[Column[EyeGrading]] = [
        Column("eye", ColumnType.TEXT, "R or L.", attrgetter("eye")),
        Column(
            "grade",
            ColumnType.INTEGER,
            "The ICDR grade from 0 to 4, or the nearest to english_grade. Empty if ungradable.",
            lambda grading: None if grading.grade == Grade.UNGRADABLE else list(Grade).index(grading.grade),
        ),
        Column(
            "english_grade", ColumnType.TEXT, "R0 to R3A, or U, if that scale is used.", attrgetter("english_grade")
        ),
        Column("oedema", ColumnType.BOOLEAN, "Macular oedema, or M1 with english_grade.", attrgetter("oedema")),
        Column("referable", ColumnType.BOOLEAN, "Grade 2 or more, or oedema.", attrgetter("referable")),
        Column("glaucoma_suspect", ColumnType.BOOLEAN, "Suspected glaucoma.", attrgetter("glaucoma_suspect")),
        Column("laser_scars", ColumnType.BOOLEAN, "Photocoagulation scars.", attrgetter("laser_scars")),
        Column(
            "other_diseases",
            ColumnType.TEXT,
            "The codes of other findings, separated by spaces.",
            lambda grading: " ".join(grading.other_diseases) or None,
        ),
        Column("visual_acuity", ColumnType.TEXT, "Snellen or logMAR.", lambda grading: grading.visual_acuity or None),
        Column(
            "segmentation_acceptable",
            ColumnType.BOOLEAN,
            "The reviewer's rating of the masks.",
            attrgetter("segmentation_acceptable"),
        ),
    ]
    return [
        *nest_columns(_build_case_columns(pseudonymiser), attrgetter("verdict.case")),
        *nest_columns(grading_columns, attrgetter("grading")),
        Column("outcome", ColumnType.TEXT, "The outcome of the whole case.", attrgetter("verdict.outcome")),
        Column("reading", ColumnType.TEXT, "The reading that made the verdict final.", attrgetter("verdict.reading")),
        Column(
            "reviewer",
            ColumnType.TEXT,
            "The reviewer's pseudonym.",
            lambda record: pseudonymiser.derive_reviewer_pseudonym(record.verdict.reviewer_name),
        ),
    ]


def build_link_table_columns(pseudonymiser: Pseudonymiser) -> list[Column[Case]]:
    """Return the columns that re-identify each case."""
    return [
        *_build_pseudonym_columns(pseudonymiser),
        Column("patient_id", ColumnType.TEXT, "The Patient ID.", attrgetter("patient.identifier")),
        Column("issuer", ColumnType.TEXT, "The issuer of the Patient ID.", attrgetter("patient.issuer")),
        Column("accession", ColumnType.TEXT, "The accession number.", attrgetter("accession")),
        Column("study_date", ColumnType.DATE, "The true study date.", attrgetter("study_date")),
    ]


def _build_pseudonym_columns(pseudonymiser: Pseudonymiser) -> list[Column[Case]]:
    return [
        Column("case", ColumnType.TEXT, "The study's pseudonym.", pseudonymiser.derive_case_pseudonym),
        Column(
            "patient",
            ColumnType.TEXT,
            "The patient's pseudonym.",
            lambda case: pseudonymiser.derive_patient_pseudonym(case.patient),
        ),
    ]


def _build_case_columns(pseudonymiser: Pseudonymiser) -> list[Column[Case]]:
    return [
        *_build_pseudonym_columns(pseudonymiser),
        Column(
            "shifted_study_date",
            ColumnType.DATE,
            "The study date, moved back by up to a year. The shift is the same for all of a patient's studies.",
            lambda case: pseudonymiser.shift_date(case.study_date, case.patient) if case.study_date else None,
        ),
        Column("age", ColumnType.INTEGER, f"The age at the study, capped at {MAX_AGE_YEARS}.", _compute_age, "years"),
    ]


def _compute_age(case: Case) -> int | None:
    try:
        birth_date = datetime.strptime(case.patient.birth_date, "%Y%m%d").date()
    except ValueError:
        return None
    study_date = case.study_date or date.min
    is_before_birthday = (study_date.month, study_date.day) < (birth_date.month, birth_date.day)
    age_years = study_date.year - birth_date.year - is_before_birthday
    return min(age_years, MAX_AGE_YEARS) if age_years >= 0 else None
