"""Read the public datasets in their own layouts, and assign each image to a split.

To add a dataset, write a reader and register it in PUBLIC_DATASET_READERS under its directory name.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from monai_bundle.diagnoses import Diagnosis
from monai_bundle.sheets.reader import SheetRow
from monai_bundle.sheets.values import is_missing, parse_grade, parse_identifier, parse_number
from monai_bundle.structures import (
    ARTERY,
    CUP,
    DISC,
    HAEMORRHAGE,
    HARD_EXUDATE,
    MICROANEURYSM,
    SOFT_EXUDATE,
    VEIN,
    VESSEL,
)
from monai_bundle.transforms.geometry import Point
from training.data.deduplication import find_duplicate_eyes
from training.data.diagnosis_labels import build_grade_labels
from training.data.image_files import list_image_paths, read_mask_image
from training.data.label_sheets import read_label_rows
from training.data.labelled_image import GroundTruth, LabelledImage, Split, assign_patient_split, encode_mask

IDRID_MASK_LOCATIONS = {
    HARD_EXUDATE.label: ("3. Hard Exudates", "EX"),
    SOFT_EXUDATE.label: ("4. Soft Exudates", "SE"),
    HAEMORRHAGE.label: ("2. Haemorrhages", "HE"),
    MICROANEURYSM.label: ("1. Microaneurysms", "MA"),
    DISC.label: ("5. Optic Disc", "OD"),
}
"""Each label's directory name and file name suffix."""
IDRID_PATIENT_ALIASES = {
    "IDRiD_397": "IDRiD_013",
    "IDRiD_391": "IDRiD_021",
    "IDRiD_333": "IDRiD_045",
    "IDRiD_279": "IDRiD_079",
}
"""Pairs of graded photographs that show the same eye, and so must be in the same split."""
DRISHTI_CONSENSUS_LEVEL = 160
"""Soft-map values above this were annotated by at least three of the four experts."""


def _assign_splits(image_directory: Path, published_split: str) -> Iterator[tuple[Path, Split]]:
    """Keep a published test split, and hold out every seventh image of a training split for validation."""
    for index, path in enumerate(list_image_paths(image_directory)):
        if published_split == "test":
            yield path, Split.TEST
        else:
            yield path, Split.VALIDATION if index % 7 == 2 else Split.TRAINING


def _parse_known_grade(text: str) -> int:
    if (grade := parse_grade(text)) is None:
        raise ValueError("an ungradable photograph cannot be used; remove its row")
    return grade


def _parse_oedema_risk(text: str) -> int:
    if (risk := parse_number(text)) not in (0, 1, 2):
        raise ValueError(f'"{text}" is not 0, 1 or 2')
    return int(risk)


