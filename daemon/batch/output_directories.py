"""Finds the input files of `analyze`, and assigns each an output subdirectory that stays the same in later runs."""

import fcntl
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from storage.domain.artifacts import ArtifactName

SOURCE_INDEX_NAME = ".sources.jsonl"
"""Each line is a subdirectory's name and the resolved path of the input that owns it."""
MEASUREMENT_TABLE_NAME = "measurements.csv"
RESERVED_NAMES = (SOURCE_INDEX_NAME, MEASUREMENT_TABLE_NAME, "measurements_dictionary.csv")
MASK_DIRECTORY_NAME = "masks"
OUTPUT_FILE_NAMES = {
    ArtifactName.SEGMENTATION,
    ArtifactName.UNCERTAINTY,
    ArtifactName.PROBABILITY,
    ArtifactName.REPORT,
    ArtifactName.OVERLAY,
    ArtifactName.SUMMARY,
}
NON_IMAGE_SUFFIXES = {
    *(".txt", ".json", ".xml", ".md", ".ini", ".inf", ".toml", ".db", ".pdf", ".html"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet"),
}


def find_input_files(paths: Iterable[Path]) -> list[Path]:
    """Expand directories recursively, omitting hidden files, documents and earlier results. No file is repeated."""
    files_by_resolved_path: dict[Path, Path] = {}
    for path in paths:
        for file in _iterate_image_files(path) if path.is_dir() else [path]:
            files_by_resolved_path.setdefault(_resolve_directory(file), file)
    return list(files_by_resolved_path.values())


def assign_output_directories(input_paths: Iterable[Path], output_directory: Path) -> dict[Path, Path]:
    """Map each input file to a subdirectory of `output_directory`, and record new assignments in SOURCE_INDEX_NAME.

    A name that another input owns, in any run and even on a case-insensitive file system, gets a numeric suffix.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    output_directories: dict[Path, Path] = {}
    with (output_directory / SOURCE_INDEX_NAME).open("a+", encoding="ascii") as index_file:
        fcntl.flock(index_file, fcntl.LOCK_EX)
        index_file.seek(0)
        names_by_source = dict(_parse_source_index(index_file))
        name_counts = Counter(name.casefold() for name in (*RESERVED_NAMES, *names_by_source.values()))
        for input_path in input_paths:
            source = str(_resolve_directory(input_path))
            if source not in names_by_source:
                names_by_source[source] = _allocate_name(input_path, name_counts)
                # The leading newline terminates a line that an interrupted run left incomplete.
                index_file.write("\n" + json.dumps([names_by_source[source], source]))
            output_directories[input_path] = output_directory / names_by_source[source]
    return output_directories


def _resolve_directory(path: Path) -> Path:
    """Resolve all but the last component, because each symbolic link to a file is an input of its own."""
    return path.parent.resolve() / path.name


def _parse_source_index(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        try:
            name, source = json.loads(line)
        except ValueError:
            continue
        yield source, Path(name).name


def _allocate_name(input_path: Path, name_counts: Counter[str]) -> str:
    # A file that is named after its UID has no extension: its suffix is the UID's last component.
    has_extension = not input_path.suffix[1:].isdigit() and input_path.stem.strip(".")
    name = stem = input_path.stem if has_extension else input_path.name
    while name_counts[name.casefold()]:
        name_counts[stem.casefold()] += 1
        name = f"{stem}-{name_counts[stem.casefold()]}"
    name_counts[name.casefold()] += 1
    return name


def _iterate_image_files(directory: Path) -> Iterator[Path]:
    for file in sorted(directory.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(directory).parts)
        is_non_image = file.name == "DICOMDIR" or file.suffix.lower() in NON_IMAGE_SUFFIXES
        if file.is_file() and not (is_hidden or is_non_image or _is_result_file(file)):
            yield file


def _is_result_file(file: Path) -> bool:
    if file.parent.name == MASK_DIRECTORY_NAME:
        return (file.parent.parent / ArtifactName.SUMMARY).exists()
    return file.name in OUTPUT_FILE_NAMES and file.with_name(ArtifactName.SUMMARY).exists()
