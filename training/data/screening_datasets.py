"""Read the public datasets from many cameras that the classifiers and the segmentation branches learn from.

Copies of these differ in their directory layout. A dataset's files are therefore searched for by name, under every
subdirectory of the data directory whose name contains the dataset's, such as `odir` and `odir_labels`.
"""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from monai_bundle.array_types import RgbImage
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.sheets.reader import SheetColumn, SheetRow, read_sheet
from monai_bundle.sheets.values import parse_grade, parse_identifier, parse_number, parse_presence
from monai_bundle.structures import CUP, DISC, HAEMORRHAGE, HARD_EXUDATE, MICROANEURYSM, SOFT_EXUDATE, VESSEL
from training.data.diagnosis_labels import UNGRADED_RETINOPATHY, build_grade_labels, parse_odir_keywords
from training.data.image_files import read_mask_image
from training.data.labelled_image import GroundTruth, LabelledImage, Split, encode_mask

DDR_MASK_DIRECTORIES = {
    HARD_EXUDATE.label: "EX",
    SOFT_EXUDATE.label: "SE",
    HAEMORRHAGE.label: "HE",
    MICROANEURYSM.label: "MA",
}
DDR_SPLITS = {"train": Split.TRAINING, "valid": Split.VALIDATION, "test": Split.TEST}
EYEQ_REJECT = 2


class StereoImage(LabelledImage):
    """A side-by-side stereo pair, of which the left half is annotated."""

    def read_pixels(self) -> RgbImage:
        return _take_left_half(super().read_pixels())


def _take_left_half(pixels: RgbImage) -> RgbImage:
    return np.ascontiguousarray(pixels[:, : pixels.shape[1] // 2])


def _find_files(directory: Path, pattern: str) -> list[Path]:
    return sorted(directory.parent.glob(f"*{directory.name}*/**/{pattern}"))


def _read_rows(directory: Path, pattern: str, *column_names: str) -> list[SheetRow]:
    paths = _find_files(directory, pattern)
    if not paths:
        raise FileNotFoundError(f"no {pattern} is under {directory.parent / f'*{directory.name}*'}")
    return read_sheet(paths[0], [SheetColumn(name) for name in column_names])


def _assign_split(patient: str) -> Split:
    """Assign a split by a hash of the patient: 15% test, 8% validation and 77% training."""
    bucket = zlib.crc32(patient.encode()) % 100
    return Split.TEST if bucket < 15 else Split.VALIDATION if bucket < 23 else Split.TRAINING


def _read_binary_masks(paths: dict[str, Path], *, is_stereo: bool = False) -> dict[str, GroundTruth]:
    masks = {label: read_mask_image(path) for label, path in paths.items()}
    masks = {label: (_take_left_half(mask) if is_stereo else mask)[..., 0] for label, mask in masks.items()}
    return {label: GroundTruth(encode_mask(mask > 127) if mask.any() else None) for label, mask in masks.items()}


def _read_disc_and_cup(path: Path) -> dict[str, GroundTruth]:
    """Decode 1 as rim and 2 as cup. Where no cup is drawn, the cup is unknown."""
    classes = read_mask_image(path)[..., 0]
    masks = {DISC.label: classes > 0, CUP.label: classes == 2}
    return {label: GroundTruth(encode_mask(mask)) for label, mask in masks.items() if mask.any()}


def _read_odir(directory: Path) -> Iterator[LabelledImage]:
    paths = {path.name: path for path in _find_files(directory, "*.jpg")}
    keyword_columns = {"left": "Left-Diagnostic Keywords", "right": "Right-Diagnostic Keywords"}
    for row in _read_rows(directory, "full_df.csv", "ID", "filename", *keyword_columns.values()):
        file_name = row.cells["filename"]
        patient = parse_identifier(row.cells["ID"])
        laterality = "left" if "left" in file_name else "right"
        keywords = row.cells[keyword_columns[laterality]]
        labels = parse_odir_keywords(keywords)
        yield LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=_assign_split(patient),
            image_path=paths.get(file_name, directory / file_name),
            # Wet macular degeneration bleeds and leaks, so it is no negative example of lesions.
            healthy=labels[Diagnosis.MILD] is False and "wet" not in keywords and "maculopathy" not in keywords,
            laterality=laterality,
            diagnoses=labels,
        )


def _read_eyepacs(directory: Path) -> Iterator[LabelledImage]:
    grade_rows = _read_rows(directory, "trainLabels.csv", "image", "level")
    grades = {
        row.cells["image"]: grade for row in grade_rows if (grade := row.parse_cell("level", parse_grade)) is not None
    }
    quality_rows = _read_rows(directory.with_name("eyeq"), "Label_EyeQ_train.csv", "image", "quality")
    is_rejected = {
        Path(row.cells["image"]).stem: row.parse_cell("quality", parse_number) == EYEQ_REJECT for row in quality_rows
    }
    paths = {path.stem: path for path in reversed(_find_files(directory, "*.jpeg"))}
    for stem in sorted(paths.keys() & grades.keys()):
        patient, laterality = stem.split("_")
        yield LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=_assign_split(patient),
            image_path=paths[stem],
            healthy=grades[stem] == 0 and not is_rejected.get(stem),
            laterality=laterality,
            diagnoses=build_grade_labels(grades[stem]) | {Diagnosis.UNGRADABLE: is_rejected.get(stem)},
        )


