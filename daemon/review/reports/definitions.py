"""Builds each report's table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from daemon.review.formatting import format_birth_date, format_findings, format_person_name, format_timestamp
from daemon.review.reports.chart import build_time_chart
from daemon.review.reports.table import ReportRow, ReportTable
from storage.domain.follow_up import FollowUpPolicy
from storage.domain.review import Outcome, Role, User
from storage.repositories.review import statistics
from storage.repositories.review.follow_up import iterate_follow_ups
from storage.repositories.review.grader_agreement import compute_grader_agreement
from storage.repositories.review.statistics import VerdictSubset
from storage.repositories.unit_of_work import UnitOfWork

MAX_AGE_DAYS_BY_LABEL = {"Under a day": 1, "1 to 3 days": 3, "3 to 7 days": 7, "1 to 4 weeks": 28}
MAX_DISPLAYED_BATCH_RUNS = 7


@dataclass(frozen=True)
class ReportOptions:
    since: datetime
    policy: FollowUpPolicy
    max_rows: int | None
    """None for an export, which is never truncated."""
    user: User


def build_batches_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    runs = statistics.list_batch_runs(unit, options.since)
    columns = ("Started", "Analysed", "Flagged", "Skipped", "Failed", "Faults")
    if not runs:
        return ReportTable("Batches", "", columns, [], "No batch has run in this period.")
    rows = []
    for run in runs[:MAX_DISPLAYED_BATCH_RUNS] if options.max_rows else runs:
        start_time = format_timestamp(run.started_at, options.policy.timezone)
        cells = (start_time, run.analysed, run.flagged, run.skipped, run.failed, len(run.errors))
        rows.append(ReportRow(cells, run.analysed))
    ended_at = runs[0].ended_at
    status = (
        f"ended {format_timestamp(ended_at, options.policy.timezone)}" if ended_at else "is running, or was cut short"
    )
    caption = f"The last batch {status}."
    if len(rows) < len(runs):
        caption += f" The table has the last {len(rows)} of {len(runs)} batches, and an export has them all."
    label_by_series = {"unflagged": "Not flagged", "flagged": "Flagged", "skipped": "Skipped", "failed": "Failed"}
    observations = [
        (options.policy.get_local_date(run.started_at), series, count)
        for run in runs
        for series, count in zip(
            label_by_series, (run.analysed - run.flagged, run.flagged, run.skipped, run.failed), strict=True
        )
    ]
    chart = build_time_chart("Photographs", label_by_series, observations, options.policy.get_local_date(unit.now))
    return ReportTable("Batches", caption, columns, rows, " ".join(runs[0].errors), chart)


def build_backlog_report(unit: UnitOfWork, _: ReportOptions) -> ReportTable:
    boundaries = [unit.now - timedelta(days) for days in MAX_AGE_DAYS_BY_LABEL.values()]
    counts = statistics.count_waiting_cases_by_age(unit, boundaries)
    rows = _build_count_rows({label: counts[index] for index, label in enumerate([*MAX_AGE_DAYS_BY_LABEL, "Longer"])})
    return ReportTable("Backlog", f"Cases waiting now: {counts.total()}.", ("Waiting for", "Cases"), rows)


def build_outcomes_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    counts = statistics.count_outcomes(unit, options.since)
    rows = _build_count_rows({outcome.label: counts[outcome] for outcome in Outcome})
    get_local_date = options.policy.get_local_date
    outcome_times = statistics.list_outcome_times(unit, options.since)
    observations = ((get_local_date(created_at), outcome.value, 1) for created_at, outcome in outcome_times)
    labels = {outcome.value: outcome.label for outcome in Outcome}
    chart = build_time_chart("Cases", labels, observations, get_local_date(unit.now))
    return ReportTable("Outcomes", f"Cases settled: {counts.total()}.", ("Outcome", "Cases"), rows, chart=chart)


def build_graders_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    is_lead = Role.LEAD in options.user.roles
    rows = []
    for name, agreement in sorted(compute_grader_agreement(unit, options.since).items()):
        if is_lead or name == options.user.name:
            cells = (
                agreement.full_name,
                name,
                agreement.case_count,
                _format_fraction(agreement.same_outcome_count, agreement.case_count),
                _format_fraction(agreement.detected_eye_count, agreement.referable_eye_count),
                _format_fraction(agreement.cleared_eye_count, agreement.non_referable_eye_count),
                _format_fraction(agreement.same_grade_count, agreement.eye_count),
            )
            rows.append(ReportRow(cells, agreement.same_grade_count / agreement.eye_count))
    columns = ("Grader", "Account", "Cases", "Same outcome", "Sensitivity", "Specificity", "Same grade")
    caption = (
        "First and second readings against the final verdict, in cases that a colleague also read. "
        "Sensitivity and specificity are for referable eyes."
    )
    if not is_lead:
        caption += " Only a lead clinician sees other graders."
    return ReportTable("Graders' agreement with the final grade", caption, columns, rows, bar_maximum=1)


def build_agreement_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    counts = statistics.count_eyes_by_referability(unit, options.since)
    both = counts[True, True]
    neither = counts[False, False]
    reviewer_only = counts[True, False]
    model_only = counts[False, True]
    gradable_count = both + neither + reviewer_only + model_only
    rows = _build_count_rows(
        {
            "Referable to both": both,
            "Referable to neither": neither,
            "Referable to the reviewer only": reviewer_only,
            "Referable to the model only": model_only,
            "Ungradable to either": counts.total() - gradable_count,
        }
    )
    denominator = (both + reviewer_only) * (reviewer_only + neither) + (both + model_only) * (model_only + neither)
    kappa = f"{2 * (both * neither - reviewer_only * model_only) / denominator:.2f}" if denominator else "not defined"
    caption = (
        f"They agree on {_format_fraction(both + neither, gradable_count)} gradable eyes; Cohen's kappa is {kappa}. "
        "Reviewers see mostly flagged cases, so this is not the model's sensitivity."
    )
    return ReportTable("Model and reviewers", caption, ("Eye", "Eyes"), rows)


def build_segmentation_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    counts = statistics.count_eyes_by_segmentation_rating(unit, options.since)
    rows = _build_count_rows({"Acceptable": counts[True], "Not acceptable": counts[False], "Not judged": counts[None]})
    return ReportTable("Outlines", "What reviewers thought of the segmentation.", ("Outlines", "Eyes"), rows)


def build_cameras_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    rows = []
    for camera, photograph_count, ungradable_count in statistics.count_photographs_by_camera(unit, options.since):
        percentage = round(100 * ungradable_count / photograph_count, 1)
        cells = (camera or "Not named", photograph_count, ungradable_count, percentage)
        rows.append(ReportRow(cells, ungradable_count / photograph_count))
    rows.sort(key=lambda row: -(row.bar_value or 0))
    columns = ("Camera", "Photographs", "Ungradable", "%")
    return ReportTable("Cameras", "Photographs that the model could not grade.", columns, rows)


def build_referrals_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    subset = VerdictSubset.REFERRALS_AND_RETAKES
    caption = f"Cases: {statistics.count_outcomes(unit, options.since, subset).total()}, the urgent first."
    return _build_verdict_table(unit, options, subset, "Referrals and retakes", caption)


def build_misses_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    subset = VerdictSubset.QUALITY_CONTROL_MISSES
    miss_count = statistics.count_outcomes(unit, options.since, subset).total()
    sample_count = statistics.count_outcomes(unit, options.since, VerdictSubset.QUALITY_CONTROL_SAMPLES).total()
    fraction = _format_fraction(miss_count, sample_count)
    caption = f"Reviewers found disease in {fraction} sampled cases that the model had passed."
    return _build_verdict_table(unit, options, subset, "Misses found by quality control", caption)


def build_recall_report(unit: UnitOfWork, options: ReportOptions) -> ReportTable:
    columns = ("Patient", "ID", "Issuer", "Born", "Accession", "Photographed", "Status", "Outcome", "Action", "Due")
    rows = []
    for entry, follow_up in iterate_follow_ups(unit, options.since, options.policy, options.max_rows):
        case = entry.case
        cells = (
            format_person_name(case.patient.name),
            case.patient.identifier,
            case.patient.issuer,
            format_birth_date(case.patient.birth_date),
            case.accession,
            str(case.study_date or ""),
            follow_up.status.label,
            follow_up.outcome.label if follow_up.outcome else "",
            follow_up.action,
            str(follow_up.due_date or ""),
        )
        rows.append(ReportRow(cells, case_id=case.id))
    caption = "Every case photographed or changed in this period, read or not."
    if len(rows) == options.max_rows:
        caption += f" The newest {len(rows)} are shown, and an export has them all."
    return ReportTable("Outcomes and recall dates", caption, columns, rows)


def _build_verdict_table(
    unit: UnitOfWork, options: ReportOptions, subset: VerdictSubset, title: str, caption: str
) -> ReportTable:
    columns = ("Patient", "ID", "Born", "Accession", "Outcome", "Right eye", "Left eye", "Note", "Reviewer", "Decided")
    rows = []
    for verdict in statistics.list_current_verdicts(unit, options.since, subset, options.max_rows):
        patient = verdict.case.patient
        cells = (
            format_person_name(patient.name),
            patient.identifier,
            format_birth_date(patient.birth_date),
            verdict.case.accession,
            verdict.outcome.label,
            *map(format_findings, verdict.grading.eyes),
            verdict.note,
            verdict.full_name,
            format_timestamp(verdict.created_at, options.policy.timezone),
        )
        rows.append(ReportRow(cells, case_id=verdict.case_id))
    if len(rows) == options.max_rows:
        caption += f" The first {len(rows)} are shown, and an export has them all."
    return ReportTable(title, caption, columns, rows)


def _build_count_rows(count_by_label: Mapping[str, int]) -> list[ReportRow]:
    return [ReportRow((label, count), count) for label, count in count_by_label.items()]


def _format_fraction(count: int, total: int) -> str:
    return f"{count} of {total}" + (f" ({count / total:.0%})" if total else "")


REPORT_BUILDERS: dict[str, Callable[[UnitOfWork, ReportOptions], ReportTable]] = {
    "batches": build_batches_report,
    "backlog": build_backlog_report,
    "outcomes": build_outcomes_report,
    "agreement": build_agreement_report,
    "cameras": build_cameras_report,
    "segmentation": build_segmentation_report,
    "graders": build_graders_report,
    "referrals": build_referrals_report,
    "misses": build_misses_report,
    "recall": build_recall_report,
}
"""In display order. Each key is the NAME in the released URL /reports/NAME.csv."""
