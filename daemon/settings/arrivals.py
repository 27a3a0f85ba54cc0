"""The [arrivals] section."""

from datetime import datetime, time
from typing import Literal, get_args

from pydantic import Field, field_validator

from daemon.settings.base import SettingsSection

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]


class ArrivalSettings(SettingsSection):
    enabled: bool = True
    """`false` leaves pushed photographs for the next batch, disables polling, and saves one worker's memory."""
    poll_seconds: float | None = Field(None, ge=2, le=3600)
    """The interval at which each PACS is queried for today's studies in clinic hours. If unset, there is no polling."""
    clinic_start: time = time(8)
    """The time of day at which polling starts, in `schedule.timezone`."""
    clinic_end: time = time(18)
    """The time of day at which polling ends. If it equals `clinic_start`, polling runs all day."""
    clinic_days: tuple[Weekday, ...] = ("mon", "tue", "wed", "thu", "fri")
    """The days on which polling runs."""

    @field_validator("clinic_start", "clinic_end")
    @classmethod
    def _reject_offset(cls, value: time) -> time:
        if value.tzinfo:
            raise ValueError('give a local time without an offset, such as "08:00"')
        return value

    def is_clinic_open(self, local_time: datetime) -> bool:
        has_started = local_time.time() >= self.clinic_start
        has_ended = local_time.time() >= self.clinic_end
        spans_midnight = self.clinic_end <= self.clinic_start
        is_open = (has_started or not has_ended) if spans_midnight else (has_started and not has_ended)
        return is_open and get_args(Weekday)[local_time.weekday()] in self.clinic_days
