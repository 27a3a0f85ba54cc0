"""Patients, cases, photographs, results, files and the event log."""

from datetime import date, datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship, validates

from storage.domain.artifacts import ArchivedFile
from storage.domain.dicom_entities import Eye, InstanceReference, PatientIdentity, Study
from storage.domain.result_summary import ResultSummary, describe_screening
from storage.domain.search import normalize_search_text
from storage.domain.states import (
    DeliveryState,
    PhotographOrigin,
    PhotographState,
    Remediation,
    SkipReason,
    TombstoneKind,
)
from storage.domain.triage import PhotographTriageInput, Reason, TriageFlag
from storage.models.base import Base


class Patient(Base):
    __tablename__ = "patients"
    __table_args__ = (UniqueConstraint("identifier", "issuer", "name", "birth_date"),)

    issuer: Mapped[str]
    identifier: Mapped[str]
    name: Mapped[str]
    birth_date: Mapped[str]
    search_name: Mapped[str] = mapped_column(server_default="")
    """`name` without case, diacritics and punctuation."""

    @validates("name")
    def _update_search_name(self, _key: str, name: str) -> str:
        self.search_name = normalize_search_text(name)
        return name

    @property
    def identity(self) -> PatientIdentity:
        return PatientIdentity(self.issuer, self.identifier, self.name, self.birth_date)


class Case(Base):
    """One study of one patient. A study whose headers name two patients has two cases."""

    __tablename__ = "cases"
    __table_args__ = (UniqueConstraint("study_uid", "patient_id"), Index(None, "urgency", "queued_at"))

    study_uid: Mapped[str]
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    study_date: Mapped[date | None] = mapped_column(index=True)
    accession: Mapped[str] = mapped_column(index=True)
    description: Mapped[str]
    triage_flags: Mapped[list[TriageFlag]] = mapped_column("concerns", default=list)
    """Most urgent first."""
    urgency: Mapped[int | None]
    """The highest urgency among `triage_flags`; None while the case is not queued."""
    queued_at: Mapped[datetime | None]
    corrected: Mapped[bool] = mapped_column(default=False)
    """The PACS changed the patient after the study was registered, so archived headers may name the previous one."""
    reassigned: Mapped[bool] = mapped_column(default=False)
    """A correction changed the Patient ID."""
    has_other_modality: Mapped[bool] = mapped_column(server_default=false())
    """A PACS listed the study with an acquisition modality other than photography."""
    correction_count: Mapped[int] = mapped_column(default=0, server_default="0")
    """Incremented by each correction, withdrawal and reinstatement. A report from a lower count is outdated."""
    listed_identifier: Mapped[str | None]
    """The Patient ID in the PACS's query responses, which may be padded or rewritten; None until it is known."""
    report_due_at: Mapped[datetime | None] = mapped_column(index=True)
    """When to compare the case with its last study report; None if it has had no event since the last comparison."""
    reportable_after: Mapped[datetime | None]
    """Set for a case that predates study reports. It gets its first one only for a later result or verdict."""

    patient: Mapped[Patient] = relationship()
    photographs: Mapped[list[Photograph]] = relationship(back_populates="case", order_by="Photograph.id")

    @property
    def study(self) -> Study:
        patient = self.patient.identity
        return Study(
            self.study_uid, patient, self.study_date, self.accession, self.description, self.has_other_modality
        )

    @property
    def screening_notice(self) -> str:
        """What an unread case was screened for: the fewest conditions that any of its current results covers."""
        summaries = filter(None, (photograph.current_summary for photograph in self.photographs))
        conditions = min((summary.screened_for for summary in summaries), key=len, default=None)
        return describe_screening(conditions) if conditions else "Not screened"

    @property
    def accepted_photographs(self) -> list[Photograph]:
        """The photographs that a reviewer grades. Skipped ones are included only if the case is NOT_SCREENED."""
        photographs = [photograph for photograph in self.photographs if photograph.state != PhotographState.SKIPPED]
        if photographs or all(flag.reason != Reason.NOT_SCREENED for flag in self.triage_flags):
            return photographs
        return [
            photograph
            for photograph in self.photographs
            if photograph.digest and photograph.skip_reason not in (SkipReason.NOT_PHOTOGRAPH, SkipReason.REJECTED)
        ]


