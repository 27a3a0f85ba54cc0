"""Resolves the triage thresholds from the bundle, the settings and the camera."""

from dataclasses import dataclass, replace

from daemon.settings.triage import TriageSettings
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.referral import ReferralClassifier
from monai_bundle.inference.screening import ScreeningConfig
from monai_bundle.manifest import Bundle
from storage.domain.triage import TriageThresholds


@dataclass(frozen=True)
class SiteThresholds:
    """A calibration applies only to the cameras on which it was measured. Every case of another camera is queued."""

    default: TriageThresholds
    calibrated_by_camera: dict[str, TriageThresholds]
    """By `normalize_camera_name`."""

    def get_for_camera(self, camera_name: str) -> TriageThresholds:
        return self.calibrated_by_camera.get(normalize_camera_name(camera_name), self.default)


def normalize_camera_name(camera_name: str) -> str:
    return " ".join(camera_name.casefold().split())


def resolve_site_thresholds(bundle: Bundle, triage_settings: TriageSettings) -> SiteThresholds:
    """Return the defaults for `bundle`, overridden by the values that are set in `triage_settings`."""
    overrides = triage_settings.model_dump(
        exclude_none=True, exclude={"calibrated_bundle_version", "calibrated_cameras"}
    )
    bundle_thresholds = _read_default_thresholds(bundle)
    thresholds = replace(bundle_thresholds, **overrides)
    if not triage_settings.calibrated_bundle_version:
        return SiteThresholds(thresholds, {})
    # Scores are not comparable between bundles or cameras, so a threshold fitted to another one could miss disease.
    is_current = triage_settings.calibrated_bundle_version == bundle.version
    camera_names = map(normalize_camera_name, triage_settings.calibrated_cameras if is_current else ())
    return SiteThresholds(
        default=replace(thresholds, referral_score=bundle_thresholds.referral_score),
        calibrated_by_camera=dict.fromkeys(camera_names, replace(thresholds, calibrated=True)),
    )


def resolve_thresholds(bundle: Bundle, triage_settings: TriageSettings, camera_name: str = "") -> TriageThresholds:
    """Return the thresholds for one camera. An empty `camera_name` is that of a photograph that names none."""
    return resolve_site_thresholds(bundle, triage_settings).get_for_camera(camera_name)


def _read_default_thresholds(bundle: Bundle) -> TriageThresholds:
    config = ScreeningConfig.from_bundle(bundle)
    if config is None:
        return TriageThresholds(ReferralClassifier.from_bundle(bundle).threshold)
    return TriageThresholds(
        referral_score=config.scores[Diagnosis.REFERABLE].threshold,
        sight_threatening=config.scores[Diagnosis.SIGHT_THREATENING].threshold,
        glaucoma=config.scores[Diagnosis.GLAUCOMA].threshold,
        macular_degeneration=config.scores[Diagnosis.MACULAR_DEGENERATION].threshold,
        other_disease=config.scores[Diagnosis.OTHER_DISEASE].threshold,
    )
