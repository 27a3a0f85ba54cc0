import struct
import tracemalloc
import zlib

import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from daemon.demo.synthetic_studies import encode_jpeg
from daemon.errors import UnreadableError
from daemon.imaging.jpeg import render_photograph
from daemon.ingest import parsing
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.source import validate_source
from storage.dicom.common import encode_dataset
from tests.support.encodings import RETINA, create_photograph
from tests.support.fake_pipeline import build_fake_result


def encode_with_raw_element(keyword, vr, value):
    """Return a photograph with an element that pydicom writes without converting it."""
    dataset = parse_dicom(encode_dataset(create_photograph([encode_jpeg(RETINA)])))
    dataset._dict[Tag(keyword)] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
    return encode_dataset(dataset)


def encode_deflated_file(chunks):
    syntax = uid.DeflatedExplicitVRLittleEndian.encode()
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    body = b"".join(map(compressor.compress, chunks)) + compressor.flush()
    return bytes(128) + b"DICM" + struct.pack("<HH2sH", 2, 0x10, b"UI", len(syntax)) + syntax + body


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("keyword", "vr", "value"),
    [
        ("PatientWeight", "DS", b"70,5"),
        ("InstanceNumber", "IS", b"inf "),
        ("IntraOcularPressure", "FL", b"\1\2\3\4\5\6"),
        ("HorizontalFieldOfView", "LO", b"45 deg"),
        ("LossyImageCompressionRatio", "DS", b"10:1"),
        ("PixelSpacing", "DS", b"0,01\\0,01 "),
        ("ImageType", "US", b"\1\0"),
        ("StudyDescription", "FD", bytes(8)),
        ("AnatomicRegionSequence", "LO", b"Retina"),
        ("OtherPatientIDsSequence", "SQ", b"\xfe\xff\x00\xe0\x0b\0\0\0\x28\0\x10\0US\x03\0abc"),
        ("RequestAttributesSequence", "SQ", b"junk"),
    ],
)
def test_parse_dicom_malformed_inessential_attribute_still_gives_result(keyword, vr, value):
    dataset = parse_dicom(encode_with_raw_element(keyword, vr, value))

    assert dataset.PatientID == "DEMO-001"
    assert build_fake_result(validate_source(dataset)).summary.gradable
    assert render_photograph(dataset).height == RETINA.shape[0]


@pytest.mark.parametrize("keyword", ["PatientID", "ImageLaterality"])
def test_parse_dicom_malformed_essential_attribute_raises_with_its_keyword(keyword):
    with pytest.raises(UnreadableError, match=f"{keyword} is malformed"):
        parse_dicom(encode_with_raw_element(keyword, "FD", b"abcdef"))


def test_parse_dicom_deflated_above_limit_raises_without_inflating_it(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_FILE_BYTES", 50_000_000)
    content = encode_deflated_file([bytes(10**6)] * 100)
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError, match=r"inflated.* 50 MB"):
            parse_dicom(content)
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def test_parse_dicom_above_element_limit_raises(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_READ_COUNT", 2000)
    with pytest.raises(UnreadableError, match="1,000 elements"):
        parse_dicom(encode_deflated_file([b"\x09\0\x10\x10LO\2\0ab" * 2000]))
