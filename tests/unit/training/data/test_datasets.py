import shutil
from datetime import date

import numpy as np
import pytest
from PIL import ExifTags, Image

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg
from storage.dicom.common import encode_dataset
from storage.dicom.seg_frames import Segment, encode_binary_frames
from storage.dicom.segmentation import create_segmentation
from storage.domain.dicom_entities import Eye
from tests.support.training import SITE_IMAGE_COUNT, TINY_RECIPE, draw_synthetic_eye, write_site_dataset
from training.data.datasets import load_dataset
from training.data.labelled_image import Split
from training.data.preparation import prepare_examples
from training.errors import TrainingError


@pytest.fixture
def data_directory(tmp_path):
    return write_site_dataset(tmp_path)


@pytest.mark.parametrize(
    ("corrupt_masks", "expected_message"),
    [
        (lambda masks: (masks / "vein/3_left.png").unlink(), "3_left.png has no mask"),
        (lambda masks: shutil.copy(masks / "vein/3_left.png", masks / "vein/3_lft.png"), "3_lft.png has no photograph"),
        (lambda masks: Image.new("L", (9, 9)).save(masks / "vein/3_left.png"), r"3_left.png is \(9, 9\) pixels"),
        (lambda masks: (masks / "vein").rename(masks / "vien"), "vien is not named for a label"),
    ],
)
def test_load_dataset_invalid_mask_raises_with_file_name(data_directory, corrupt_masks, expected_message):
    corrupt_masks(data_directory / "clinic/masks")
    with pytest.raises(TrainingError, match=expected_message):
        load_dataset(data_directory, "clinic")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1)])
def test_load_dataset_exif_rotated_photograph_matches_upright_mask(data_directory, suffix, orientation, quarter_turns):
    expected_pixels, _ = draw_synthetic_eye(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (data_directory / "clinic/images/0_left.png").unlink()
    stored_image = Image.fromarray(np.rot90(expected_pixels, quarter_turns))
    stored_image.save(data_directory / f"clinic/images/0_left.{suffix}", exif=exif)

    image = load_dataset(data_directory, "clinic")[0]

    assert np.abs(image.read_pixels().astype(int) - expected_pixels).mean() < 3


def test_load_dataset_dicom_with_seg_equals_images_with_masks(data_directory):
    expected_image = load_dataset(data_directory, "clinic")[0]
    expected_truth = expected_image.read_ground_truth()
    study = create_study(1, "Site", date(2026, 1, 1))
    photograph = create_ophthalmic_photograph(encode_jpeg(expected_image.read_pixels()), study, Eye.LEFT)
    segments = [Segment(label, None, (0, 0, 0), is_anatomy=True) for label in ("Artery", "Vein")]
    frames = encode_binary_frames(
        segments, (expected_truth[label].mask > 0 for label in ("artery", "vein")), (208, 224)
    )
    (data_directory / "export").mkdir()
    (data_directory / "export/1").write_bytes(encode_dataset(photograph))
    (data_directory / "export/2").write_bytes(
        encode_dataset(create_segmentation(photograph, frames, "masks", 1, "site"))
    )

    (image,) = load_dataset(data_directory, "export")

    assert np.abs(image.read_pixels().astype(int) - expected_image.read_pixels()).mean() < 3
    for label in ("artery", "vein", "vessel"):
        np.testing.assert_array_equal(image.read_ground_truth()[label].mask, expected_truth[label].mask)


def test_prepare_examples_site_dataset_excludes_only_test_split(data_directory):
    test_names = {image.name for image in load_dataset(data_directory, "clinic") if image.split == Split.TEST}
    prepared_names = {example.name for example in prepare_examples(TINY_RECIPE, data_directory)}
    assert test_names
    assert test_names.isdisjoint(prepared_names)
    assert len(test_names | prepared_names) == SITE_IMAGE_COUNT


def test_load_dataset_with_sheet_reads_grades_patients_and_partial_masks(data_directory):
    (data_directory / "clinic/masks/vein/1_left.png").unlink()
    rows = ["0_left;Smith;OS;Moderate;no;", "1_left.png;smith;R;0,0;;yes", "2_left;Jones;;ungradable;;", "3_left;;;0;;"]
    rows += [f"{index}_left" for index in range(4, SITE_IMAGE_COUNT)]
    (data_directory / "clinic/labels.csv").write_text("\n".join(["Image;Patient;Eye;Grade;Oedema;Glaucoma", *rows]))

    images = {image.image_path.stem: image for image in load_dataset(data_directory, "clinic")}

    first, second, ungradable, healthy = (images[f"{index}_left"] for index in range(4))
    assert (first.patient, first.split) == (second.patient, second.split)
    assert (first.referable, first.laterality, first.healthy) == (True, "L", False)
    assert (second.referable, second.diagnoses["glaucoma"], second.healthy) == (False, True, False)
    assert second.read_ground_truth().keys() == {"artery"}
    assert (ungradable.diagnoses, ungradable.healthy) == ({}, False)
    assert (healthy.patient, healthy.healthy) == ("3", True)


def test_load_dataset_image_without_sheet_row_raises(data_directory):
    (data_directory / "clinic/labels.csv").write_text("image,grade\n0_left,1")
    with pytest.raises(TrainingError, match=r"10_left\.png has no row"):
        load_dataset(data_directory, "clinic")


def test_load_dataset_without_test_directory_holds_out_training_patients(data_directory):
    expected_names = {
        image.image_path.name for image in load_dataset(data_directory, "clinic") if image.split == "test"
    }
    for split in ("training", "validation"):
        shutil.copytree(data_directory / "clinic", data_directory / "given" / split)

    images = load_dataset(data_directory, "given")

    assert {image.image_path.name for image in images if image.split == Split.TEST} == expected_names
    assert sum(image.split == Split.VALIDATION for image in images) == SITE_IMAGE_COUNT
