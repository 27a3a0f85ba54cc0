"""The metrics that the endpoints and the run summary report. They are counts and durations, never identifiers."""

import shutil
from dataclasses import dataclass, replace
from datetime import datetime

from daemon.context import SiteContext
from storage.domain.statistics import PhotographCounts, QueueBacklog
from storage.domain.triage import SIGHT_THREATENING_URGENCY, Reason
from storage.repositories.batch_runs import find_last_success_time
from storage.repositories.review.alerts import count_unacknowledged_referrals
from storage.repositories.statistics import count_photographs_by_state, get_queue_backlog

MIN_URGENT_CASE_URGENCY = Reason.FINDINGS.create_flag("").urgency


@dataclass(frozen=True)
class MetricsSnapshot:
    photograph_counts: PhotographCounts
    queue: QueueBacklog
    urgent_queue: QueueBacklog
    sight_threatening_queue: QueueBacklog
    unacknowledged_referral_count: int
    overdue_seconds: float
    """Time since the schedule's first fire time after the last error-free batch run, or 0 if that is in the future."""
    disk_free_bytes: int
    disk_size_bytes: int


def collect_metrics(context: SiteContext, now: datetime, service_start_time: datetime) -> MetricsSnapshot:
    """Collect the metrics as of `now`. If no batch has ever run, one is first due after `service_start_time`."""
    disk_usage = shutil.disk_usage(context.settings.archive.path)
    with replace(context.store, clock=lambda: now).begin_read() as unit:
        due_time = context.settings.schedule.get_next_fire_time(find_last_success_time(unit) or service_start_time)
        return MetricsSnapshot(
            photograph_counts=count_photographs_by_state(unit),
            queue=get_queue_backlog(unit),
            urgent_queue=get_queue_backlog(unit, MIN_URGENT_CASE_URGENCY),
            sight_threatening_queue=get_queue_backlog(unit, SIGHT_THREATENING_URGENCY),
            unacknowledged_referral_count=count_unacknowledged_referrals(unit),
            overdue_seconds=max((now - due_time).total_seconds(), 0),
            disk_free_bytes=disk_usage.free,
            disk_size_bytes=disk_usage.total,
        )
