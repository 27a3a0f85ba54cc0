"""Verdicts and the review status of cases."""

from dataclasses import fields
from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from storage.domain.coverage import VerdictCoverage
from storage.domain.dicom_entities import Eye
from storage.domain.grading_scales import EnglishGrade, OtherDisease
from storage.domain.mask_edits import MaskEdits
from storage.domain.review import MAX_CLAIM_DURATION, CaseGrading, EyeGrading, Grade, Outcome, Reading, SideCorrection
from storage.models.base import Base
from storage.models.screening import Case


class Verdict(Base):
    """One reading of a case. Its clinical content is immutable."""

    __tablename__ = "verdicts"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    created_at: Mapped[datetime] = mapped_column("at", index=True)
    reviewer_name: Mapped[str] = mapped_column("who")
    full_name: Mapped[str]
    reading: Mapped[Reading]
    outcome: Mapped[Outcome]
    note: Mapped[str]
    """In a second reading that agrees with the first, it includes the first reader's note."""
    recall_months: Mapped[int | None]
    coverage: Mapped[VerdictCoverage]
    mask_edits: Mapped[tuple[MaskEdits, ...]] = mapped_column(server_default="[]")
    """The reviewer's edits of the masks. Only those that took effect have a row in `mask_corrections`."""
    reasons: Mapped[str]
    """The case's triage reason codes at the time of the reading, separated by spaces."""
    report_uid: Mapped[str | None]
    """The SOP Instance UID of its report; None unless the verdict is final."""
    report_due: Mapped[bool] = mapped_column(index=True)
    """Its report has not yet been archived and enqueued for delivery."""
    withdrawn_at: Mapped[datetime | None]

    case: Mapped[Case] = relationship()
    eyes: Mapped[list[GradedEye]] = relationship(order_by="GradedEye.id", lazy="selectin")

    @property
    def grading(self) -> CaseGrading:
        side_corrections = tuple(
            SideCorrection(covered.id, covered.eye)
            for covered in self.coverage.photographs
            if covered.is_side_corrected and covered.eye
        )
        eyes = tuple(eye.grading for eye in self.eyes)
        return CaseGrading(eyes, self.outcome, self.note, self.recall_months, side_corrections, self.mask_edits)


class GradedEye(Base):
    __tablename__ = "graded_eyes"
    __table_args__ = (UniqueConstraint("verdict_id", "eye"),)

    verdict_id: Mapped[int] = mapped_column(ForeignKey("verdicts.id"))
    eye: Mapped[Eye]
    grade: Mapped[Grade]
    oedema: Mapped[bool]
    glaucoma_suspect: Mapped[bool]
    segmentation_acceptable: Mapped[bool | None]
    english_grade: Mapped[EnglishGrade | None]
    laser_scars: Mapped[bool | None]
    other_diseases: Mapped[tuple[OtherDisease, ...]] = mapped_column(server_default="[]")
    visual_acuity: Mapped[str] = mapped_column(server_default="")
    referable: Mapped[bool | None]
    model_referable: Mapped[bool | None]
    """The model's decision at the time of the reading; None if it had no gradable photograph of the eye."""

    @property
    def grading(self) -> EyeGrading:
        return EyeGrading(**{field.name: getattr(self, field.name) for field in fields(EyeGrading)})


class Review(Base):
    """The review status of a case. The row is created when the case is first claimed."""

    __tablename__ = "reviews"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), unique=True)
    claimed_by: Mapped[str | None] = mapped_column(index=True)
    claimed_until: Mapped[datetime | None]
    first_reader: Mapped[str | None] = mapped_column(index=True)
    """Set while the first reading awaits a second reading or arbitration."""
    second_reader: Mapped[str | None]
    """Set while the two readings await arbitration."""
    verdict_id: Mapped[int | None] = mapped_column(ForeignKey("verdicts.id"), index=True)
    """The current final verdict."""

    verdict: Mapped[Verdict | None] = relationship()

    def get_claim_holder(self, now: datetime) -> str | None:
        """Return the account name that holds the claim, or None if there is no unexpired claim."""
        is_active = self.claimed_until is not None and now < self.claimed_until <= now + MAX_CLAIM_DURATION
        return self.claimed_by if is_active else None
