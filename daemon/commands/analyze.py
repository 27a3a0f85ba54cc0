"""The `fundusd analyze` command."""

import logging
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from daemon.commands.options import BundleOption, OptionalConfigOption
from daemon.compute.fork_server import start_fork_server
from daemon.errors import FundusdError

logger = logging.getLogger(__name__)


def analyze_paths(
    paths: Annotated[list[Path], typer.Argument(help="DICOM, JPEG, PNG or TIFF files, or directories of them.")],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory. Each input file gets a subdirectory.")
    ],
    write_probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write probability.dcm.")] = False,
    write_masks: Annotated[bool, typer.Option("--masks", help="Also write each structure's mask as PNG.")] = False,
    config_path: OptionalConfigOption = None,
    bundle_directory: BundleOption = None,
) -> None:
    """Analyse local files, without a PACS. Exit code 1 if any file could not be read."""
    start_fork_server()
    from daemon.analysis.analyzer import EncodedMaps
    from daemon.batch.local_files import FileResult, analyse_files, write_measurement_table
    from daemon.batch.output_directories import assign_output_directories, find_input_files
    from daemon.compute.pipeline import create_pipeline
    from daemon.settings.local import read_local_settings
    from monai_bundle.runtime.progress import ProgressReporter
    from storage.domain.result_summary import AnalysisStatus, UnanalysedSummary

    compute_settings, triage_settings = read_local_settings(config_path, bundle_directory)
    input_paths = find_input_files(paths)
    if not input_paths:
        raise FundusdError("There are no image files in the given directories.")
    results_by_path: dict[Path, list[FileResult]] = {path: [] for path in input_paths}
    maps = EncodedMaps.ALL if write_probabilities else EncodedMaps.DEFAULT
    with (
        create_pipeline(compute_settings, triage_settings, len(input_paths), maps=maps) as pipeline,
        ProgressReporter("Photographs", len(input_paths)) as progress,
    ):
        output_directories = assign_output_directories(input_paths, output_directory)
        for path, result in analyse_files(output_directories, pipeline, write_masks=write_masks):
            results_by_path[path].append(result)
            if isinstance(result.summary, UnanalysedSummary):
                logger.warning("%s %s: %s", path, result.summary.status, result.summary.message)
            if result.frame_number == 1:
                progress.advance()
    results = [result for frame_results in results_by_path.values() for result in frame_results]
    write_measurement_table(results, output_directory)
    summaries = [result.summary for result in results]
    status_counts = Counter(summary.status for summary in summaries)
    flagged_count = sum(summary.flagged for summary in summaries if summary.status == AnalysisStatus.ANALYSED)
    typer.echo(
        f"Analysed {status_counts[AnalysisStatus.ANALYSED]} and flagged {flagged_count}; "
        f"skipped {status_counts[AnalysisStatus.SKIPPED]}; failed {status_counts[AnalysisStatus.FAILED]}. "
        f"The results are in {output_directory}."
    )
    raise typer.Exit(1 if status_counts[AnalysisStatus.FAILED] else 0)
