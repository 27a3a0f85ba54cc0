"""Detects a truncated study query, and completes it by splitting on StudyDate, then StudyTime, then PatientID.

Some PACS truncate a response and report success. No limit can be lower than a response that was received, so only a
response as large as the largest so far can be truncated silently. Such a query is split too, and the truncation is
confirmed if the parts return a match that the whole did not.
"""

import string
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from statistics import median_low

from daemon.errors import PacsRequestError, PacsTransientError
from daemon.pacs.study_matches import StudyMatch

MIN_STUDY_DATE = date(1900, 1, 1)
SECONDS_PER_DAY = 24 * 3600
PATIENT_ID_CHARACTERS = string.digits + string.ascii_letters + "-_./:#+"
WILDCARD_CHARACTERS = frozenset("*?\\")
MAX_PREFIX_QUERIES = 5000
"""The limit on PatientID wildcard queries for one truncated response."""
MAX_UNSPLITTABLE_QUERIES = 3
"""A PACS that ignores a matching key, or is out of resources, truncates a response however narrow the query is."""
ROUND_MATCH_COUNT = 50
"""A response that cannot be verified counts as truncated if its size is a multiple of this."""

type QueryKeys = Mapping[str, str]


@dataclass(frozen=True)
class QueryResponse:
    matches: list[StudyMatch]
    is_truncated: bool
    """The PACS reported the truncation, or the response reached a known limit."""
    is_largest: bool
    """No response of this PACS was larger, so its size may be an unreported limit."""


@dataclass(frozen=True)
class _PrefixSplit:
    """A possibly truncated query that only PatientID can split further."""

    keys: QueryKeys
    matches: list[StudyMatch]
    has_required_key: Callable[[StudyMatch], bool] | None = None
    """Set if range queries have already returned the studies that satisfy it. A range matches no empty value."""


def format_date_range(first_date: date | None, last_date: date | None) -> str:
    """Format a DICOM date range. An open end also matches studies from a camera whose clock is ahead."""
    return "-".join(f"{bound:%Y%m%d}" if bound else "" for bound in (first_date, last_date))


