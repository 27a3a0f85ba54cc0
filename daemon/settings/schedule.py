"""The [schedule] section."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field, model_validator
from tzlocal import get_localzone

from daemon.settings.base import SettingsSection


class ScheduleSettings(SettingsSection):
    """Methods take timezone-aware timestamps, and return them in UTC."""

    cron: str = "0 1 * * *"
    """When batches start, as a crontab expression."""
    timezone: ZoneInfo | None = None
    """An IANA time zone, such as `"Europe/London"`. If unset, the system's."""
    stop_at: time | None = None
    """The time of day at which a scheduled batch stops, such as `"07:30"`."""
    look_back_days: int = Field(7, ge=0, le=36500)
    """The first batch screens the studies of this many days. Later batches query their instances again."""

    @model_validator(mode="after")
    def _validate_cron(self) -> Self:
        try:
            self.get_next_fire_time(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            reason = str(error) or "It matches no date"
            raise ValueError(f'cron is not a crontab schedule, such as "0 1 * * *". {reason}') from error
        return self

    @property
    def effective_timezone(self) -> tzinfo:
        return self.timezone or get_localzone()

    def get_local_date(self, timestamp: datetime) -> date:
        return timestamp.astimezone(self.effective_timezone).date()

    def get_next_fire_time(self, timestamp: datetime) -> datetime:
        """Return the first fire time after `timestamp`.

        As in Debian's cron, a time that a DST transition skips fires after the transition, and a repeated time fires
        once.
        """
        local_times = CronSim(self.cron, timestamp.astimezone(self.effective_timezone))
        fire_times = (local_time.astimezone(UTC) for local_time in local_times)
        return next(fire_time for fire_time in fire_times if fire_time > timestamp)

    def get_previous_fire_time(self, timestamp: datetime) -> datetime:
        """Return the last fire time at or before `timestamp`."""
        start_time = (timestamp + timedelta(seconds=1)).astimezone(self.effective_timezone)
        fire_times = (local_time.astimezone(UTC) for local_time in CronSim(self.cron, start_time, reverse=True))
        return next(fire_time for fire_time in fire_times if fire_time <= timestamp)

    def get_next_deadline(self, timestamp: datetime) -> datetime | None:
        """Return the first occurrence of `stop_at` after `timestamp`, or None if `stop_at` is unset."""
        if self.stop_at is None:
            return None
        local_dates = (self.get_local_date(timestamp) + timedelta(days=offset) for offset in range(3))
        deadlines = (
            datetime.combine(local_date, self.stop_at, self.effective_timezone).astimezone(UTC)
            for local_date in local_dates
        )
        return next(deadline for deadline in deadlines if deadline > timestamp)

    def is_within_run_window(self, timestamp: datetime) -> bool:
        """Return whether `timestamp` is between a fire time and the deadline that follows it."""
        deadline = self.get_next_deadline(self.get_previous_fire_time(timestamp))
        return deadline is None or timestamp < deadline
