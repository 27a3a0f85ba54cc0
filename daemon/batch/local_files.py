"""Analyses local files into one output directory each, without a PACS or a database."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path

from PIL import Image

from daemon.batch.output_directories import MASK_DIRECTORY_NAME, MEASUREMENT_TABLE_NAME, OUTPUT_FILE_NAMES
from daemon.compute.pipeline import AnalysisJob, AnalysisPipeline, PhotographOutcome
from daemon.errors import SkippedPhotographError, UnreadableError
from daemon.ingest.source import format_source_path, read_source_frames
from daemon.results.builder import ResultFile, build_summary_file
from daemon.tables.columns import Column, ColumnType, nest_columns
from daemon.tables.result_columns import build_result_columns
from daemon.tables.writers import write_csv, write_data_dictionary
from monai_bundle.structures import STRUCTURES
from storage.dicom.seg_frames import iterate_binary_masks
from storage.domain.artifacts import ArtifactName
from storage.domain.result_summary import ResultSummary, UnanalysedSummary

FRAME_DIRECTORY_PREFIX = "frame-"
MASK_FILE_NAMES = {structure.label: f"{structure.label.replace(' ', '_')}.png" for structure in STRUCTURES}


@dataclass(frozen=True)
class FileResult:
    directory: Path
    summary: ResultSummary | UnanalysedSummary
    frame_number: int = 1

    @property
    def relative_directory(self) -> Path:
        """The directory, relative to the output directory."""
        return Path(*self.directory.parts[-1 if self.frame_number == 1 else -2 :])


def analyse_files(
    output_directories: dict[Path, Path], pipeline: AnalysisPipeline, *, write_masks: bool
) -> Iterator[tuple[Path, FileResult]]:
    """Write the results of each input file to its output directory, and yield its path and result.

    Each frame after the first has a result of its own, in a subdirectory.
    """
    rejected_outcomes: list[PhotographOutcome[tuple[Path, int]]] = []

    def read_jobs() -> Iterator[AnalysisJob[tuple[Path, int]]]:
        for input_path in output_directories:
            try:
                sources = read_source_frames(input_path)
            except (SkippedPhotographError, UnreadableError) as error:
                rejected_outcomes.append(PhotographOutcome.from_error((input_path, 1), error))
            else:
                for frame_number, source in enumerate(sources, 1):
                    yield AnalysisJob((input_path, frame_number), source.header, source.image)

    for outcome in chain(pipeline.process_jobs(read_jobs()), rejected_outcomes):
        input_path, frame_number = outcome.key
        result, directory = outcome.result, output_directories[input_path]
        if frame_number > 1:
            directory /= f"{FRAME_DIRECTORY_PREFIX}{frame_number}"
        for earlier_frame_directory in directory.glob(f"{FRAME_DIRECTORY_PREFIX}*/"):
            _replace_result_files([], earlier_frame_directory)
        summary = result.summary if result else UnanalysedSummary(status=outcome.status, message=outcome.message)
        summary = summary.model_copy(update={"source": format_source_path(input_path)})
        files = [file for file in result.files if file.name != ArtifactName.SUMMARY] if result else []
        _replace_result_files([*files, build_summary_file(summary)], directory)
        if result and write_masks:
            _write_masks(result.get_file_content(ArtifactName.SEGMENTATION), directory / MASK_DIRECTORY_NAME)
        yield input_path, FileResult(directory, summary, frame_number)


def write_measurement_table(results: Sequence[FileResult], output_directory: Path) -> None:
    """Write MEASUREMENT_TABLE_NAME, with one row for each of `results`, and its data dictionary."""
    analysed_summaries = (result.summary for result in results if isinstance(result.summary, ResultSummary))
    measurement_names = (name for summary in analysed_summaries for name in summary.measurements)
    columns: list[Column[FileResult]] = [
        Column(
            "directory",
            ColumnType.TEXT,
            "The subdirectory with the input's result files.",
            lambda result: format_source_path(result.relative_directory),
        ),
        Column("source", ColumnType.TEXT, "The input's path.", attrgetter("summary.source")),
        *nest_columns(build_result_columns(measurement_names), attrgetter("summary")),
    ]
    table_path = output_directory / MEASUREMENT_TABLE_NAME
    write_csv(table_path, columns, results)
    write_data_dictionary(table_path, columns)


def _replace_result_files(files: Iterable[ResultFile], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    # An earlier run's masks must not remain next to this run's summary.
    for name in OUTPUT_FILE_NAMES:
        (directory / name).unlink(missing_ok=True)
    for mask_name in MASK_FILE_NAMES.values():
        (directory / MASK_DIRECTORY_NAME / mask_name).unlink(missing_ok=True)
    for file in files:
        (directory / file.name).write_bytes(file.content)


def _write_masks(seg_content: bytes, mask_directory: Path) -> None:
    """Write each structure's mask as an 8-bit PNG file with the values 0 and 255."""
    mask_directory.mkdir(exist_ok=True)
    for label, mask in iterate_binary_masks(seg_content):
        if label in MASK_FILE_NAMES:
            Image.fromarray(mask * 255).save(mask_directory / MASK_FILE_NAMES[label], compress_level=1)