def _parse_patient(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    return parse_identifier(text)


def _read_point(row: SheetRow, name: str) -> Point:
    return Point(*(row.parse_cell(f"{name}_{axis}", parse_number) for axis in "xy"))


def _read_vessel_masks(path: Path) -> dict[str, GroundTruth]:
    """Decode the colours: red is artery, blue is vein, green is both, and white is an unclassified vessel."""
    red, green, blue = np.moveaxis(read_mask_image(path) > 127, -1, 0)
    ignore_mask = encode_mask(red & green & blue)
    return {
        ARTERY.label: GroundTruth(encode_mask(red | green), ignore_mask),
        VEIN.label: GroundTruth(encode_mask(blue | green), ignore_mask),
        VESSEL: GroundTruth(encode_mask(red | green | blue)),
    }


def _read_vessel_dataset(directory: Path, healthy_suffixes: tuple[str, ...] = ()) -> Iterator[LabelledImage]:
    for published_split in ("training", "test"):
        for image_path, split in _assign_splits(directory / published_split / "images", published_split):
            mask_path = directory / published_split / "av" / f"{image_path.stem}.png"
            yield LabelledImage(
                dataset=directory.name,
                patient=image_path.stem,
                split=split,
                image_path=image_path,
                mask_paths=(mask_path,),
                read_ground_truth=partial(_read_vessel_masks, mask_path),
                healthy=image_path.stem.endswith(healthy_suffixes),
            )


def _read_idrid_masks(mask_paths: dict[str, Path]) -> dict[str, GroundTruth]:
    return {
        label: GroundTruth(encode_mask(read_mask_image(path)[..., 0] > 0) if path.exists() else None)
        for label, path in mask_paths.items()
    }


def _read_idrid(directory: Path) -> Iterator[LabelledImage]:
    for published_split, split_name in (("training", "a. Training Set"), ("test", "b. Testing Set")):
        image_directory = directory / "A. Segmentation" / "1. Original Images" / split_name
        mask_directory = directory / "A. Segmentation" / "2. All Segmentation Groundtruths" / split_name
        for image_path, split in _assign_splits(image_directory, published_split):
            mask_paths = {
                label: mask_directory / subdirectory / f"{image_path.stem}_{suffix}.tif"
                for label, (subdirectory, suffix) in IDRID_MASK_LOCATIONS.items()
            }
            yield LabelledImage(
                dataset=directory.name,
                patient=image_path.stem,
                split=split,
                image_path=image_path,
                # A missing lesion mask means that the lesion is absent. The disc mask is required.
                mask_paths=tuple(path for label, path in mask_paths.items() if label == DISC.label or path.exists()),
                read_ground_truth=partial(_read_idrid_masks, mask_paths),
            )


def _read_drishti_masks(disc_path: Path, cup_path: Path) -> dict[str, GroundTruth]:
    return {
        label: GroundTruth(encode_mask(read_mask_image(path)[..., 0] > DRISHTI_CONSENSUS_LEVEL))
        for label, path in ((DISC.label, disc_path), (CUP.label, cup_path))
    }


def _read_drishti(directory: Path) -> Iterator[LabelledImage]:
    for published_split in ("training", "test"):
        split_directory = directory / published_split
        for image_path, split in _assign_splits(split_directory / "images", published_split):
            disc_path = split_directory / "softmaps" / f"{image_path.stem}_ODsegSoftmap.png"
            cup_path = split_directory / "softmaps" / f"{image_path.stem}_cupsegSoftmap.png"
            yield LabelledImage(
                dataset=directory.name,
                patient=image_path.stem,
                split=split,
                image_path=image_path,
                mask_paths=(disc_path, cup_path),
                read_ground_truth=partial(_read_drishti_masks, disc_path, cup_path),
                cup_to_disc=float(np.loadtxt(split_directory / "cdr" / f"{image_path.stem}_cdrValues.txt").mean()),
            )


def _read_idrid_grading(directory: Path) -> Iterator[LabelledImage]:
    """Read IDRiD's graded images, except those that show an eye of its segmentation dataset, test eyes included."""
    label_columns = ("retinopathy_grade", "oedema_risk", "fovea_x", "fovea_y", "disc_x", "disc_y")
    rows_by_path = read_label_rows(directory, "image", label_columns)
    segmentation_paths = directory.with_name("idrid").glob("A. Segmentation/1. Original Images/*/[!.]*.jpg")
    duplicate_paths = find_duplicate_eyes(tuple(rows_by_path), tuple(segmentation_paths))
    for image_path, row in rows_by_path.items():
        if image_path in duplicate_paths:
            continue
        patient = IDRID_PATIENT_ALIASES.get(image_path.stem, image_path.stem)
        grade = row.parse_cell("retinopathy_grade", _parse_known_grade)
        oedema_risk = row.parse_cell("oedema_risk", _parse_oedema_risk)
        yield LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=assign_patient_split(patient),
            image_path=image_path,
            healthy=grade == 0 and oedema_risk == 0,
            # Risk 1 is an exudate outside the macula, which is referable but does not threaten sight.
            diagnoses=build_grade_labels(grade, has_oedema=oedema_risk == 2)
            | {Diagnosis.REFERABLE: grade >= 2 or oedema_risk > 0},
            has_exudates=oedema_risk > 0,
            fovea=_read_point(row, "fovea"),
            disc=_read_point(row, "disc"),
        )


def _read_deepdrid(directory: Path) -> Iterator[LabelledImage]:
    label_columns = ("patient_id", "left_eye_DR_Level", "right_eye_DR_Level")
    for image_path, row in read_label_rows(directory, "img_path", label_columns).items():
        laterality = "right" if is_missing(row.cells["left_eye_DR_Level"]) else "left"
        grade = row.parse_cell(f"{laterality}_eye_DR_Level", _parse_known_grade)
        patient = row.parse_cell("patient_id", _parse_patient)
        yield LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=assign_patient_split(patient),
            image_path=image_path,
            healthy=grade == 0,
            diagnoses=build_grade_labels(grade),
            laterality=laterality,
        )


PUBLIC_DATASET_READERS: dict[str, Callable[[Path], Iterator[LabelledImage]]] = {
    "rite": _read_vessel_dataset,
    "hrf": partial(_read_vessel_dataset, healthy_suffixes=("_h",)),
    "fundus_avseg": partial(_read_vessel_dataset, healthy_suffixes=("_N",)),
    "idrid": _read_idrid,
    "idrid_grading": _read_idrid_grading,
    "drishti_gs": _read_drishti,
    "deepdrid": _read_deepdrid,
}
