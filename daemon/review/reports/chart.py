"""Stacked column charts over time. `chart.html` draws them as SVG."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import count

from dateutil.relativedelta import MO, relativedelta

from daemon.review.formatting import format_date

MAX_DAILY_SPAN_DAYS = 45
MAX_WEEKLY_SPAN_DAYS = 400
MAX_MONTHLY_SPAN_DAYS = 1830


@dataclass(frozen=True)
class ChartColumn:
    label: str
    counts: Sequence[int]
    """One for each series, from the bottom of the stack."""


@dataclass(frozen=True)
class ColumnChart:
    title: str
    label_by_series: Mapping[str, str]
    """The keys are the CSS classes that colour the series."""
    columns: Sequence[ChartColumn]

    @property
    def axis_maximum(self) -> int:
        """The smallest round, even number that is at least the tallest column."""
        tallest = max(sum(column.counts) for column in self.columns)
        candidates: Iterator[int] = (factor * 10**exponent for exponent in count() for factor in (2, 4, 6, 8, 10))
        return next(candidate for candidate in candidates if candidate >= tallest)


def build_time_chart(
    subject: str, label_by_series: Mapping[str, str], observations: Iterable[tuple[date, str, int]], today: date
) -> ColumnChart | None:
    """Sum (date, series, count) observations by day, week, month or year. Return None if there is none.

    The axis runs from the first observation to `today`, and includes the periods without observations.
    """
    counts = Counter[tuple[date, str]]()
    for day, series, observation_count in observations:
        counts[min(day, today), series] += observation_count
    if not counts:
        return None
    first_day = min(day for day, _ in counts)
    unit_name, step, to_period_start = _choose_period((today - first_day).days)
    period_counts = Counter[tuple[date, str]]()
    for (day, series), day_count in counts.items():
        period_counts[day + to_period_start, series] += day_count
    columns = []
    period_start = first_day + to_period_start
    while period_start <= today:
        series_counts = [period_counts[period_start, series] for series in label_by_series]
        columns.append(ChartColumn(format_date(period_start), series_counts))
        period_start += step
    return ColumnChart(f"{subject} by {unit_name}", label_by_series, columns)


def _choose_period(span_days: int) -> tuple[str, relativedelta, relativedelta]:
    """Return the period's name, its length, and the offset that maps a date to the start of its period."""
    if span_days <= MAX_DAILY_SPAN_DAYS:
        return "day", relativedelta(days=1), relativedelta()
    if span_days <= MAX_WEEKLY_SPAN_DAYS:
        return "week", relativedelta(weeks=1), relativedelta(weekday=MO(-1))
    if span_days <= MAX_MONTHLY_SPAN_DAYS:
        return "month", relativedelta(months=1), relativedelta(day=1)
    return "year", relativedelta(years=1), relativedelta(month=1, day=1)