def _read_rahim(directory: Path) -> Iterator[LabelledImage]:
    """Class 1 has no retinopathy, classes 2 to 9 are each grade without and with maculopathy, and 10 is advanced."""
    for path in _find_files(directory, "Patient*.jpg"):
        class_number = int(path.parent.name.split()[0])
        patient, _, laterality = path.stem.partition("_")
        yield LabelledImage(
            dataset=directory.name,
            patient=patient,
            split=_assign_split(patient),
            image_path=path,
            healthy=class_number == 1,
            laterality=laterality,
            diagnoses=build_grade_labels(min(class_number // 2, 4), has_oedema=class_number in (3, 5, 7, 9)),
        )


def _read_ddr(directory: Path) -> Iterator[LabelledImage]:
    rows = _read_rows(directory, "*ddr.csv", "image_id", "grade")
    # Not `parse_grade`: DDR's grade 5 is ungradable.
    grades = {Path(row.cells["image_id"]).name: int(row.parse_cell("grade", parse_number)) for row in rows}
    for path in _find_files(directory, "image/*.jpg"):
        mask_directory = next(path.parents[1].glob("*label"))
        mask_paths = {label: mask_directory / name / f"{path.stem}.tif" for label, name in DDR_MASK_DIRECTORIES.items()}
        grade = grades.get(path.stem, -1)
        yield LabelledImage(
            dataset=directory.name,
            patient=path.stem,
            split=DDR_SPLITS[path.parents[1].name],
            image_path=path,
            mask_paths=tuple(mask_paths.values()),
            read_ground_truth=partial(_read_binary_masks, mask_paths),
            diagnoses=build_grade_labels(grade) if grade in range(5) else UNGRADED_RETINOPATHY,
        )


def _read_fives(directory: Path) -> Iterator[LabelledImage]:
    """The last letter of a name is the diagnosis: macular degeneration (A), diabetic, glaucoma or normal."""
    other_diagnoses = (Diagnosis.OTHER_DISEASE, Diagnosis.MYOPIA, Diagnosis.CATARACT)
    for path in _find_files(directory, "Original/*.png"):
        letter = path.stem[-1]
        labels = (UNGRADED_RETINOPATHY if letter == "D" else build_grade_labels(0)) | {
            Diagnosis.GLAUCOMA: letter == "G",
            Diagnosis.MACULAR_DEGENERATION: letter == "A",
            Diagnosis.UNGRADABLE: None,
        }
        # Many of the glaucomatous eyes are also hazy or myopic.
        if letter in "NG":
            labels |= dict.fromkeys(other_diagnoses, False if letter == "N" else None)
        split = Split.TRAINING if _assign_split(path.stem) == Split.TRAINING else Split.VALIDATION
        mask_path = path.parent.with_name("Ground truth") / path.name
        yield LabelledImage(
            dataset=directory.name,
            patient=f"{path.parents[1].name} {path.stem}",
            split=Split.TEST if path.parents[1].name == "test" else split,
            image_path=path,
            mask_paths=(mask_path,),
            read_ground_truth=partial(_read_binary_masks, {VESSEL: mask_path}),
            healthy=letter == "N",
            diagnoses=labels,
        )


def _read_glaucoma_dataset(
    directory: Path, table_name: str, name_column: str, label_column: str
) -> Iterator[LabelledImage]:
    image_paths = {path.stem: path for path in _find_files(directory, "*.jpg")}
    mask_paths = {path.stem: path for path in _find_files(directory, "Masks/*.png")}
    for row in _read_rows(directory, table_name, name_column, label_column):
        stem = Path(row.cells[name_column]).stem
        mask_path = mask_paths.get(stem, directory / "Masks" / f"{stem}.png")
        yield LabelledImage(
            dataset=directory.name,
            patient=stem,
            split=_assign_split(stem),
            image_path=image_paths.get(stem, directory / row.cells[name_column]),
            mask_paths=(mask_path,),
            read_ground_truth=partial(_read_disc_and_cup, mask_path),
            diagnoses={Diagnosis.GLAUCOMA: row.parse_cell(label_column, parse_presence)},
        )


def _read_rim_one(directory: Path) -> Iterator[LabelledImage]:
    """The first letter of a name is normal, glaucoma or suspect. The masks are the mean of two experts."""
    for path in _find_files(directory, "Stereo Images/*.jpg"):
        patient, _, laterality = path.stem.rpartition("-")
        mask_paths = {
            label: path.parent.with_name("Average_masks") / f"{path.stem}-{name}-Avg.png"
            for label, name in ((DISC.label, "Disc"), (CUP.label, "Cup"))
        }
        yield StereoImage(
            dataset=directory.name,
            patient=patient,
            split=_assign_split(patient),
            image_path=path,
            mask_paths=tuple(mask_paths.values()),
            read_ground_truth=partial(_read_binary_masks, mask_paths, is_stereo=True),
            laterality=laterality,
            diagnoses={Diagnosis.GLAUCOMA: {"N": False, "G": True}.get(patient[0])},
        )


def _read_chase(directory: Path) -> Iterator[LabelledImage]:
    for path in _find_files(directory, "Image_??[LR].jpg"):
        (mask_path,) = _find_files(directory, f"{path.stem}_1stHO.png")
        read_masks = partial(_read_binary_masks, {VESSEL: mask_path})
        patient = path.stem[:-1]
        yield LabelledImage(directory.name, patient, _assign_split(patient), path, (mask_path,), read_masks)


def _read_stare(directory: Path) -> Iterator[LabelledImage]:
    """All of STARE is a test split, as a camera that the vessel branch has never seen."""
    for path in _find_files(directory, "im????.ppm"):
        (mask_path,) = _find_files(directory, f"{path.stem}.ah.p?m")
        read_masks = partial(_read_binary_masks, {VESSEL: mask_path})
        yield LabelledImage(directory.name, path.stem, Split.TEST, path, (mask_path,), read_masks)


SCREENING_DATASET_READERS: dict[str, Callable[[Path], Iterator[LabelledImage]]] = {
    "odir": _read_odir,
    "eyepacs": _read_eyepacs,
    "rahim": _read_rahim,
    "ddr": _read_ddr,
    "fives": _read_fives,
    "origa": partial(
        _read_glaucoma_dataset, table_name="OrigaList.csv", name_column="Filename", label_column="Glaucoma"
    ),
    "g1020": partial(
        _read_glaucoma_dataset, table_name="G1020.csv", name_column="imageID", label_column="binaryLabels"
    ),
    "rim_one": _read_rim_one,
    "chase": _read_chase,
    "stare": _read_stare,
}
