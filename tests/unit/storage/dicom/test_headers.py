import io

import pydicom
import pytest
from pydicom import FileMetaDataset, uid

from storage.dicom.common import UTF8_CHARACTER_SET, create_dataset, encode_dataset
from storage.dicom.headers import MAX_INFLATED_HEADER_BYTES, read_header


@pytest.mark.parametrize("transfer_syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("text_length", [2, MAX_INFLATED_HEADER_BYTES])
def test_read_header_of_any_size_matches_pydicom(transfer_syntax, text_length):
    dataset = create_dataset(
        SpecificCharacterSet=UTF8_CHARACTER_SET,
        SOPClassUID=uid.SegmentationStorage,
        SOPInstanceUID="1.2",
        PatientName="山田^Zoë",
        TextValue="x" * text_length,
        SegmentSequence=[create_dataset(SegmentLabel="véin")],
    )
    dataset.add_new("PixelData", "OB", bytes(2 * MAX_INFLATED_HEADER_BYTES))
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    content = encode_dataset(dataset)

    header = read_header(content)

    expected = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True)
    assert (list(header), list(header.file_meta)) == (list(expected), list(expected.file_meta))
    assert (header.PatientName, header.SegmentSequence[0].SegmentLabel) == ("山田^Zoë", "véin")
