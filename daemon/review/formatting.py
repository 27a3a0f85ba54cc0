"""Formats values for clinicians."""

from datetime import date, datetime, timedelta, tzinfo

from storage.domain.person_name import format_person_names
from storage.domain.result_summary import ResultSummary
from storage.domain.review import EyeGrading, Grade
from storage.domain.triage import Reason

REASON_LABELS = {
    Reason.FINDINGS: "Lesions",
    Reason.FAILED: "Not analysed",
    Reason.LATERALITY: "Eye in doubt",
    Reason.UNCERTAINTY: "Model unsure",
}
"""Any other reason is labelled with its code."""


def format_person_name(name: str) -> str:
    """Format the first non-empty component group of a DICOM PN value as "family, prefix given middle, suffix"."""
    return next(iter(format_person_names(name)), "No name")


def format_date(value: date | None) -> str:
    return f"{value.day} {value:%b %Y}" if value else "no date"


def format_timestamp(timestamp: datetime, timezone: tzinfo | None) -> str:
    local_time = timestamp.astimezone(timezone)
    return f"{format_date(local_time)}, {local_time:%H:%M}"


def format_birth_date(value: str) -> str:
    """Format a DICOM DA value. A malformed value is returned unchanged."""
    try:
        return format_date(datetime.strptime(value, "%Y%m%d"))
    except ValueError:
        return value or "unknown"


def format_duration(duration: timedelta) -> str:
    minutes = max(int(duration.total_seconds() // 60), 0)
    if minutes < 60:
        return f"{minutes} min"
    return f"{minutes // 60} h" if minutes < 48 * 60 else f"{duration.days} days"


def format_reason(reason: Reason) -> str:
    return REASON_LABELS.get(reason, reason.replace("_", " ").capitalize())


def format_probability(probability: float) -> str:
    """Format a model's probability, which is never displayed as 0% or 100%."""
    return f"{min(max(probability, 0.01), 0.99):.0%}"


def format_model_grade(summary: ResultSummary) -> str:
    if not summary.gradable or summary.referral_score is None:
        return "ungradable"
    score = f"referable {format_probability(summary.referral_score)}"
    return f"ICDR {list(Grade)[summary.retinopathy.grade]}, {score}" if summary.retinopathy else score


def format_findings(grading: EyeGrading) -> str:
    findings = [grading.grade_label]
    if grading.oedema and not grading.english_grade:
        findings.append("macular oedema")
    if grading.glaucoma_suspect:
        findings.append("glaucoma suspect")
    if grading.laser_scars and not grading.english_grade:
        findings.append("laser scars")
    findings += (disease.label.lower() for disease in grading.other_diseases)
    if grading.visual_acuity:
        findings.append(f"acuity {grading.visual_acuity}")
    return ", ".join(findings)
