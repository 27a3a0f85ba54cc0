"""Client of systemd's notification protocol, sd_notify(3)."""

import logging
import os
import socket
import threading
from collections.abc import Callable

PINGS_PER_WATCHDOG_TIMEOUT = 4
DEFAULT_CHECK_INTERVAL_SECONDS = 60

logger = logging.getLogger(__name__)


def notify_systemd(*assignments: str) -> None:
    """Send `assignments`, such as "READY=1", to NOTIFY_SOCKET. Do nothing if that variable is unset."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto("\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address)


def run_watchdog_loop(is_stalled: Callable[[], bool], stop_event: threading.Event) -> None:
    """Ping the watchdog until `stop_event` is set. Pings stop while `is_stalled()`, so systemd restarts the service."""
    timeout_seconds = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6
    interval_seconds = timeout_seconds / PINGS_PER_WATCHDOG_TIMEOUT or DEFAULT_CHECK_INTERVAL_SECONDS
    while not stop_event.wait(interval_seconds):
        if is_stalled():
            logger.error("The batch has made no progress for longer than monitoring.stall_minutes.")
            notify_systemd("STATUS=The batch is stuck.")
        else:
            notify_systemd("WATCHDOG=1", "STATUS=Running.")
