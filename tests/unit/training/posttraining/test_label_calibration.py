import pytest
import torch

from training.posttraining.label_calibration import LOGIT_BINS, fit_label_calibration, fit_lesion_calibrations

PIXEL_COUNTS = 1000 * torch.exp(-((LOGIT_BINS / 6) ** 2))


def test_fit_label_calibration_overconfident_logits_recovers_scale_and_bias():
    positive_counts = PIXEL_COUNTS * torch.sigmoid(0.5 * LOGIT_BINS - 1)
    calibration = fit_label_calibration(positive_counts, PIXEL_COUNTS - positive_counts)
    assert (calibration.scale, calibration.bias) == pytest.approx((0.5, -1), abs=0.01)
    assert 0.3 < calibration.threshold < 0.5


def test_fit_lesion_calibrations_rare_lesion_is_shrunk_and_image_threshold_is_capped():
    positive_counts = torch.stack([PIXEL_COUNTS * torch.sigmoid(0.5 * LOGIT_BINS + bias) for bias in (0, 0, -3)])
    histograms = torch.stack([positive_counts, PIXEL_COUNTS - positive_counts], 1)

    common, _, rare = fit_lesion_calibrations(histograms, [50, 50, 1], torch.tensor([2.0, 2, 30]))

    assert -0.3 < common.bias < 0
    assert -2 < rare.bias < -1
    assert common.image_threshold == pytest.approx(0.7, abs=0.03)
    assert rare.image_threshold == 0.9
