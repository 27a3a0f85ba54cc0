import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import uid
from spectral import envi

from daemon.demo.synthetic_studies import convert_to_greyscale, load_retina_image
from daemon.errors import NotAFundusError, UnreadableError
from daemon.ingest.decoding import decode_image
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.pixel_validation import validate_pixels
from daemon.ingest.source import read_source_file, validate_source
from storage.dicom.common import encode_dataset


@pytest.mark.parametrize(
    ("attributes", "expected_reason"),
    [
        ({"SOPClassUID": uid.SegmentationStorage}, "Segmentation Storage"),
        ({"SOPClassUID": uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage}, "Wide Field"),
        ({"Modality": "US"}, "modality"),
        ({"SamplesPerPixelUsed": 2}, "two colours"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "FA"]}, "angiogram"),
        ({"HorizontalFieldOfView": 200.0}, "wide-field"),
    ],
)
def test_validate_source_non_fundus_header_skips_with_reason(make_study, attributes, expected_reason):
    photograph = make_study()[0]
    photograph.update(attributes)
    with pytest.raises(NotAFundusError, match=expected_reason):
        validate_source(parse_dicom(encode_dataset(photograph)))


@pytest.mark.parametrize(
    ("transform", "expected_reason"),
    [(convert_to_greyscale, "grey"), (lambda pixels: pixels * np.uint8([0, 1, 0]), "red-free")],
)
def test_validate_pixels_non_colour_image_skips_with_reason(transform, expected_reason):
    with pytest.raises(NotAFundusError, match=expected_reason):
        validate_pixels(transform(load_retina_image()))


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(retained_fraction=st.floats(0, 0.95) | st.floats(0, 0.04))
def test_read_source_file_truncated_file_fails_and_is_not_skipped(make_study, tmp_path, retained_fraction):
    content = encode_dataset(make_study()[0])
    (tmp_path / "truncated").write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(UnreadableError):
        decode_image(read_source_file(tmp_path / "truncated").image)


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(offset=st.integers(132, 1400), value=st.integers(0, 255))
def test_validate_source_corrupt_header_decodes_or_raises_without_patient_name(make_study, offset, value):
    content = bytearray(encode_dataset(make_study()[0]))
    content[offset] = value
    try:
        assert decode_image(validate_source(parse_dicom(bytes(content))).image).shape == (471, 471, 3)
    except (NotAFundusError, UnreadableError) as error:
        assert "Patient1" not in str(error)


def test_decode_image_size_differs_from_header_raises(make_study):
    photograph = make_study()[0]
    photograph.Rows += 1
    with pytest.raises(UnreadableError, match="size differs"):
        decode_image(validate_source(photograph).image)


def test_validate_source_above_max_pixel_count_raises(make_study):
    photograph = make_study()[0]
    photograph.Rows = photograph.Columns = 10_001
    with pytest.raises(UnreadableError, match="100 megapixels"):
        validate_source(photograph)


def test_decode_image_png_header_above_max_pixel_count_raises():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\1IDAT"
    with pytest.raises(UnreadableError, match="100 megapixels"):
        decode_image(png)


def test_read_source_file_above_max_size_raises(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(500_000_001)
    with pytest.raises(UnreadableError, match="500 MB"):
        read_source_file(tmp_path / "large")


def test_decode_image_spectral_cube_raises_with_both_band_counts(tmp_path):
    cube = np.zeros((30, 30, 30), np.uint8)
    tifffile.imwrite(tmp_path / "pages.tif", cube, photometric="minisblack")
    tifffile.imwrite(tmp_path / "samples.tif", cube, photometric="minisblack", planarconfig="contig")
    envi.save_image(str(tmp_path / "cube.hdr"), cube)
    for file_name in ("pages.tif", "samples.tif", "cube.hdr"):
        with pytest.raises(UnreadableError, match=r"30 pages or bands.*3 bands"):
            decode_image((tmp_path / file_name).read_bytes())
