"""Writes photographs, masks and grades in the directory layout that `fundus-train tune` reads."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from daemon.errors import NotAFundusError, UnreadableError
from daemon.export.training_labels import TrainingExample
from daemon.ingest.decoding import decode_image
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.source import validate_source
from daemon.tables.columns import CellValue, Column, ColumnType
from daemon.tables.writers import write_csv
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.geometry import CropTransform
from storage.archive import Archive
from storage.dicom.seg_frames import iterate_binary_masks
from storage.domain.grading_scales import OtherDisease
from storage.domain.review import EyeGrading, Grade
from storage.errors import FileIntegrityError

MACULAR_DEGENERATION = OtherDisease.AGE_RELATED_MACULAR_DEGENERATION
PNG_COMPRESSION_LEVEL = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetCounts:
    image_count: int
    masked_image_count: int
    omitted_count: int


class _OmittedError(Exception):
    """The message says why a photograph is not exported."""


def write_training_set(directory: Path, archive: Archive, examples: Iterable[TrainingExample]) -> TrainingSetCounts:
    """Create `directory`, which must not exist. It appears only when it is complete, and only its owner can read it."""
    written_examples = []
    omitted_count = 0
    with TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as partial_name:
        partial_directory = Path(partial_name) / directory.name
        partial_directory.mkdir(0o700)
        for example in examples:
            try:
                image_by_directory = _load_images(archive, example)
            except (_OmittedError, FileIntegrityError, NotAFundusError, UnreadableError) as error:
                logger.warning("Photograph %d is not in the training set: %s", example.photograph_id, error)
                omitted_count += 1
                continue
            for subdirectory, pixels in image_by_directory.items():
                path = partial_directory / subdirectory / f"{example.name}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path, compress_level=PNG_COMPRESSION_LEVEL)
            written_examples.append(example)
        write_csv(partial_directory / "labels.csv", _build_label_columns(), written_examples)
        partial_directory.rename(directory)
    masked_image_count = sum(bool(example.mask_labels) for example in written_examples)
    return TrainingSetCounts(len(written_examples), masked_image_count, omitted_count)


def _load_images(archive: Archive, example: TrainingExample) -> dict[str, np.ndarray]:
    """Return uint8 arrays by subdirectory: the RGB photograph, and masks with the values 0 and 255."""
    if example.source is None:
        raise _OmittedError("Its source has been pruned from the archive.")
    source = validate_source(parse_dicom(archive.read_file(example.source)))
    pixels = decode_image(source.image)
    field_of_view = find_field_of_view(pixels)
    if source.header.get("BurnedInAnnotation") == "YES" and not field_of_view.is_round:
        raise _OmittedError("It has a burned-in annotation, and no round field outside which that can be erased.")
    # Cameras print the patient's name in a corner, often without declaring it.
    rows, columns = pixels.shape[:2]
    is_in_field = field_of_view.create_mask(CropTransform(0, 0, rows, columns, (rows, columns))) > 0
    image_by_directory = {"images": pixels * is_in_field[..., None]}
    if example.segmentation:
        for label, mask in iterate_binary_masks(archive.read_file(example.segmentation)):
            if label in example.mask_labels:
                image_by_directory[f"masks/{label}"] = mask * np.uint8(255)
    return image_by_directory


def _build_label_columns() -> list[Column[TrainingExample]]:
    value_getters: dict[str, Callable[[TrainingExample], CellValue]] = {
        "image": attrgetter("name"),
        "patient": attrgetter("patient"),
        "eye": attrgetter("eye"),
        "grade": _format_grade,
        "oedema": _create_finding_getter(attrgetter("oedema")),
        "glaucoma": _create_finding_getter(attrgetter("glaucoma_suspect")),
        "macular_degeneration": _create_finding_getter(lambda grading: _has_disease(grading, {MACULAR_DEGENERATION})),
        "other_disease": _create_finding_getter(
            lambda grading: _has_disease(grading, set(OtherDisease) - {MACULAR_DEGENERATION})
        ),
        "camera": attrgetter("camera"),
    }
    return [Column(name, ColumnType.TEXT, "", get_value) for name, get_value in value_getters.items()]


def _format_grade(example: TrainingExample) -> CellValue:
    if example.grading is None:
        return None
    return "ungradable" if example.grading.grade == Grade.UNGRADABLE else list(Grade).index(example.grading.grade)


def _has_disease(grading: EyeGrading, diseases: set[OtherDisease]) -> bool | None:
    """Return None if the form did not ask. It has asked for other disease since it has asked for laser scars."""
    return None if grading.laser_scars is None else not diseases.isdisjoint(grading.other_diseases)


def _create_finding_getter(is_present: Callable[[EyeGrading], bool | None]) -> Callable[[TrainingExample], CellValue]:
    def format_finding(example: TrainingExample) -> CellValue:
        """No finding is called absent from an ungradable eye."""
        if example.grading is None or (value := is_present(example.grading)) is None:
            return None
        return "yes" if value else None if example.grading.grade == Grade.UNGRADABLE else "no"

    return format_finding
