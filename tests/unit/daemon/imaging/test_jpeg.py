import io

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from pydicom.uid import JPEGLSLossless

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, load_retina_image
from daemon.errors import UnreadableError
from daemon.imaging.jpeg import render_photograph
from storage.domain.dicom_entities import Eye
from tests.support.review import create_test_study, create_uniform_photograph, decode_pixels, encode_full_chroma_jpeg


def test_render_photograph_with_baseline_jpeg_keeps_pixels_and_strips_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.ImageDescription] = "Secret^Name"
    pixels = cv2.resize(load_retina_image(), (2100, 1400))
    source_jpeg = encode_full_chroma_jpeg(pixels, exif=exif, comment="Secret^Name")

    image = render_photograph(create_ophthalmic_photograph(source_jpeg, create_test_study(), Eye.LEFT))

    assert b"Secret" not in image.full_jpeg and not Image.open(io.BytesIO(image.full_jpeg)).getexif()
    assert np.array_equal(decode_pixels(image.full_jpeg), decode_pixels(source_jpeg))
    assert (image.width, image.height, decode_pixels(image.preview_jpeg).shape) == (2100, 1400, (700, 1050, 3))


@pytest.mark.parametrize("use_jpeg_ls", [False, True])
def test_render_photograph_with_other_transfer_syntax_preserves_colours(use_jpeg_ls):
    pixels = np.ascontiguousarray(load_retina_image()[::6, ::6])
    photograph = create_ophthalmic_photograph(encode_full_chroma_jpeg(pixels), create_test_study(), Eye.LEFT)
    photograph.decompress(decoding_plugin="pillow")
    if use_jpeg_ls:
        photograph.compress(JPEGLSLossless)
    assert np.abs(decode_pixels(render_photograph(photograph).full_jpeg).astype(int) - pixels).mean() < 3


@pytest.mark.parametrize("jpeg_byte_count", [3, 100])
def test_render_photograph_with_truncated_jpeg_raises_unreadable_error(jpeg_byte_count):
    encapsulation_header_length = 20
    photograph = create_uniform_photograph(create_test_study(), Eye.LEFT)
    photograph.PixelData = photograph.PixelData[: encapsulation_header_length + jpeg_byte_count]
    with pytest.raises(UnreadableError, match="truncated or corrupt"):
        render_photograph(photograph)
