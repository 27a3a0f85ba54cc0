import io

import highdicom
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from daemon.pacs.transcoding import transcode_payload
from storage.dicom.common import create_dataset, encode_dataset
from storage.dicom.seg_frames import Segment, encode_binary_frames, encode_fractional_frames, iterate_binary_masks
from storage.dicom.segmentation import create_segmentation
from tests.support.dicom import read_segments

SEGMENTS = [Segment(label, None, (1, 2, 3), is_anatomy=True) for label in "abc"]
SOURCE_HEADER = create_dataset(
    SOPClassUID=uid.VLPhotographicImageStorage, SOPInstanceUID="1.3", SeriesInstanceUID="1.2", StudyInstanceUID="1.1"
)


def write_seg_file(frames):
    return io.BytesIO(encode_dataset(create_segmentation(SOURCE_HEADER, frames, "test", 1, "bundle")))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(rows=st.integers(3, 20), columns=st.integers(3, 20))
def test_encode_binary_frames_any_shape_round_trips(rows, columns):
    masks = np.random.default_rng(0).random((3, rows, columns)) > 0.5
    decoded_masks = read_segments(write_seg_file(encode_binary_frames(SEGMENTS, masks, (rows, columns))))
    np.testing.assert_array_equal(list(decoded_masks.values()), masks)


def test_encode_fractional_frames_read_by_highdicom_scales_by_max_value():
    maps = np.random.default_rng(0).integers(0, 21, (3, 31, 17), np.uint8)
    seg = highdicom.seg.segread(write_seg_file(encode_fractional_frames(SEGMENTS, maps, (31, 17), max_value=20)))
    np.testing.assert_allclose(seg.get_pixels_by_source_instance(["1.3"])[0], np.moveaxis(maps, 0, 2) / 20, atol=1e-6)
    assert seg.get_source_image_uids() == [("1.1", "1.2", "1.3")]
    assert seg.SourceImageSequence[0].ReferencedSOPClassUID == uid.VLPhotographicImageStorage


def test_iterate_binary_masks_retrieved_as_rle_gives_same_masks():
    masks = np.random.default_rng(0).random((3, 9, 13)) > 0.5
    segmentation = create_segmentation(SOURCE_HEADER, encode_binary_frames(SEGMENTS, masks, (9, 13)), "a", 1, "b")
    content = encode_dataset(transcode_payload(segmentation, uid.RLELossless))
    np.testing.assert_equal(dict(iterate_binary_masks(content)), dict(zip("abc", masks, strict=True)))
    assert segmentation.SegmentationType == "BINARY"
