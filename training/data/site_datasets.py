"""Read a site's own dataset: images with masks or a sheet of grades, or DICOM photographs and SEG instances."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import cv2
import numpy as np
import pydicom
from pydicom.misc import is_dicom
from pydicom.uid import SegmentationStorage

from monai_bundle.array_types import Mask, Uint8Map
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.sheets.columns import EYE_COLUMN, GRADE_COLUMN, IMAGE_COLUMN, OEDEMA_COLUMN, PATIENT_COLUMN
from monai_bundle.sheets.reader import SheetColumn, SheetRow
from monai_bundle.sheets.values import is_missing, parse_grade, parse_identifier, parse_laterality, parse_presence
from monai_bundle.structures import ARTERY, STRUCTURES, VEIN, VESSEL
from training.data.diagnosis_labels import build_grade_labels
from training.data.image_files import list_image_paths, read_mask_image
from training.data.label_sheets import find_label_sheet, read_label_rows
from training.data.labelled_image import GroundTruth, LabelledImage, Split, assign_patient_split, encode_mask
from training.errors import TrainingError

KNOWN_LABELS = (*(structure.label for structure in STRUCTURES), VESSEL)
SHEET_DIAGNOSES = (Diagnosis.GLAUCOMA, Diagnosis.MACULAR_DEGENERATION, Diagnosis.OTHER_DISEASE)
SHEET_COLUMNS = (
    replace(GRADE_COLUMN, is_required=False),
    PATIENT_COLUMN,
    EYE_COLUMN,
    OEDEMA_COLUMN,
    *(SheetColumn(diagnosis, is_required=False) for diagnosis in SHEET_DIAGNOSES),
)


def read_site_dataset(directory: Path) -> Iterator[LabelledImage]:
    """Read a dataset. It is split by patient, unless it has subdirectories named for the splits.

    A split without a subdirectory takes its usual share of the patients in `training/`.
    """
    given_splits = [split for split in Split if (directory / split / "images").is_dir()]
    if Split.TRAINING not in given_splits:
        yield from _read_image_dataset(directory) if (directory / "images").is_dir() else _read_dicom_dataset(directory)
        return
    for split in given_splits:
        for image in _read_image_dataset(directory / split):
            is_reassigned = split == Split.TRAINING and image.split not in given_splits
            yield replace(image, dataset=directory.name, split=image.split if is_reassigned else split)


def _read_image_dataset(directory: Path) -> Iterator[LabelledImage]:
    """Read `images/NAME.*`, `masks/LABEL/NAME.*` and the label sheet. With a sheet, any mask may be missing."""
    image_directory = directory / "images"
    image_paths = list_image_paths(image_directory)
    rows = None
    if sheet_path := find_label_sheet(directory):
        rows = read_label_rows(directory, IMAGE_COLUMN, SHEET_COLUMNS)
        if unlisted_paths := set(image_paths) - rows.keys():
            raise TrainingError(f"{min(unlisted_paths)} has no row in {sheet_path}. Add one, or remove the file.")
        image_paths = sorted(rows)
    elif not (directory / "masks").is_dir():
        raise TrainingError(f"{directory} has neither a masks directory nor a labels.csv.")
    mask_paths_by_label = _find_mask_paths(directory, image_paths, allow_missing=rows is not None)
    for image_path in image_paths:
        mask_paths = {label: paths[image_path] for label, paths in mask_paths_by_label.items() if image_path in paths}
        patient = image_path.relative_to(image_directory).with_suffix("").parts[0].partition("_")[0]
        image = LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=assign_patient_split(patient),
            image_path=image_path,
            mask_paths=tuple(mask_paths.values()),
            read_ground_truth=partial(_read_mask_files, mask_paths),
        )
        yield _apply_sheet_row(image, rows[image_path]) if rows else image


def _find_mask_paths(directory: Path, image_paths: list[Path], *, allow_missing: bool) -> dict[str, dict[Path, Path]]:
    """Return the path of each mask, by label and then by image path."""
    image_paths_by_name: dict[str, list[Path]] = {}
    for path in image_paths:
        image_paths_by_name.setdefault(path.stem, []).append(path)
    mask_paths_by_label = {}
    for label_directory in sorted(directory.glob("masks/*/")):
        label = _normalize_label(label_directory.name)
        if label not in KNOWN_LABELS:
            raise TrainingError(
                f"{label_directory} is not named for a label. The labels are: {', '.join(KNOWN_LABELS)}."
            )
        mask_paths = {}
        for mask_path in list_image_paths(label_directory):
            matches = image_paths_by_name.get(mask_path.stem, [])
            if len(matches) != 1:
                count = "more than one" if matches else "no"
                raise TrainingError(f"{mask_path} has {count} photograph of the same name in {directory / 'images'}.")
            mask_paths[matches[0]] = mask_path
        if not allow_missing and (unmasked_paths := set(image_paths) - mask_paths.keys()):
            raise TrainingError(
                f"{min(unmasked_paths)} has no mask in {label_directory}."
                " If the structure is absent, save an all-black mask."
            )
        mask_paths_by_label[label] = mask_paths
    return mask_paths_by_label


def _apply_sheet_row(image: LabelledImage, row: SheetRow) -> LabelledImage:
    """Add the row's patient, eye and diagnoses. An empty cell, or the grade "ungradable", leaves its labels open."""
    grade = None if is_missing(row.cells["grade"]) else row.parse_cell("grade", parse_grade)
    has_oedema = row.parse_cell("oedema", parse_presence)
    diagnoses = {} if grade is None else build_grade_labels(grade, has_oedema=has_oedema)
    if has_oedema:
        diagnoses |= {Diagnosis.REFERABLE: True, Diagnosis.SIGHT_THREATENING: True}
    for diagnosis in SHEET_DIAGNOSES:
        if (is_present := row.parse_cell(diagnosis, parse_presence)) is not None:
            diagnoses[diagnosis] = is_present
    patient = image.patient if is_missing(row.cells["patient"]) else parse_identifier(row.cells["patient"]).casefold()
    return replace(
        image,
        patient=patient,
        split=assign_patient_split(patient),
        laterality=row.parse_cell("eye", parse_laterality) or "",
        diagnoses=diagnoses,
        healthy=grade == 0 and not any(diagnoses.values()),
    )


