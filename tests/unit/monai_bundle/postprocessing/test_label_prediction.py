import cv2
import numpy as np
import pytest

from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.transforms.geometry import CropTransform


@pytest.mark.parametrize(("top", "left", "height", "width"), [(0, 0, 47, 91), (5, 11, 251, 503), (3, 0, 97, 193)])
def test_compute_source_mask_at_odd_size_and_offset_matches_exact_interpolation(top, left, height, width):
    crop = CropTransform(top, left, height, width, (96, 192))
    rng = np.random.default_rng(0)
    decision_map, region_mask = (rng.random((2, *crop.shape)) < 0.15).astype(np.uint8) * 255
    prediction = LabelPrediction(crop, decision_map, decision_map, decision_map, 0.1, decision_map, region_mask)
    source_shape = (top + height + 2, left + width + 7)

    mask = prediction.compute_source_mask(source_shape)

    interpolation = cv2.INTER_LINEAR if width > 192 else cv2.INTER_AREA
    decision, region = (
        crop.pad_to_source(cv2.resize(np.float32(levels), (width, height), interpolation=interpolation), source_shape)
        for levels in (decision_map, region_mask)
    )
    margin = np.minimum(decision - 25.5, region - 127.5)
    assert mask[margin > 1].all()
    assert not mask[margin < -1].any()
    assert mask.any()
    assert np.array_equal(prediction.compute_crop_mask(), mask[crop.source_slices])
