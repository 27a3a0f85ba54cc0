import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from monai_bundle.decoding.files import decode_file
from monai_bundle.errors import ImageDecodingError
from tests.support.encodings import RETINA

TWELVE_BIT_SAMPLES = RETINA.astype(np.uint16) << 4


def encode_with_pillow(image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(RETINA).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, photometric="rgb", **options)
    return buffer.getvalue()


ENCODERS = {
    "planar 12-in-16-bit TIFF": lambda: encode_tiff(np.moveaxis(TWELVE_BIT_SAMPLES, 2, 0), planarconfig="separate"),
    "planar 8-bit TIFF": lambda: encode_tiff(np.moveaxis(RETINA, 2, 0), planarconfig="separate"),
    "big-endian LZW TIFF": lambda: encode_tiff(TWELVE_BIT_SAMPLES, byteorder=">", compression="lzw"),
    "rotated 16-bit TIFF": lambda: encode_tiff(np.rot90(TWELVE_BIT_SAMPLES), extratags=[(274, "H", 1, 6)]),
    "16-bit PNG with alpha": lambda: imagecodecs.png_encode(
        np.dstack([TWELVE_BIT_SAMPLES, np.full(RETINA.shape[:2], 65535, np.uint16)])
    ),
    "BMP": lambda: encode_with_pillow("BMP"),
    "WebP": lambda: encode_with_pillow("WEBP", lossless=True),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_decode_file_lossless_format_returns_identical_pixels(name):
    np.testing.assert_array_equal(decode_file(ENCODERS[name]()), RETINA)


@pytest.mark.parametrize("name", ENCODERS)
def test_decode_file_truncated_raises(name):
    content = ENCODERS[name]()
    with pytest.raises(ImageDecodingError, match="corrupt"):
        decode_file(content[: len(content) * 85 // 100])


@pytest.mark.parametrize(("outlier_value", "outlier_rows"), [(65535, 10), (60000, 1)])
def test_decode_file_12_bit_png_with_outliers_retains_brightness(outlier_value, outlier_rows):
    samples, expected_pixels = TWELVE_BIT_SAMPLES.copy(), RETINA.copy()
    samples[:outlier_rows, :20], expected_pixels[:outlier_rows, :20] = outlier_value, 255
    np.testing.assert_array_equal(decode_file(imagecodecs.png_encode(samples)), expected_pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_file_jpeg_with_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_with_pillow("JPEG", exif=exif)
    np.testing.assert_array_equal(decode_file(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("suffix", [b"", b"\xff\xd9"])
def test_decode_file_truncated_jpeg_raises(options, suffix):
    content = encode_with_pillow("JPEG", **options)
    with pytest.raises(ImageDecodingError, match="truncated"):
        decode_file(content[: len(content) * 85 // 100] + suffix)


def test_decode_file_png_with_fewer_rows_than_its_header_raises():
    content = encode_with_pillow("PNG")
    header = content[12:20] + struct.pack(">I", RETINA.shape[0] + 40) + content[24:29]
    with pytest.raises(ImageDecodingError, match="truncated"):
        decode_file(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize("color_count", [16, 256])
def test_decode_file_palette_png_with_transparent_entry_shows_it_as_black(color_count):
    image = Image.fromarray(RETINA).quantize(color_count)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", transparency=3)
    expected_pixels = np.where(np.atleast_3d(image) == 3, 0, image.convert("RGB"))
    np.testing.assert_array_equal(decode_file(buffer.getvalue()), expected_pixels)


def test_decode_file_other_format_is_reported_as_unsupported():
    with pytest.raises(ImageDecodingError, match="unsupported"):
        decode_file(encode_with_pillow("PCX"))
