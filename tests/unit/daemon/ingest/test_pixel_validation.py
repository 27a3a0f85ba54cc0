import cv2
import numpy as np
import pytest
from PIL import Image

from daemon.errors import UnreadableError
from daemon.ingest.pixel_validation import validate_pixels
from monai_bundle.transforms.field_of_view import count_round_fields
from tests.support.encodings import RETINA

ROWS, COLUMNS, _ = RETINA.shape


def add_second_field(scale, overlap_fraction):
    second_field = cv2.resize(RETINA, None, fx=scale, fy=scale)
    left = int(COLUMNS * (1 - overlap_fraction))
    canvas = np.zeros((ROWS, left + second_field.shape[1], 3), np.uint8)
    canvas[: len(second_field), left:] = second_field
    canvas[:, :COLUMNS] = np.maximum(canvas[:, :COLUMNS], RETINA)
    return canvas


@pytest.mark.parametrize(("scale", "overlap_fraction"), [(1, -0.1), (1, 0), (1, 0.2), (0.9, 0), (0.4, 0)])
@pytest.mark.parametrize("is_vertical", [False, True])
def test_validate_pixels_two_fields_fail_with_count(scale, overlap_fraction, is_vertical):
    pixels = add_second_field(scale, overlap_fraction)
    with pytest.raises(UnreadableError, match="shows 2 fields"):
        validate_pixels(pixels.swapaxes(0, 1) if is_vertical else pixels)


def test_count_round_fields_grid_on_white_counts_each():
    pixels = np.tile(np.where(RETINA.max(axis=2, keepdims=True) < 10, np.uint8(255), RETINA), (2, 2, 1))
    assert count_round_fields(pixels) == 4


def test_count_round_fields_one_field_with_shadow_or_label_counts_at_most_one():
    shadowed, labelled = RETINA.copy(), np.pad(RETINA, ((0, 0), (0, 120), (0, 0)))
    shadowed[:, COLUMNS * 2 // 5 : COLUMNS * 3 // 5] = 0
    labelled[10:40, -110:-10] = 255
    assert count_round_fields(shadowed) <= 1
    assert count_round_fields(labelled) == 1


@pytest.mark.parametrize(
    ("pixels", "expected_message"),
    [(RETINA[..., ::-1], "swapped"), (RETINA[..., [1, 0, 2]] * np.uint8([1, 1, 0]), "wide-field")],
)
def test_validate_pixels_fundus_in_other_colours_fails_with_cause(pixels, expected_message):
    with pytest.raises(UnreadableError, match=expected_message):
        validate_pixels(pixels)


def test_validate_pixels_palette_image_fails_and_dark_photograph_is_accepted():
    with pytest.raises(UnreadableError, match="palette of at most 256 colours"):
        validate_pixels(np.asarray(Image.fromarray(RETINA).quantize().convert("RGB")))
    validate_pixels(cv2.GaussianBlur(RETINA // 5, (0, 0), 8))
