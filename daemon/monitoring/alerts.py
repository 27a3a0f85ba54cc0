"""Notifies clinicians of urgent referrals and of the sight-threatening tier, without patient identifiers.

Delivery is at least once: an alert is marked as sent only after the channel has accepted it.
"""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import override

from daemon.context import SiteContext
from daemon.monitoring.notifications import send_notification
from daemon.monitoring.run_summary import RunSummary
from daemon.settings.monitoring import MonitoringSettings
from storage.domain.alerts import AlertChannel, AlertKind
from storage.errors import StorageError
from storage.repositories.review import alerts

POLL_INTERVAL_SECONDS = 1
RETRY_DELAY = timedelta(minutes=1)
MAX_ALERTS_PER_NOTIFICATION = 100
DESCRIPTION_BY_KIND = {
    AlertKind.URGENT_REFERRAL: "Urgent referrals to acknowledge",
    AlertKind.TIER_OVERDUE: "Cases of suspected sight-threatening disease that are past their review deadline",
    AlertKind.TIER_ENTERED: "New cases of suspected sight-threatening disease to review",
}

logger = logging.getLogger(__name__)


class AlertSummary(RunSummary):
    """Has the fields of a run summary, so that one webhook receiver can handle both."""

    @property
    @override
    def title(self) -> str:
        return f"fundusd on {self.host}: urgent clinical action is needed"


class AlertDispatcher:
    def __init__(self, context: SiteContext) -> None:
        self._context = context
        self._settings_by_channel = _split_by_channel(context.settings.monitoring)
        self._retry_time_by_channel = dict.fromkeys(self._settings_by_channel, context.clock())

    def dispatch_alerts(self) -> None:
        """Create the due tier alerts, and send all unsent alerts. A channel that fails is retried after RETRY_DELAY."""
        self._create_tier_alerts()
        for channel, retry_time in self._retry_time_by_channel.items():
            if self._context.clock() >= retry_time:
                self._send_alerts(channel)

    def _create_tier_alerts(self) -> None:
        review_time = self._context.settings.follow_up_policy.sight_threatening_review_time
        with self._context.store.begin_read() as unit:
            if not alerts.list_missing_tier_alerts(unit, review_time):
                return
        with self._context.store.begin_write() as unit:
            for case_id, kind in alerts.list_missing_tier_alerts(unit, review_time):
                alerts.create_alert(unit, case_id, kind)

    def _send_alerts(self, channel: AlertChannel) -> None:
        with self._context.store.begin_read() as unit:
            unsent_alerts = alerts.list_unsent_alerts(unit, channel)[:MAX_ALERTS_PER_NOTIFICATION]
        if not unsent_alerts:
            return
        # Set first, so that a failure to record the delivery cannot repeat the notification every second.
        self._retry_time_by_channel[channel] = self._context.clock() + RETRY_DELAY
        if errors := send_notification(_build_summary(unsent_alerts), self._settings_by_channel[channel], "alert"):
            logger.error("%s", *errors)
            return
        with self._context.store.begin_write() as unit:
            alerts.mark_alerts_sent(unit, [alert.id for alert in unsent_alerts], channel)
        self._retry_time_by_channel[channel] = self._context.clock()


@contextmanager
def run_alert_dispatcher(context: SiteContext) -> Iterator[None]:
    """Dispatch alerts on a dedicated thread, so that a batch run or a slow PACS cannot delay them."""
    dispatcher = AlertDispatcher(context)
    stop_event = threading.Event()

    def dispatch_until_stopped() -> None:
        delay_seconds: float = 0
        while not stop_event.wait(delay_seconds):
            delay_seconds = RETRY_DELAY.total_seconds()
            try:
                dispatcher.dispatch_alerts()
                delay_seconds = POLL_INTERVAL_SECONDS
            except StorageError as error:
                logger.error("%s", error)
            except Exception:
                logger.exception("Alert dispatch failed, and will be retried.")

    thread = threading.Thread(target=dispatch_until_stopped, name="alerts")
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _split_by_channel(settings: MonitoringSettings) -> dict[AlertChannel, MonitoringSettings]:
    """Return, for each configured channel, settings that contain only that channel."""
    settings_by_channel = {}
    if mail := settings.mail:
        alert_mail = mail.model_copy(update={"to": mail.urgent_to or mail.to})
        settings_by_channel[AlertChannel.MAIL] = settings.model_copy(update={"mail": alert_mail, "webhook": None})
    if settings.webhook:
        settings_by_channel[AlertChannel.WEBHOOK] = settings.model_copy(update={"mail": None})
    return settings_by_channel


def _build_summary(unsent_alerts: Sequence[alerts.UnsentAlert]) -> AlertSummary:
    counts = {kind.value: sum(alert.kind == kind for alert in unsent_alerts) for kind in AlertKind}
    paths = dict.fromkeys(
        "/urgent" if alert.kind == AlertKind.URGENT_REFERRAL else f"/cases/{alert.case_id}" for alert in unsent_alerts
    )
    return AlertSummary(
        host=socket.gethostname(),
        warnings=[f"{text}: {counts[kind]}." for kind, text in DESCRIPTION_BY_KIND.items() if counts[kind]],
        lines=[f"On the review site, open {', '.join(paths)}"],
        counts=counts,
    )
