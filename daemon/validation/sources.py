"""Pairs the rows of a grade sheet with photographs from local files or a PACS. Nothing is archived or sent."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from daemon.errors import PacsRequestError, SkippedPhotographError, UnreadableError
from daemon.ingest.parsing import parse_dicom, translate_header_errors
from daemon.ingest.source import (
    SourceImage,
    format_source_path,
    read_source_file,
    validate_source,
)
from daemon.ingest.validation import validate_sop_class
from daemon.pacs import PacsClient, create_pacs_client
from daemon.settings import Settings
from daemon.validation.evidence import Problem, ProblemKind
from daemon.validation.grade_sheet import GradeRow, GradeSheet
from monai_bundle.sheets.image_index import ImageIndex
from storage.dicom.common import PRODUCT_NAME
from storage.domain.dicom_entities import InstanceReference, StudyQuery


@dataclass(frozen=True)
class GradedSource:
    name: str
    """The file's path, or a description of the instance without identifiers."""
    source: SourceImage
    rows: tuple[GradeRow, ...]
    """A file's row, or the rows for each eye of an instance's study."""
    is_matched_by_eye: bool = False


def iterate_file_sources(sheet: GradeSheet, paths: Sequence[Path]) -> Iterator[GradedSource | Problem]:
    """Yield a Problem for each row and file that cannot be paired, and then read the paired files lazily."""
    image_index = ImageIndex(paths)
    named_paths = {path for problem in sheet.problems for path in image_index.find_paths(problem.image)}
    rows_by_path: dict[Path, list[GradeRow]] = defaultdict(list)
    for row in sheet.rows:
        matches = image_index.find_paths(row.key)
        named_paths.update(matches)
        if len(matches) == 1:
            rows_by_path[matches[0]].append(row)
        elif matches:
            message = f"{len(matches)} files have this name. Add its directory or extension."
            yield Problem(kind=ProblemKind.AMBIGUOUS, row=row.number, image=row.key, message=message)
        else:
            message = "No file has this name."
            yield Problem(kind=ProblemKind.ROW_WITHOUT_IMAGE, row=row.number, image=row.key, message=message)
    for path in paths:
        if path not in named_paths:
            name = format_source_path(path)
            yield Problem(kind=ProblemKind.IMAGE_WITHOUT_ROW, row=None, image=name, message="No row names this file.")
    for path, rows in rows_by_path.items():
        name = format_source_path(path)
        yield from _list_repeat_problems(rows, name)
        if not _do_rows_agree(rows):
            continue
        try:
            yield GradedSource(name, read_source_file(path), (rows[0],))
        except (SkippedPhotographError, UnreadableError) as error:
            yield Problem(kind=ProblemKind.NOT_ANALYSED, row=rows[0].number, image=name, message=str(error))


def iterate_pacs_sources(sheet: GradeSheet, settings: Settings) -> Iterator[GradedSource | Problem]:
    """Retrieve the photographs of each accession number from the first searchable PACS that lists it.

    Raises:
        PacsUnavailableError: A PACS cannot be used.
    """
    rows_by_accession: dict[str, list[GradeRow]] = defaultdict(list)
    for row in sheet.rows:
        rows_by_accession[row.key].append(row)
    with ExitStack() as stack:
        clients = [stack.enter_context(create_pacs_client(pacs, settings)) for pacs in settings.pacs if pacs.search]
        for rows in rows_by_accession.values():
            rows_by_eye = [[row for row in rows if row.eye == eye] for eye in dict.fromkeys(row.eye for row in rows)]
            for eye_rows in rows_by_eye:
                yield from _list_repeat_problems(eye_rows, "")
            usable_rows = tuple(eye_rows[0] for eye_rows in rows_by_eye if _do_rows_agree(eye_rows))
            if not usable_rows:
                continue
            try:
                yield from _iterate_study_sources(clients, usable_rows)
            except PacsRequestError as error:
                yield Problem(kind=ProblemKind.NOT_ANALYSED, row=rows[0].number, image="", message=str(error))


def _do_rows_agree(rows: Sequence[GradeRow]) -> bool:
    return all(row.agrees_with(rows[0]) for row in rows)


def _list_repeat_problems(rows: Sequence[GradeRow], name: str) -> list[Problem]:
    """Report all but the first of several rows for one image or eye, or all of them if they disagree."""
    if _do_rows_agree(rows):
        message = f"It repeats row {rows[0].number}."
        return [Problem(kind=ProblemKind.REPEATED_ROW, row=row.number, image=name, message=message) for row in rows[1:]]
    message = f"{len(rows)} rows, from row {rows[0].number} to row {rows[-1].number}, grade it differently."
    return [Problem(kind=ProblemKind.AMBIGUOUS, row=row.number, image=name, message=message) for row in rows]


def _iterate_study_sources(
    clients: Sequence[PacsClient], rows: tuple[GradeRow, ...]
) -> Iterator[GradedSource | Problem]:
    accession, row_number = rows[0].key, rows[0].number
    for client in clients:
        # A wildcard would make the PACS list every study.
        studies = [] if set(accession) & set("*?\\") else list(client.find_studies(StudyQuery(accession=accession)))
        if len({study.patient.identifier for study in studies}) > 1:
            message = "The PACS lists this accession number under several patients."
            yield Problem(kind=ProblemKind.AMBIGUOUS, row=row_number, image="", message=message)
            return
        instances = [instance for study in studies for instance in client.find_instances(study)]
        for number, instance in enumerate(instances, 1):
            name = f"photograph {number} of the study in row {row_number}"
            try:
                if source := _retrieve_photograph(client, instance):
                    yield GradedSource(name, source, rows, is_matched_by_eye=True)
            except (PacsRequestError, UnreadableError) as error:
                yield Problem(kind=ProblemKind.NOT_ANALYSED, row=None, image=name, message=str(error))
        if instances:
            return


@translate_header_errors()
def _retrieve_photograph(client: PacsClient, instance: InstanceReference) -> SourceImage | None:
    """Return None for an instance that is no colour photograph, or that is an overlay from an earlier batch."""
    try:
        validate_sop_class(instance.sop_class)
        dataset = parse_dicom(client.retrieve_instance(instance))
        return None if dataset.get("Manufacturer") == PRODUCT_NAME else validate_source(dataset)
    except SkippedPhotographError:
        return None
