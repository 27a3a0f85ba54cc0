from dataclasses import replace

from daemon.settings.triage import TriageSettings
from daemon.triage.thresholds import resolve_thresholds
from monai_bundle.inference.screening import ScreeningConfig
from monai_bundle.manifest import Bundle


def test_thresholds_calibrated_for_this_bundle_are_used():
    bundle = Bundle()
    settings = TriageSettings(referral_score=0.99, calibrated_for=bundle.version, calibrated_cameras=["Acme One"])
    assert resolve_thresholds(bundle, settings, "ACME  one") == replace(
        resolve_thresholds(bundle, TriageSettings()), referral_score=0.99, calibrated=True
    )


def test_thresholds_calibrated_for_another_bundle_revert_only_referral_score():
    bundle = Bundle()
    settings = TriageSettings(referral_score=0.99, cup_to_disc=0.6, calibrated_for="another", calibrated_cameras=[""])
    defaults = resolve_thresholds(bundle, TriageSettings())
    assert defaults.referral_score == ScreeningConfig.from_bundle(bundle).scores["referable"].threshold
    assert resolve_thresholds(bundle, settings) == replace(defaults, cup_to_disc=0.6, calibrated=False)


def test_thresholds_for_uncovered_camera_are_bundle_defaults():
    bundle = Bundle()
    settings = TriageSettings(referral_score=0.99, calibrated_for=bundle.version, calibrated_cameras=["Acme One"])
    for camera_name in ("Acme Two", ""):
        assert resolve_thresholds(bundle, settings, camera_name) == resolve_thresholds(bundle, TriageSettings())
