"""Value types of case review, accounts and the audit log."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import StrEnum

from storage.domain.dicom_entities import Eye
from storage.domain.grading_scales import EnglishGrade, OtherDisease
from storage.domain.mask_edits import MaskEdits
from storage.domain.search import CaseCriteria
from storage.domain.triage import Reason

MAX_CLAIM_DURATION = timedelta(hours=12)
"""A claim that expires later than this was made while the clock was ahead, and is void."""


class InvalidRequestError(Exception):
    """A user's request is rejected. The message is shown to that user."""


class ConflictError(InvalidRequestError):
    """Another reviewer has claimed the case, or it has changed since it was opened."""


class Role(StrEnum):
    REVIEWER = "reviewer"
    ADMINISTRATOR = "administrator"
    AUDITOR = "auditor"
    LEAD = "lead"
    """The lead clinician, who sees every grader's agreement. The Reports page also needs REVIEWER."""
    PHOTOGRAPHER = "photographer"


class Grade(StrEnum):
    """Levels 0 to 4 of the International Clinical Diabetic Retinopathy scale, followed by UNGRADABLE."""

    NONE = "none"
    MILD = "mild"
    MODERATE = "moderate"
    SEVERE = "severe"
    PROLIFERATIVE = "proliferative"
    UNGRADABLE = "ungradable"

    @property
    def label(self) -> str:
        labels = {
            Grade.NONE: "No apparent retinopathy",
            Grade.PROLIFERATIVE: "Proliferative retinopathy",
            Grade.UNGRADABLE: "Ungradable",
        }
        return labels.get(self, f"{self.capitalize()} non-proliferative")


NEAREST_ICDR_GRADES = {
    EnglishGrade.R0: Grade.NONE,
    EnglishGrade.R1: Grade.MILD,
    EnglishGrade.R2: Grade.MODERATE,
    EnglishGrade.R3S: Grade.PROLIFERATIVE,
    EnglishGrade.R3A: Grade.PROLIFERATIVE,
    EnglishGrade.U: Grade.UNGRADABLE,
}
"""The scales do not correspond exactly. Each English grade maps to an ICDR level that is equally referable."""


class Outcome(StrEnum):
    ROUTINE_RECALL = "routine_recall"
    EARLY_RECALL = "early_recall"
    RETAKE = "retake"
    REFER = "refer"
    URGENT = "urgent"

    @property
    def label(self) -> str:
        return self.replace("_", " ").capitalize()


class Reading(StrEnum):
    FIRST = "first"
    SECOND = "second"
    ARBITRATION = "arbitration"
    AMENDMENT = "amendment"

    @property
    def label(self) -> str:
        return f"{self.capitalize()} reading" if self in (Reading.FIRST, Reading.SECOND) else self.capitalize()


class AuditAction(StrEnum):
    """Format strings of audit log entries. The text is stored and searched by auditors, so it must not change."""

    LOGGED_IN = "logged in"
    LOGIN_FAILED = "failed to log in"
    LOGIN_LOCKED_OUT = "tried to log in during a lockout"
    LOGIN_UNAVAILABLE = "tried to log in while the directory was unavailable"
    TOKEN_REFUSED = "was refused for a revoked or unknown token"
    LOGGED_OUT = "logged out"
    ACCESS_DENIED = "was refused a page for {role}s"
    PASSWORD_CHANGED = "changed their password"

    ACCOUNT_CREATED = "added account {name} as {roles}"
    ROLES_CHANGED = "made {name} {roles}"
    FULL_NAME_CHANGED = "changed the full name of {name} from {old_name} to {new_name}"
    PASSWORD_RESET = "reset the password of {name}"
    ACCOUNT_DISABLED = "disabled {name}"
    ACCOUNT_ENABLED = "enabled {name}"
    ACCOUNTS_LISTED = "listed the accounts"
    TOKEN_CREATED = "made token {name}"
    TOKEN_REVOKED = "revoked token {name}"
    TOKENS_LISTED = "listed the tokens"
    PATIENT_ERASED = "erased a patient"

    QUEUE_VIEWED = "saw in the queue"
    ARRIVALS_VIEWED = "saw in the arrivals"
    CASES_SEARCHED = "found by a search"
    CASE_OPENED = "opened the case"
    PRIOR_CASES_VIEWED = "saw as an earlier visit"
    PRIOR_STUDIES_QUERIED = "looked for earlier visits in the PACS"
    PHOTOGRAPHS_SENT = "was sent photographs"
    VERDICT_RECORDED = "gave verdict {verdict_id} ({reading})"
    MASKS_CORRECTED = "corrected the outlines of photograph {photograph_id}"
    SUMMARY_OPENED = "opened the summary"
    REPORTS_VIEWED = "saw in the reports"
    REPORT_EXPORTED = "exported {name}.csv"
    REPORT_EXPORTED_AS_XLSX = "exported {name}.xlsx"
    URGENT_REFERRALS_VIEWED = "saw in the urgent referrals"
    URGENT_REFERRAL_ACKNOWLEDGED = "acknowledged an urgent referral"
    AUDIT_LOG_VIEWED = "saw in the audit log"
    COHORT_EXPORTED = "exported in a pseudonymised cohort"
    COHORT_EXPORTED_WITH_LINKS = "exported in a cohort, with Patient IDs"
    TRAINING_SET_EXPORTED = "exported as pseudonymised photographs"
    AUDIT_LOG_EXPORTED = "exported the audit log"

    API_CASES_LISTED = "listed through the API"
    API_CASE_READ = "read through the API"
    API_VERDICTS_LISTED = "listed verdicts through the API"


