"""The site's rules for readings: which cases are read twice, and when the model's results are hidden."""

import hashlib

from daemon.settings.review import ReviewSettings
from storage.domain.review import CaseGrading
from storage.domain.triage import Reason, TriageFlag
from storage.repositories.review.queue import QueueEntry

DISEASE_REASONS = frozenset({Reason.FINDINGS, Reason.CUPPING, Reason.OTHER_DISEASE})
BLINDED_REASONS = frozenset(
    {Reason.IDENTITY, Reason.LATERALITY, Reason.NOT_SCREENED, Reason.FAILED, Reason.REOPENED, Reason.MISSING_EYE}
)
"""The reasons that a blinded reviewer still sees, because they say nothing of disease or image quality."""


def requires_second_reading(settings: ReviewSettings, entry: QueueEntry, grading: CaseGrading) -> bool:
    """Select every case that is positive to the reader or the model, and a share of the others.

    The sample is a hash of the study UID, so a reader cannot influence it. It is independent of the quality-control
    sample, which uses another hash.
    """
    is_pending = bool(entry.review and entry.review.first_reader)
    is_positive = not grading.is_negative or not DISEASE_REASONS.isdisjoint(entry.reasons)
    sample_position = int.from_bytes(hashlib.sha256(entry.case.study_uid.encode()).digest()[:4]) / 2**32
    is_sampled = sample_position < settings.second_reading_negative_share
    return settings.second_reading and (is_pending or is_positive or is_sampled)


def is_model_hidden(settings: ReviewSettings, reviewer_name: str, entry: QueueEntry) -> bool:
    """Return True in a blinded pilot, until the case is settled or this reviewer has saved a reading of it."""
    is_settled = entry.verdict is not None and not entry.is_waiting
    has_read = entry.review is not None and reviewer_name in (entry.review.first_reader, entry.review.second_reader)
    return settings.hide_model_until_saved and not (is_settled or has_read)


def list_visible_flags(entry: QueueEntry, *, hide_model: bool) -> list[TriageFlag]:
    return [flag for flag in entry.case.triage_flags if not hide_model or flag.reason in BLINDED_REASONS]
