"""Counts of the studies that a batch run did not analyse, and warnings about them."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from storage.domain.batch_runs import BatchRunRecord
from storage.domain.states import SkipReason
from storage.repositories.batch_runs import has_batch_run_before
from storage.repositories.statistics import count_excluded_studies, count_not_screened_cases
from storage.repositories.unit_of_work import UnitOfWork

BASELINE_PERIOD = timedelta(days=28)
JUMP_FACTOR = 2
MIN_JUMP_STUDIES = 5
"""A count has jumped if it exceeds the baseline's daily maximum by this many studies, and by JUMP_FACTOR."""
REASON_LABELS = {
    SkipReason.OTHER_EXAMINATION: "skipped as another examination",
    SkipReason.FILTERED: "excluded by [filter]",
    SkipReason.DUPLICATE: "skipped as copies from another PACS",
}


@dataclass(frozen=True)
class ExclusionReport:
    counts: dict[str, int]
    lines: list[str]
    warnings: list[str]


def build_exclusion_report(unit: UnitOfWork, batch_run: BatchRunRecord | None, now: datetime) -> ExclusionReport:
    """Count the studies excluded since `batch_run` started, and compare them with the preceding BASELINE_PERIOD."""
    start = batch_run.started_at if batch_run else now
    current = count_excluded_studies(unit, start, now)
    baseline = count_excluded_studies(unit, start - BASELINE_PERIOD, start)
    has_baseline = has_batch_run_before(unit, start)
    not_screened_count = count_not_screened_cases(unit, start)
    report = ExclusionReport({"not_screened": not_screened_count}, [], [])
    if not_screened_count:
        report.warnings.append(
            f"Studies with no analysable photograph, queued as not screened: {not_screened_count}. "
            "`fundusd status` lists the causes."
        )
    for reason, label in REASON_LABELS.items():
        study_count = report.counts[f"{reason}_studies"] = current[reason].total()
        daily_maximum = max(baseline[reason].values(), default=0)
        if study_count:
            report.lines.append(f"Studies {label}: {study_count}.")
        if has_baseline and study_count >= max(JUMP_FACTOR * daily_maximum, daily_maximum + MIN_JUMP_STUDIES):
            report.warnings.append(
                f"Studies {label} rose to {study_count}, from at most {daily_maximum} a day "
                f"in the previous {BASELINE_PERIOD.days} days. `fundusd status` lists the causes."
            )
    filtered_count = current[SkipReason.FILTERED].total()
    if (
        batch_run
        and batch_run.ended_at
        and filtered_count
        and not (batch_run.counters.analysed or batch_run.counters.failed or not_screened_count)
    ):
        report.warnings.append(
            f"No study was screened, and [filter] excluded {filtered_count}. "
            "If the filter is wrong, correct it and run `fundusd retry --skipped --since DATE`."
        )
    return report
