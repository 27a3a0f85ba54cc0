"""Logging configuration that excludes patient identifiers. FUNDUSD_LOG selects the format: text, json or journal."""

import json
import logging
import os
import sys
import threading
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any, override

SYSLOG_PRIORITY_BY_LEVEL = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}
SYSLOG_INFO_PRIORITY = 6
SILENCED_LIBRARIES = ("pydicom", "pynetdicom", "highdicom", "dicomweb_client", "urllib3")
"""Their log records and warnings quote DICOM attribute values or URLs."""


class _StderrHandler(logging.Handler):
    """Resolve sys.stderr for each record, because a progress bar replaces it while it is displayed."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _TextFormatter(logging.Formatter):
    @override
    def formatException(self, ei: Any) -> str:
        """Format the traceback and the exception type. The message is omitted: it may quote a DICOM header."""
        exception_type, _, exception_traceback = ei
        return "".join(traceback.format_tb(exception_traceback)) + (exception_type.__name__ if exception_type else "")


class _JsonFormatter(_TextFormatter):
    """Format each record as one JSON object, including the keys passed in `extra={"fields": {...}}`."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


class _JournalFormatter(_JsonFormatter):
    """Prefix the syslog priority, which journald strips and `journalctl --priority` filters on."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        return f"<{SYSLOG_PRIORITY_BY_LEVEL.get(record.levelno, SYSLOG_INFO_PRIORITY)}>{super().format(record)}"


def _log_thread_exception(hook_arguments: threading.ExceptHookArgs) -> None:
    logging.critical("A thread terminated with an unhandled exception.", exc_info=hook_arguments.exc_value)


def configure_logging() -> None:
    formatter_classes = {"json": _JsonFormatter, "journal": _JournalFormatter}
    formatter_class = formatter_classes.get(os.environ.get("FUNDUSD_LOG", ""), _TextFormatter)
    handler = _StderrHandler()
    handler.setFormatter(formatter_class("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    threading.excepthook = _log_thread_exception
    for package in ("daemon", "storage", "monai_bundle"):
        logging.getLogger(package).setLevel(logging.INFO)
    # APScheduler logs a warning for every job execution that it skips while a batch is running.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    for library in SILENCED_LIBRARIES:
        logging.getLogger(library).propagate = False
        logging.getLogger(library).addHandler(logging.NullHandler())
        warnings.filterwarnings("ignore", module=library)
