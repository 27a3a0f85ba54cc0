"""Clinical alerts."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from storage.domain.alerts import AlertKind
from storage.models.base import Base


class Alert(Base):
    """An urgent referral, or a case in the sight-threatening tier, with its notification and acknowledgement status."""

    __tablename__ = "alerts"
    __table_args__ = (Index(None, "kind", "acknowledged_at"),)

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    kind: Mapped[AlertKind]
    created_at: Mapped[datetime]
    mailed_at: Mapped[datetime | None]
    posted_at: Mapped[datetime | None]
    """When the webhook accepted the notification."""
    acknowledged_at: Mapped[datetime | None]
    acknowledged_by: Mapped[str] = mapped_column(default="")
    """The reviewer's full name."""
    note: Mapped[str] = mapped_column(default="")
    """The action that the reviewer took."""
