"""The time source, which tests replace."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

MAX_CLOCK_ADJUSTMENT = timedelta(minutes=1)
"""A larger step backwards is a correction of a wrong clock."""

type Clock = Callable[[], datetime]


def get_utc_now() -> datetime:
    return datetime.now(UTC)
