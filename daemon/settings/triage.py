"""The [triage] section."""

from pathlib import Path

import tomlkit
from pydantic import Field

from daemon.settings.base import Fraction, SettingsSection


class TriageSettings(SettingsSection):
    uncertainty: Fraction | None = None
    """The threshold for the model's uncertainty, from 0 to 1."""
    referral_score: Fraction | None = None
    """The threshold for the referral score, from 0 to 1."""
    cup_to_disc: Fraction | None = None
    """The threshold for the vertical cup-to-disc ratio, from 0 to 1."""
    sight_threatening: Fraction | None = None
    """The score from which a case is in the queue's highest tier, from 0 to 1."""
    glaucoma: Fraction | None = None
    """The threshold for the glaucoma score, from 0 to 1."""
    macular_degeneration: Fraction | None = None
    """The threshold for the macular degeneration score, from 0 to 1."""
    other_disease: Fraction | None = None
    """The threshold for the score of other diseases, from 0 to 1."""
    calibrated_bundle_version: str | None = Field(None, alias="calibrated_for")
    """The bundle version for which `fundusd calibrate` set `referral_score`. Other versions ignore that threshold."""
    calibrated_cameras: tuple[str, ...] = ()
    """The cameras that the calibration covers, each as Manufacturer, Manufacturer's Model Name and Station Name joined
    by spaces. Every case of another camera is queued."""


def format_calibration(calibration: TriageSettings) -> str:
    """Return the keys that are set in `calibration` as a TOML section."""
    return tomlkit.dumps({"triage": calibration.model_dump(mode="json", by_alias=True, exclude_unset=True)})


def write_calibration(settings_path: Path, calibration: TriageSettings) -> None:
    """Copy the keys that are set in `calibration` to a settings file, preserving its comments."""
    document = tomlkit.parse(settings_path.read_text(encoding="utf-8-sig"))
    document.setdefault("triage", {}).update(calibration.model_dump(mode="json", by_alias=True, exclude_unset=True))
    # Written in place, because replacing the file would change its owner and mode.
    settings_path.write_text(tomlkit.dumps(document), encoding="utf-8")
