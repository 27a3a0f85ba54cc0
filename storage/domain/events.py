"""Types of the entries in the event log."""

from enum import StrEnum

SYSTEM_ACTOR = "fundusd"
"""The actor of a change that no person made."""


class EventType(StrEnum):
    """The values are stored in `events.what`, and must not change."""

    # Photographs.
    LISTED = "listed"
    PUSHED = "pushed"
    FETCHED = "fetched"
    POSTPONED = "postponed"
    ANALYSED = "analysed"
    SKIPPED = "skipped"
    FAILED = "failed"
    REOPENED = "reopened"
    WITHDRAWN = "withdrawn"
    REINSTATED = "reinstated"
    MASKS_CORRECTED = "corrected the masks"

    # Files. The stored value is followed by a space and the file name.
    ENQUEUED = "enqueued"
    SENT = "sent"
    CONFIRMED = "confirmed"
    STORE_FAILED = "could not send"
    INSTANCE_MISSING = "lost in the PACS:"
    FILE_DISCARDED = "forgot"
    DUE = "due"
    DECLINED = "declined"
    WITHHELD = "withheld"
    HELD = "held"
    FILE_WITHDRAWN = "withdrew"
    REPLACED = "replaced"
    ADOPTED = "adopted"

    # Cases.
    CORRECTED = "corrected"
    QUEUED = "queued"
    UNQUEUED = "unqueued"
    READ = "read"
    REVIEWED = "reviewed"
    ALERT_RAISED = "alerted"
    ALERT_ACKNOWLEDGED = "acknowledged"
    VERDICT_WITHDRAWN = "withdrew the verdict"

    # Maintenance.
    BACKED_UP = "backed up"
    RESTORED = "restored"
    DATABASE_MOVED = "moved the ledger"
    PATIENT_ERASED = "erased a patient"
    SOURCE_PRUNED = "pruned its source"
    PACS_RENAMED = "renamed a PACS"
    BUNDLE_CHANGED = "changed the bundle"
