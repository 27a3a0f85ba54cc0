"""The shipped bundle on scikit-image's retina photograph, whose landmark positions are known."""

from dataclasses import replace

import numpy as np
import pytest
import skimage.data

from daemon.analysis.analyzer import EncodedMaps, PhotographAnalyzer
from daemon.demo.synthetic_studies import blur_image, darken_image, encode_jpeg, load_retina_image
from daemon.settings.triage import TriageSettings
from daemon.triage.photograph_rules import triage_photograph
from daemon.triage.thresholds import resolve_thresholds
from monai_bundle.manifest import Bundle
from monai_bundle.transforms.geometry import Point, resize_image
from storage.domain.dicom_entities import Eye
from tests.support.unfamiliar_images import apply_aperture, simulate_wide_field


def get_reasons(analyzer, findings):
    thresholds = resolve_thresholds(analyzer.segmenter.bundle, TriageSettings())
    return [flag.reason for flag in triage_photograph(findings, Eye.LEFT, thresholds)]


def overexpose_image(pixels):
    return np.where(pixels.max(2, keepdims=True) > 20, pixels // 12 + np.uint8([220, 200, 190]), pixels)


def test_analysis_of_healthy_eye_is_measured_and_unflagged(analyzer, healthy_analysis):
    findings = healthy_analysis.findings
    assert findings.disc.centre.distance_to(Point(220, 645)) < 25
    assert findings.fovea.distance_to(Point(705, 700)) < 30
    assert findings.predicted_laterality == Eye.LEFT
    assert 0.5 < findings.measurements.get_value("avr") < 0.95
    assert 0.2 < findings.measurements.get_value("cup_to_disc") < 0.65
    assert get_reasons(analyzer, findings) == []


def test_analysis_of_painted_lesions_detects_and_flags_them(analyzer, healthy_analysis, diseased_analysis):
    healthy = healthy_analysis.findings
    diseased = diseased_analysis.findings
    assert get_reasons(analyzer, diseased)[0] == "findings"
    assert diseased.referral_score > healthy.referral_score + 0.3
    assert diseased.measurements.get_value("hard_exudate_count") >= 10
    assert diseased.measurements.get_value("haemorrhage_count") > healthy.measurements.get_value("haemorrhage_count")


def test_triage_with_confident_haemorrhage_and_low_score_flags_findings(analyzer, healthy_analysis):
    assert get_reasons(analyzer, replace(healthy_analysis.findings, has_confident_haemorrhage=True)) == ["findings"]


def test_analysis_of_healthy_eye_with_changed_aspect_ratio_is_unflagged(analyzer):
    analysis = analyzer.analyze_image(encode_jpeg(resize_image(load_retina_image(), (1400, 1080))))
    assert get_reasons(analyzer, analysis.findings) == []


@pytest.mark.parametrize(
    ("degrade_image", "expected_defect"),
    [(blur_image, "blurred"), (darken_image, "dark"), (overexpose_image, "washed out")],
)
def test_analysis_of_degraded_image_is_ungradable_and_more_uncertain(
    analyzer, healthy_analysis, degrade_image, expected_defect
):
    findings = analyzer.analyze_image(encode_jpeg(degrade_image(load_retina_image()))).findings
    assert expected_defect in findings.quality_defect
    assert get_reasons(analyzer, findings)[0] == "ungradable"
    assert findings.uncertainty_by_group["vessels"] > healthy_analysis.findings.uncertainty_by_group["vessels"]


@pytest.mark.usefixtures("diseased_analysis")
def test_analysis_after_other_images_is_identical(analyzer, healthy_analysis):
    repeated = analyzer.analyze_image(encode_jpeg(load_retina_image()))
    assert repeated.findings == healthy_analysis.findings
    assert repeated.mask_frames == healthy_analysis.mask_frames
    assert repeated.uncertainty_frames == healthy_analysis.uncertainty_frames


def test_analyze_image_without_maps_returns_the_same_findings_and_overlay(quick_bundle, small_jpegs):
    analyzer = PhotographAnalyzer.from_bundle(Bundle(quick_bundle))
    expected = analyzer.analyze_image(small_jpegs["R"])

    actual = analyzer.analyze_image(small_jpegs["R"], EncodedMaps.NONE)

    assert (actual.findings, actual.overlay_png) == (expected.findings, expected.overlay_png)
    assert (actual.mask_frames, actual.uncertainty_frames, actual.probability_frames) == (None, None, None)


def test_screening_of_other_subject_in_round_aperture_is_unfamiliar(analyzer, healthy_analysis):
    pixels = apply_aperture(skimage.data.chelsea())
    _, scores = analyzer.screener.screen_image(pixels, analyzer.segmenter.segment_image(pixels))
    assert (scores.is_unfamiliar, healthy_analysis.findings.scores.is_unfamiliar) == (True, False)


def test_analysis_of_simulated_wide_field_is_not_graded(analyzer):
    """The feature distance alone misses this image, as the model card's known failures say."""
    findings = analyzer.analyze_image(encode_jpeg(simulate_wide_field(load_retina_image()))).findings
    assert not findings.is_gradable
