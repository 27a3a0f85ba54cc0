"""Clinical alerts and their notification channels."""

from enum import Enum, StrEnum, auto


class AlertKind(StrEnum):
    """The database stores the member names, and the webhook publishes the values."""

    URGENT_REFERRAL = "urgent_referral"
    """A verdict has the outcome URGENT. The alert is open until a reviewer acknowledges it."""
    TIER_ENTERED = "sight_threatening"
    """A case entered the sight-threatening tier. The alert is open while the case is in that tier."""
    TIER_OVERDUE = "sight_threatening_overdue"
    """A case in the sight-threatening tier passed its review deadline."""


class AlertChannel(Enum):
    MAIL = auto()
    WEBHOOK = auto()