class FormerPatient(Base):
    """A patient record that a case had before a correction. The case's archived files may still name it."""

    __tablename__ = "former_patients"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)


class Tombstone(Base):
    """Records an erasure or a withdrawal without an identifier, so that a search or a restore cannot undo it."""

    __tablename__ = "tombstones"

    digest: Mapped[str] = mapped_column(index=True)
    """SHA-256 of the UIDs."""
    kind: Mapped[TombstoneKind]
    created_at: Mapped[datetime]


class Photograph(Base):
    """An instance that a PACS listed or a camera pushed, or one frame of a multi-frame instance."""

    __tablename__ = "photographs"
    __table_args__ = (
        UniqueConstraint("sop_uid", "pacs", "series_uid", "study_uid", "variant"),
        Index(None, "state", "pacs"),
        Index(None, "state", "message"),
    )

    pacs: Mapped[str]
    study_uid: Mapped[str]
    series_uid: Mapped[str]
    sop_uid: Mapped[str]
    variant: Mapped[int] = mapped_column(default=0)
    """Distinguishes rows with the same UIDs: further frames, and different content that a camera pushed under them."""
    frame_number: Mapped[int] = mapped_column(server_default="1")
    """From 1. The source of frame 1 is the whole instance, and that of any other frame contains only that frame."""
    sop_class: Mapped[str]
    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    state: Mapped[PhotographState]
    message: Mapped[str] = mapped_column(default="")
    """The reason why it is skipped, failed or still waiting. For display only."""
    attempts: Mapped[int] = mapped_column(default=0)
    """Consecutive failed retrievals."""
    crash_count: Mapped[int] = mapped_column(server_default="0")
    """Consecutive runs that started to process it and recorded no outcome, including the current run."""
    stale: Mapped[bool] = mapped_column(default=False)
    """It must be retrieved again, even if the archive has its source."""
    digest: Mapped[str] = mapped_column(default="")
    """Digest of the image content; empty until it is retrieved."""
    eye: Mapped[Eye | None]
    """Laterality according to the header."""
    corrected_eye: Mapped[Eye | None]
    """Laterality according to the current final verdict, if its reviewer corrected it."""
    camera: Mapped[str] = mapped_column(default="")
    origin: Mapped[PhotographOrigin] = mapped_column(server_default=PhotographOrigin.LISTED.name)
    skip_reason: Mapped[SkipReason | None]
    """None unless it is SKIPPED, and also if it was skipped before schema revision 0003."""
    arrived_at: Mapped[datetime | None] = mapped_column(index=True)
    """When a camera pushed it or polling retrieved it; None if a batch run found it."""
    missing_since: Mapped[datetime | None] = mapped_column(index=True)
    """Set while its PACS does not list it. It equals `withdrawn_at` of the results that were withdrawn for that."""

    case: Mapped[Case] = relationship(back_populates="photographs")
    results: Mapped[list[Result]] = relationship(order_by="Result.id")
    files: Mapped[list[File]] = relationship(back_populates="photograph", order_by="File.id")

    @property
    def instance(self) -> InstanceReference:
        return InstanceReference(self.study_uid, self.series_uid, self.sop_uid, self.sop_class)

    @property
    def latest_result(self) -> Result | None:
        """The most recent result, even if it is withdrawn."""
        return self.results[-1] if self.results else None

    @property
    def current_result(self) -> Result | None:
        """The most recent result, unless it is withdrawn."""
        result = self.latest_result
        return result if result and not result.withdrawn_at else None

    @property
    def current_summary(self) -> ResultSummary | None:
        result = self.current_result
        return result.summary if result else None

    @property
    def current_correction(self) -> MaskCorrection | None:
        result = self.current_result
        return result.corrections[-1] if result and result.corrections else None

    @property
    def reviewed_result(self) -> Result | None:
        """`current_result`, or an earlier active one if only that has masks that a reviewer corrected."""
        corrected_results = (item for item in reversed(self.results) if item.corrections and not item.withdrawn_at)
        return self.current_result and next(corrected_results, self.current_result)

    @property
    def corrected_summary(self) -> ResultSummary | None:
        """`current_summary`, with the measurements of the corrected masks if there are any."""
        return self.current_correction.summary if self.current_correction else self.current_summary

    @property
    def mask_version(self) -> str:
        """Changes with each analysis and each correction. Empty if there is no current result."""
        result = self.current_result
        return f"{result.id}.{len(result.corrections)}" if result else ""

    @property
    def current_files(self) -> dict[str, ArchivedFile]:
        result = self.current_result
        return self.get_files(result.id if result else None)

    def get_files(self, result_id: int | None) -> dict[str, ArchivedFile]:
        """Return the latest file of each name, among those of that result and of no result, such as the source."""
        return {file.name: file.archived_file for file in self.files if file.result_id in (None, result_id)}

    @property
    def laterality(self) -> Eye | None:
        """The eye under which the photograph is displayed and reported."""
        return self.corrected_eye or self.uncorrected_laterality

    @property
    def uncorrected_laterality(self) -> Eye | None:
        """Laterality according to the header, or else as predicted by the current result."""
        return PhotographTriageInput(self.state, self.message, self.eye, self.current_summary).laterality