def _read_mask_files(mask_paths: dict[str, Path]) -> dict[str, GroundTruth]:
    """Threshold each mask at half its maximum, which accepts 0/1 and 0/255 masks and removes JPEG artefacts."""
    values_by_label = {
        label: reduce(np.maximum, cv2.split(read_mask_image(path))) for label, path in mask_paths.items()
    }
    return _build_ground_truth({label: values > values.max() // 2 for label, values in values_by_label.items()})


def _read_dicom_dataset(directory: Path) -> Iterator[LabelledImage]:
    dicom_paths = (path for path in sorted(directory.rglob("*")) if path.is_file() and is_dicom(path))
    headers = {path: pydicom.dcmread(path, stop_before_pixels=True) for path in dicom_paths}
    paths_by_uid = {header.get("SOPInstanceUID"): path for path, header in headers.items()}
    for seg_path, seg in headers.items():
        if seg.get("SOPClassUID") != SegmentationStorage or seg.SegmentationType != "BINARY":
            continue
        source_uids = _collect_referenced_uids(seg) & paths_by_uid.keys()
        if len(source_uids) != 1:
            raise TrainingError(
                f"{seg_path} must reference one photograph in {directory}, but references {len(source_uids)}."
            )
        image_path = paths_by_uid[source_uids.pop()]
        source = headers[image_path]
        if (seg.Rows, seg.Columns) != (source.Rows, source.Columns):
            raise TrainingError(f"The Rows and Columns of {seg_path} differ from those of its source, {image_path}.")
        if not any(_normalize_label(segment.SegmentLabel) in KNOWN_LABELS for segment in seg.SegmentSequence):
            raise TrainingError(f"{seg_path} has none of the segment labels: {', '.join(KNOWN_LABELS)}.")
        patient = str(source.get("PatientID") or image_path.name)
        yield LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=assign_patient_split(patient),
            image_path=image_path,
            read_ground_truth=partial(_read_seg_file, seg_path),
        )


def _collect_referenced_uids(dataset: pydicom.Dataset) -> set[str]:
    return {element.value for element in dataset.iterall() if element.keyword == "ReferencedSOPInstanceUID"}


def _read_seg_file(path: Path) -> dict[str, GroundTruth]:
    masks = {_normalize_label(label): frame > 0 for label, frame in read_seg_frames(pydicom.dcmread(path)).items()}
    return _build_ground_truth({label: mask for label, mask in masks.items() if label in KNOWN_LABELS})


def read_seg_frames(seg: pydicom.Dataset) -> dict[str, Uint8Map]:
    """Return each segment's stored values, of shape (rows, columns), keyed by SegmentLabel.

    A segment without a frame is all zeros. highdicom's `get_pixels_by_source_instance` is not used, because it rejects
    a SEG whose DerivationImageSequence is shared or absent, or that has no DimensionIndexSequence.
    """
    labels_by_number = {segment.SegmentNumber: segment.SegmentLabel for segment in seg.SegmentSequence}
    frames_by_label = {label: np.zeros((seg.Rows, seg.Columns), np.uint8) for label in labels_by_number.values()}
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for frame_groups, frame in zip(seg.PerFrameFunctionalGroupsSequence, frames, strict=True):
        is_per_frame = "SegmentIdentificationSequence" in frame_groups
        groups = frame_groups if is_per_frame else seg.SharedFunctionalGroupsSequence[0]
        frames_by_label[labels_by_number[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber]] |= frame
    return frames_by_label


def _normalize_label(name: str) -> str:
    return name.lower().replace("_", " ").strip()


def _build_ground_truth(masks: dict[str, Mask]) -> dict[str, GroundTruth]:
    """Convert boolean masks. A missing vessel mask is derived from the artery and vein masks."""
    if ARTERY.label in masks and VEIN.label in masks:
        masks.setdefault(VESSEL, masks[ARTERY.label] | masks[VEIN.label])
    return {label: GroundTruth(encode_mask(mask) if mask.any() else None) for label, mask in masks.items()}
