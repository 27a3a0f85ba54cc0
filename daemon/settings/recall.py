"""The [recall] section."""

from pydantic import Field

from daemon.settings.base import SettingsSection


class RecallSettings(SettingsSection):
    routine_months: int = Field(12, ge=1, le=60)
    """The interval from a study to routine rescreening, unless its verdict sets one."""
    early_months: int = Field(6, ge=1, le=60)
    """The interval from a study to early rescreening, unless its verdict sets one."""
    retake_days: int = Field(28, ge=0, le=365)
    """The time from a verdict within which ungradable photographs are repeated."""
    referral_days: int = Field(91, ge=0, le=365)
    """The time from a verdict within which a referred patient is seen."""
    urgent_days: int = Field(14, ge=0, le=365)
    """The time from a verdict within which an urgently referred patient is seen."""
    review_days: int = Field(21, ge=1, le=365)
    """How long a case without signs of retinopathy may wait for review."""
