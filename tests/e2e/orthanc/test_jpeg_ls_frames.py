"""pydicom, highdicom and dciodvfy accept a JPEG-LS precision other than Bits Stored; DCMTK and Orthanc do not."""

import subprocess

import numpy as np
import pydicom
import requests
from dicomweb_client import DICOMwebClient

from storage.dicom.common import encode_dataset
from storage.dicom.seg_frames import Segment, encode_fractional_frames
from storage.dicom.segmentation import create_segmentation

MAX_LEVELS = (0, 1, 3, 20, 127, 255)


def create_maps(shape):
    rng = np.random.default_rng(0)
    return np.stack([rng.integers(0, max_level, shape, np.uint8, endpoint=True) for max_level in MAX_LEVELS])


def create_fractional_seg(photograph, maps):
    segments = [Segment(f"up to {max_level}", None, (1, 2, 3), is_anatomy=False) for max_level in MAX_LEVELS]
    frames = encode_fractional_frames(segments, maps, maps.shape[1:])
    return create_segmentation(photograph, frames, "test", 1, "bundle")


def test_fractional_frames_any_value_range_decoded_by_dcmdjpls(make_study, dicom_tools, tmp_path):
    maps = create_maps((131, 77))
    (tmp_path / "seg.dcm").write_bytes(encode_dataset(create_fractional_seg(make_study()[0], maps)))

    subprocess.run(["dcmdjpls", tmp_path / "seg.dcm", tmp_path / "decoded.dcm"], check=True)

    np.testing.assert_array_equal(pydicom.dcmread(tmp_path / "decoded.dcm").pixel_array, maps)


def test_fractional_frames_stored_in_orthanc_study_retrieved_by_default_wado_rs(make_study, start_dicomweb_orthanc):
    photograph = make_study()[0]
    maps = create_maps((photograph.Rows, photograph.Columns))
    seg = create_fractional_seg(photograph, maps)
    orthanc = start_dicomweb_orthanc()
    orthanc.upload_instances([photograph, seg])

    with requests.Session() as session:
        session.trust_env = False
        client = DICOMwebClient(f"http://127.0.0.1:{orthanc.http_port}/dicom-web", session)
        client.set_http_retry_params(retry=False)
        retrieved = {dataset.SOPInstanceUID: dataset for dataset in client.retrieve_study(photograph.StudyInstanceUID)}

    assert retrieved.keys() == {photograph.SOPInstanceUID, seg.SOPInstanceUID}
    assert not retrieved[seg.SOPInstanceUID].file_meta.TransferSyntaxUID.is_compressed
    np.testing.assert_array_equal(retrieved[seg.SOPInstanceUID].pixel_array, maps)