class Result(Base):
    """The analysis of one photograph under one bundle version. A withdrawn one can be followed by another."""

    __tablename__ = "results"
    __table_args__ = (Index(None, "photograph_id", "bundle"),)

    photograph_id: Mapped[int] = mapped_column(ForeignKey("photographs.id"))
    bundle: Mapped[str]
    created_at: Mapped[datetime] = mapped_column("made_at", index=True)
    summary: Mapped[ResultSummary]
    withdrawn_at: Mapped[datetime | None]

    corrections: Mapped[list[MaskCorrection]] = relationship(order_by="MaskCorrection.id")


class MaskCorrection(Base):
    """A reviewer's correction of a result's masks. Its files are later files of that result."""

    __tablename__ = "mask_corrections"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    created_at: Mapped[datetime]
    reviewer_name: Mapped[str]
    full_name: Mapped[str]
    labels: Mapped[list[str]]
    """The segments that this correction, or an earlier one of the same result, has edited."""
    summary: Mapped[ResultSummary]
    """The result's summary, with the measurements of the corrected masks."""


class File(Base):
    """An archived file: a source, a result artifact, a verdict report or a rejection note."""

    __tablename__ = "files"

    photograph_id: Mapped[int] = mapped_column(ForeignKey("photographs.id"), index=True)
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id"), index=True)
    name: Mapped[str]
    path: Mapped[str]
    sha256: Mapped[str]
    size: Mapped[int]
    sop_uid: Mapped[str | None] = mapped_column(unique=True)
    """None, like `delivery_state`, for a file that is not sent to a PACS."""
    delivery_state: Mapped[DeliveryState | None] = mapped_column("sending", index=True)
    sent_at: Mapped[datetime | None]
    store_failure_count: Mapped[int] = mapped_column("refusals", default=0)
    missing_count: Mapped[int] = mapped_column("drops", default=0)
    """Number of times that the PACS accepted the instance and then did not have it."""
    remediation: Mapped[Remediation | None] = mapped_column(index=True)
    """What must still be done about its copy in the PACS."""

    photograph: Mapped[Photograph] = relationship(back_populates="files")
    result: Mapped[Result | None] = relationship()

    @property
    def archived_file(self) -> ArchivedFile:
        return ArchivedFile(self.path, self.sha256, self.size)


class Event(Base):
    """An entry in the append-only event log, inserted in the same transaction as the change that it describes."""

    __tablename__ = "events"

    timestamp: Mapped[datetime] = mapped_column("at", index=True)
    actor: Mapped[str] = mapped_column("who")
    action: Mapped[str] = mapped_column("what")
    """An EventType value, followed by the file name if the event concerns a file."""
    reason: Mapped[str] = mapped_column("why")
    case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"), index=True)
    photograph_id: Mapped[int | None] = mapped_column(ForeignKey("photographs.id"), index=True)
