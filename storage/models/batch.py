"""Batch runs, search cursors, listed studies and batch requests."""

from datetime import date, datetime

from sqlalchemy import UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from storage.domain.batch_runs import RequestState
from storage.models.base import Base


class BatchRun(Base):
    """One complete batch run, scheduled or manual. The counters are written when it ends."""

    __tablename__ = "nights"

    started_at: Mapped[datetime] = mapped_column("started", index=True)
    ended_at: Mapped[datetime | None] = mapped_column("ended")
    """None if the run is in progress or was killed."""
    analysed: Mapped[int] = mapped_column(default=0)
    flagged: Mapped[int] = mapped_column(default=0)
    skipped: Mapped[int] = mapped_column(default=0)
    failed: Mapped[int] = mapped_column(default=0)
    sent: Mapped[int] = mapped_column(default=0)
    errors: Mapped[list[str]] = mapped_column("faults", default=list)


class SearchCursor(Base):
    """The date of the last complete search of a PACS."""

    __tablename__ = "searches"

    pacs: Mapped[str] = mapped_column(unique=True)
    search_date: Mapped[date] = mapped_column("day")
    has_baseline: Mapped[bool] = mapped_column(server_default=false())
    """`listed_studies` has the studies that were in the PACS before the first run."""


class ListedStudy(Base):
    """A study as a PACS last listed it. The row has digests instead of identifiers, and so outlives an erasure."""

    __tablename__ = "listed_studies"
    __table_args__ = (UniqueConstraint("pacs", "uid_digest"),)

    pacs: Mapped[str]
    uid_digest: Mapped[str]
    """Digest of the Study Instance UID."""
    patient_digest: Mapped[str]
    """Digest of the Study Instance UID and the patients under whom it is listed."""
    instance_count: Mapped[int | None]
    """Number of Study Related Instances, if the PACS returns it."""
    photograph_count: Mapped[int | None]
    """The number of instances in its photograph series; None until they have been listed."""
    checked_at: Mapped[datetime | None]
    """When its instances were last listed."""
    is_baseline: Mapped[bool]
    """It was in the PACS before the first run, and has not gained a photograph since."""


class BatchRequest(Base):
    """A StudyQuery that a command enqueued for the running service. An empty query processes only pending work."""

    __tablename__ = "requests"

    since: Mapped[date | None]
    until: Mapped[date | None]
    accession: Mapped[str]
    """Cleared when the request leaves the state PENDING."""
    state: Mapped[RequestState] = mapped_column(server_default=RequestState.PENDING.name)
    attempts: Mapped[int] = mapped_column(server_default="0")
    message: Mapped[str] = mapped_column(server_default="")
    """The first error of the last attempt."""
    finished_at: Mapped[datetime | None]
