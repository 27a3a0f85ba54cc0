"""The issued versions of study reports, and the outbox of messages to the record system."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from storage.domain.study_report import Channel, MessageState, ReportContent, ReportStatus, ReportVersion
from storage.models.base import Base, ValidatedJson
from storage.models.screening import File


class StudyReport(Base):
    """One version of a case's report. It is immutable."""

    __tablename__ = "study_reports"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    """The patient record that `content` names. It differs from the case's after a correction."""
    file_id: Mapped[int] = mapped_column(ForeignKey("files.id"), index=True)
    """Its Encapsulated PDF."""
    number: Mapped[int]
    uid: Mapped[str]
    status: Mapped[ReportStatus]
    issued_at: Mapped[datetime]
    content: Mapped[ReportContent] = mapped_column(ValidatedJson(ReportContent))

    file: Mapped[File] = relationship()

    @property
    def version(self) -> ReportVersion:
        return ReportVersion(self.number, self.uid, self.status, self.issued_at, self.content)


class ReportMessage(Base):
    """The delivery of one report version over HL7 or FHIR."""

    __tablename__ = "report_messages"

    report_id: Mapped[int] = mapped_column(ForeignKey("study_reports.id"), index=True)
    channel: Mapped[Channel]
    is_retraction: Mapped[bool]
    """It tells the receiver that the report was filed under the wrong patient."""
    state: Mapped[MessageState] = mapped_column(index=True)
    is_transmitted: Mapped[bool] = mapped_column(default=False)
    """The receiver may have it. Committed before each attempt, and reset if the attempt is known to have failed."""
    failure_count: Mapped[int] = mapped_column(default=0)
    next_attempt_at: Mapped[datetime]
    error_message: Mapped[str] = mapped_column(default="")
    """The cause of the last failure. For display only."""

    report: Mapped[StudyReport] = relationship()