@dataclass(frozen=True)
class User:
    name: str
    full_name: str
    roles: frozenset[Role]


@dataclass(frozen=True)
class Actor:
    """The subject of an audit log entry."""

    name: str
    address: str
    """The client's IP address; empty for the command line."""


@dataclass(frozen=True)
class QueueFilter:
    """A subset of cases. The defaults match every case."""

    reason: Reason | None = None
    reading: Reading | None = None
    skipped_case_ids: tuple[int, ...] = ()
    criteria: CaseCriteria = field(default_factory=CaseCriteria)


@dataclass(frozen=True)
class EyeGrading:
    eye: Eye
    grade: Grade
    """With `english_grade`, this is only its nearest ICDR level. Display `grade_label` or `list_findings`."""
    oedema: bool = False
    """Macular oedema or, with `english_grade`, maculopathy (M1)."""
    glaucoma_suspect: bool = False
    segmentation_acceptable: bool | None = None
    """None if the reviewer did not rate the segmentation."""
    english_grade: EnglishGrade | None = None
    """None if the eye was graded on the ICDR scale."""
    laser_scars: bool | None = None
    """Photocoagulation scars (P1). None if the form did not ask."""
    other_diseases: tuple[OtherDisease, ...] = ()
    visual_acuity: str = ""
    """A Snellen fraction, "logMAR" and a number, or CF, HM, PL or NPL. Empty if not recorded."""

    @property
    def referable(self) -> bool | None:
        """True for moderate or worse retinopathy, or macular oedema. Otherwise None if the eye is ungradable."""
        if self.oedema or self.grade in (Grade.MODERATE, Grade.SEVERE, Grade.PROLIFERATIVE):
            return True
        return None if self.grade == Grade.UNGRADABLE else False

    @property
    def grade_label(self) -> str:
        """The grade on the scale that the reviewer used, such as "Mild non-proliferative" or "R1 M0 P0"."""
        if self.english_grade is None:
            return self.grade.label
        is_gradable = self.grade != Grade.UNGRADABLE
        findings = (("M", self.oedema), ("P", bool(self.laser_scars)))
        codes = [f"{letter}{is_present:d}" for letter, is_present in findings if is_present or is_gradable]
        return " ".join([self.english_grade, *codes])

    def list_findings(self) -> list[tuple[str, str]]:
        """Return (label, value) rows in clinical English. No finding is called absent from an ungradable eye."""
        if self.english_grade:
            rows = [("Retinopathy", f"{self.english_grade.label} ({self.grade_label})")]
        else:
            rows = [("Retinopathy (ICDR)", self.grade.label)]
        absent_value = "Not judged" if self.grade == Grade.UNGRADABLE else "No"
        for label, is_present in (
            ("Maculopathy" if self.english_grade else "Macular oedema", self.oedema),
            ("Glaucoma suspect", self.glaucoma_suspect),
            ("Laser scars", self.laser_scars),
        ):
            if is_present is not None:
                rows.append((label, "Yes" if is_present else absent_value))
        if self.other_diseases:
            rows.append(("Other disease", ", ".join(disease.label for disease in self.other_diseases)))
        if self.visual_acuity:
            rows.append(("Visual acuity", self.visual_acuity))
        return rows


@dataclass(frozen=True)
class SideCorrection:
    """A reviewer's assignment of a photograph to an eye, in place of the header's or the model's laterality."""

    photograph_id: int
    eye: Eye


@dataclass(frozen=True)
class CaseGrading:
    """One reviewer's assessment of a case."""

    eyes: tuple[EyeGrading, ...]
    outcome: Outcome
    note: str = ""
    recall_months: int | None = None
    """The interval of a recall. None for the site's default, and for other outcomes."""
    side_corrections: tuple[SideCorrection, ...] = ()
    """In order of photograph ID."""
    mask_edits: tuple[MaskEdits, ...] = ()
    """At most one for each photograph. They take effect when the case is settled."""

    @property
    def is_negative(self) -> bool:
        """True for routine recall with no retinopathy and no other finding in either eye."""
        return self.outcome == Outcome.ROUTINE_RECALL and all(
            eye.grade == Grade.NONE
            and not (eye.oedema or eye.glaucoma_suspect or eye.laser_scars or eye.other_diseases)
            for eye in self.eyes
        )

    def agrees_with(self, other: CaseGrading) -> bool:
        """Compare the outcome, the sides, and each eye's grade, oedema and glaucoma."""
        own_findings, other_findings = (
            {(eye.eye, eye.grade, eye.english_grade, eye.oedema, eye.glaucoma_suspect) for eye in grading.eyes}
            for grading in (self, other)
        )
        has_same_sides = self.side_corrections == other.side_corrections
        return self.outcome == other.outcome and own_findings == other_findings and has_same_sides

    def merge_first_reading(self, first: CaseGrading, first_reader_name: str) -> CaseGrading:
        """Add what only the agreeing first reading recorded, and take the shorter recall interval."""
        first_by_eye = {grading.eye: grading for grading in first.eyes}
        eyes = tuple(
            replace(
                own,
                laser_scars=first_by_eye[own.eye].laser_scars or own.laser_scars,
                other_diseases=tuple(sorted({*own.other_diseases, *first_by_eye[own.eye].other_diseases})),
                visual_acuity=own.visual_acuity or first_by_eye[own.eye].visual_acuity,
            )
            for own in self.eyes
        )
        first_note = "" if first.note in self.note else f"First reader, {first_reader_name}: {first.note}"
        recall_months = min(filter(None, (self.recall_months, first.recall_months)), default=None)
        return replace(self, eyes=eyes, note=f"{self.note}\n{first_note}".strip(), recall_months=recall_months)
