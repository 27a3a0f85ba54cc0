from datetime import UTC, datetime, timedelta

import pytest
from pydantic import ValidationError

from daemon.settings.schedule import ScheduleSettings


def list_fire_times(cron, start_date, fire_time_count):
    """Return the next fire times of a schedule in Europe/London, formatted in UTC."""
    schedule = ScheduleSettings(cron=cron, timezone="Europe/London")
    fire_time = datetime(*start_date, tzinfo=UTC)
    return [f"{(fire_time := schedule.get_next_fire_time(fire_time)):%a %d %H:%M}" for _ in range(fire_time_count)]


def test_next_fire_time_with_weekday_numbers_follows_crontab():
    assert list_fire_times("0 1 * * 0,1", (2027, 1, 1), 2) == ["Sun 03 01:00", "Mon 04 01:00"]
    assert list_fire_times("0 1 * * 7", (2027, 1, 1), 1) == ["Sun 03 01:00"]


def test_next_fire_time_across_dst_changes_fires_once_per_day():
    assert list_fire_times("30 1 * * *", (2027, 3, 27), 3) == ["Sat 27 01:30", "Sun 28 01:00", "Mon 29 00:30"]
    assert list_fire_times("30 1 * * *", (2027, 10, 30), 3) == ["Sat 30 00:30", "Sun 31 00:30", "Mon 01 01:30"]


@pytest.mark.parametrize("start_fields", [(2027, 3, 27, 12), (2027, 10, 30, 12)])
def test_previous_fire_time_across_dst_change_matches_next_fire_time(start_fields):
    schedule = ScheduleSettings(cron="30 1 * * *", timezone="Europe/London")
    start_time = datetime(*start_fields, tzinfo=UTC)

    fire_times = {schedule.get_previous_fire_time(start_time + timedelta(minutes=10 * step)) for step in range(144)}

    assert fire_times == {schedule.get_previous_fire_time(start_time), schedule.get_next_fire_time(start_time)}


@pytest.mark.parametrize("cron", ["nightly", "0 25 * * *", "0 1 31 2 *"])
def test_schedule_settings_with_invalid_cron_raises(cron):
    with pytest.raises(ValidationError, match="crontab"):
        ScheduleSettings(cron=cron)
