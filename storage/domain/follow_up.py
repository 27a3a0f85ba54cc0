"""The next action for a case, and its due date."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from enum import StrEnum

from storage.domain.review import Outcome
from storage.domain.triage import BASE_URGENCY_BY_REASON, SIGHT_THREATENING_URGENCY, Reason

ACTION_BY_OUTCOME = {
    Outcome.ROUTINE_RECALL: "Routine rescreening",
    Outcome.EARLY_RECALL: "Early rescreening",
    Outcome.RETAKE: "Repeat the photographs",
    Outcome.REFER: "Refer to ophthalmology",
    Outcome.URGENT: "Refer to ophthalmology urgently",
}


class FollowUpStatus(StrEnum):
    REVIEWED = "reviewed"
    AUTOMATED = "automated"
    """Triage passed the case, and nobody has read it."""
    AWAITING_REVIEW = "awaiting_review"
    IN_PROGRESS = "in_progress"
    """A photograph awaits retrieval or analysis."""
    EXCLUDED = "excluded"
    """The study is another examination or a duplicate, or a filter excludes it."""

    @property
    def label(self) -> str:
        if self == FollowUpStatus.AUTOMATED:
            return "Automated, not reviewed"
        return self.replace("_", " ").capitalize()


@dataclass(frozen=True)
class FollowUp:
    status: FollowUpStatus
    outcome: Outcome | None
    """None until the case is decided. A case that is queued again retains only a referral."""
    due_date: date | None
    """The date by which `action` is due; None if the status is IN_PROGRESS or EXCLUDED."""

    @property
    def action(self) -> str:
        """The next action, in clinical English."""
        if self.outcome:
            return ACTION_BY_OUTCOME[self.outcome]
        if self.status == FollowUpStatus.EXCLUDED:
            return "None: not screened"
        return "Await the analysis" if self.status == FollowUpStatus.IN_PROGRESS else "Await a clinician's review"


@dataclass(frozen=True)
class FollowUpPolicy:
    """A site's recall intervals and review deadlines."""

    timezone: tzinfo
    months_by_recall_outcome: dict[Outcome, int]
    """Counted from the study date."""
    days_by_action_outcome: dict[Outcome, int]
    """For a retake or a referral, counted from the verdict."""
    sight_threatening_review_time: timedelta
    findings_review_time: timedelta
    default_review_time: timedelta

    def get_local_date(self, timestamp: datetime) -> date:
        return timestamp.astimezone(self.timezone).date()

    def get_review_deadline(self, urgency: int | None, queued_at: datetime) -> datetime:
        if (urgency or 0) >= SIGHT_THREATENING_URGENCY:
            return queued_at + self.sight_threatening_review_time
        if (urgency or 0) >= BASE_URGENCY_BY_REASON[Reason.FINDINGS]:
            return queued_at + self.findings_review_time
        return queued_at + self.default_review_time