class QuerySplitter:
    """Runs one study query. `matches` holds every match received, also after an exception."""

    def __init__(self, send_query: Callable[[QueryKeys], QueryResponse], keys: QueryKeys) -> None:
        self.matches: dict[StudyMatch, None] = {}
        self.inferred_limit: int | None = None
        """The match limit, if a silent truncation was confirmed."""
        self._send_query = send_query
        self._keys = dict(keys)
        self._is_truncation_reported = False
        self._first_match_count = 0
        self._prefix_splits: list[_PrefixSplit] = []
        self._unsplittable_count = 0
        self._remaining_prefix_queries = 0

    def collect_matches(self, first_date: date | None, last_date: date | None) -> bool:
        """Collect the matches in the date range, or of any date or none if both bounds are None.

        Returns:
            False if the result may be incomplete.
        """
        keys = self._keys
        if first_date or last_date:
            keys = keys | {"StudyDate": format_date_range(first_date or MIN_STUDY_DATE, last_date)}
        matches = self._find_splittable_matches(keys)
        if matches is None:
            return True
        self._first_match_count = len(self.matches)
        self._split_by_date(keys, first_date or MIN_STUDY_DATE, last_date, matches)
        if "StudyDate" not in keys:
            self._prefix_splits.append(_PrefixSplit(keys, matches, lambda match: match.study.date is not None))
        # A split by PatientID takes many queries, so it needs evidence of a limit.
        for split in self._prefix_splits:
            if self._is_truncation_confirmed() or (len(matches) >= ROUND_MATCH_COUNT and not split.has_required_key):
                self._run_prefix_split(split)
        if self._is_truncation_confirmed() and not self._is_truncation_reported:
            self.inferred_limit = len(matches)
        return not (
            self._unsplittable_count and (self._is_truncation_confirmed() or len(matches) % ROUND_MATCH_COUNT == 0)
        )

    def _is_truncation_confirmed(self) -> bool:
        return self._is_truncation_reported or len(self.matches) > self._first_match_count

    def _find_splittable_matches(self, keys: QueryKeys) -> list[StudyMatch] | None:
        """Send one query and accumulate its matches. Return them if the response may be truncated, and else None."""
        response = self._send_query(keys)
        self.matches |= dict.fromkeys(response.matches)
        self._is_truncation_reported |= response.is_truncated
        may_be_truncated = response.is_truncated or (response.is_largest and not self._is_truncation_reported)
        return response.matches if may_be_truncated else None

    def _split_by_date(
        self, keys: QueryKeys, first_date: date, last_date: date | None, matches: list[StudyMatch]
    ) -> None:
        dates = [match.study.date for match in matches if match.study.date]
        upper_bound = last_date or date.max
        is_key_ignored = "StudyDate" in keys and not all(first_date <= value <= upper_bound for value in dates)
        if is_key_ignored or (matches and not dates and "StudyDate" in keys):
            self._prefix_splits.append(_PrefixSplit(keys, matches))
            return
        if first_date == last_date:
            self._split_single_date(keys, matches)
            return
        ordinals = [value.toordinal() - offset for value in dates for offset in (0, 1)]
        default_ordinal = (first_date.toordinal() + (last_date or date.today()).toordinal()) // 2
        pivot = _select_pivot(ordinals, first_date.toordinal(), upper_bound.toordinal(), default_ordinal)
        if pivot is None:
            self._add_prefix_split(_PrefixSplit(keys, matches))
            return
        pivot_date = date.fromordinal(pivot)
        for start_date, end_date in ((pivot_date + timedelta(days=1), last_date), (first_date, pivot_date)):
            if self._unsplittable_count >= MAX_UNSPLITTABLE_QUERIES:
                return
            part_keys = {**keys, "StudyDate": format_date_range(start_date, end_date)}
            if (part_matches := self._find_splittable_matches(part_keys)) is not None:
                self._split_by_date(part_keys, start_date, end_date, part_matches)

    def _split_single_date(self, keys: QueryKeys, matches: list[StudyMatch]) -> None:
        if matches and all(match.second_of_day is None for match in matches):
            self._prefix_splits.append(_PrefixSplit(keys, matches))
            return
        try:
            self._split_by_time(keys, 0, SECONDS_PER_DAY, matches)
        except PacsTransientError:
            raise
        except PacsRequestError:  # Azure refuses StudyTime as a matching key.
            self._prefix_splits.append(_PrefixSplit(keys, matches))
        else:
            self._prefix_splits.append(_PrefixSplit(keys, matches, lambda match: match.second_of_day is not None))

    def _split_by_time(self, keys: QueryKeys, start_second: int, end_second: int, matches: list[StudyMatch]) -> None:
        """Bisect a time range. The parts share their boundary, so that a fractional second is in one of them."""
        seconds = [match.second_of_day for match in matches if match.second_of_day is not None]
        candidates = [second + offset for second in seconds for offset in (-1, 1)]
        pivot = _select_pivot(candidates, start_second + 1, end_second, (start_second + end_second) // 2)
        is_key_ignored = not all(start_second <= second <= end_second for second in seconds)
        if pivot is None or is_key_ignored or (matches and not seconds):
            self._add_prefix_split(_PrefixSplit(keys, matches))
            return
        for part_start, part_end in ((start_second, pivot), (pivot, end_second)):
            if self._unsplittable_count >= MAX_UNSPLITTABLE_QUERIES:
                return
            part_keys = {**keys, "StudyTime": f"{_format_time(part_start)}-{_format_time(part_end)}"}
            if (part_matches := self._find_splittable_matches(part_keys)) is not None:
                self._split_by_time(part_keys, part_start, part_end, part_matches)

    def _add_prefix_split(self, split: _PrefixSplit) -> None:
        """Defer `split`. A PACS that returns no match even for the narrowest range is out of resources."""
        if split.matches:
            self._prefix_splits.append(split)
        else:
            self._unsplittable_count += 1

    def _run_prefix_split(self, split: _PrefixSplit) -> None:
        self._remaining_prefix_queries = MAX_PREFIX_QUERIES
        patient_ids = (match.study.patient.identifier for match in self.matches)
        characters = (set("".join(patient_ids)) | set(string.digits)) - WILDCARD_CHARACTERS
        if split.has_required_key is None:
            is_complete = self._unsplittable_count < MAX_UNSPLITTABLE_QUERIES and self._split_by_patient_id(
                split.keys, "", split.matches, characters | set(PATIENT_ID_CHARACTERS)
            )
        else:
            # A PACS that has returned no study without the key is not required to support this split.
            try:
                is_complete = self._split_by_patient_id(split.keys, "", split.matches, characters)
            except PacsTransientError:
                raise
            except PacsRequestError:
                is_complete = False
            is_complete |= all(map(split.has_required_key, self.matches))
        self._unsplittable_count += not is_complete

    def _split_by_patient_id(
        self, keys: QueryKeys, prefix: str, matches: list[StudyMatch], characters: Collection[str]
    ) -> bool:
        """Query `prefix` followed by each of `characters`, recursively. Return False if a match may be missing."""
        patient_ids = [match.study.patient.identifier for match in matches]
        if not all(value.lower().startswith(prefix.lower()) for value in patient_ids):
            self._remaining_prefix_queries = 0  # The PACS ignores the key.
        if prefix and not matches:
            self._remaining_prefix_queries = 0
        is_complete = all(patient_ids)
        # Trailing spaces are insignificant, so a prefix that ends in one is no ID.
        patterns = [prefix] if prefix.strip() and not prefix.endswith(" ") else []
        for pattern in (*patterns, *(f"{prefix}{character}*" for character in sorted(characters))):
            if self._remaining_prefix_queries <= 0:
                return False
            self._remaining_prefix_queries -= 1
            if (part_matches := self._find_splittable_matches({**keys, "PatientID": pattern})) is not None:
                is_complete &= pattern != prefix and self._split_by_patient_id(
                    keys, pattern[:-1], part_matches, characters
                )
        return is_complete


def _select_pivot(candidates: Collection[int], start: int, stop: int, default: int) -> int | None:
    """Return the median of the `candidates` in [start, stop), using `default` if there are none. None if none fits."""
    values: Iterable[int] = candidates or [default]
    values_in_range = [value for value in values if start <= value < stop]
    return median_low(values_in_range) if values_in_range else None


def _format_time(second_of_day: int) -> str:
    """Format a bound of a time range as HHMMSS, or as an open bound at either end of the day."""
    if not 0 < second_of_day < SECONDS_PER_DAY:
        return ""
    return f"{second_of_day // 3600:02}{second_of_day // 60 % 60:02}{second_of_day % 60:02}"
