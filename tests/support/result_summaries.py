"""Builds result summaries for tests that run no model."""

from storage.domain.result_summary import ResultSummary
from storage.domain.triage import TriageThresholds

DEFAULT_VALUES = {
    "status": "analysed",
    "gradable": True,
    "flagged": False,
    "reasons": (),
    "uncertainty": 0.2,
    "uncertainty_by_group": {"vessels": 0.2, "disc": 0.1, "lesions": 0.0},
    "referral_score": 0.1,
    "retinopathy": None,
    "scores": None,
    "fovea": {"x": 24, "y": 26},
    "disc": {"x": 50, "y": 24},
    "cup_to_disc": 0.42,
    "avr": None,
    "disc_diameter": 10,
    "macula_in_view": True,
    "predicted_laterality": None,
    "triage_flags": (),
    "measurements": {"cup_to_disc": {"value": 0.42, "low": 0.38, "high": 0.47}},
    "missing_measurements": {},
    "quality": {
        "brightness": 200,
        "saturated_fraction": 0,
        "contrast": 0.06,
        "vessel_length": 17,
        "texture_score": 0.03,
        "round_field": True,
    },
    "thresholds": TriageThresholds(0.5),
    "bundle_version": "test-bundle",
    "note": "Automated, not reviewed",
}


def create_result_summary(**overrides):
    """Create the summary of a gradable, unflagged photograph. `overrides` are keyed by attribute name."""
    assert overrides.keys() <= DEFAULT_VALUES.keys(), f"Unknown attributes: {overrides.keys() - DEFAULT_VALUES.keys()}"
    return ResultSummary.model_validate(DEFAULT_VALUES | overrides)
