"""Queries one PACS for studies, and registers their instances in the database."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import date, timedelta

from daemon.batch.filters import get_listing_exclusion_reason
from daemon.context import SiteContext
from daemon.delivery.identity_check import follow_rejection_notes, reconcile_study
from daemon.errors import PacsRequestError
from daemon.pacs import PacsClient
from daemon.run_state import BatchRunState
from storage.domain.dicom_entities import InstanceReference, Study, StudyQuery
from storage.repositories.batch_runs import find_first_start_time, find_last_success_time
from storage.repositories.cases import list_queued_study_uids
from storage.repositories.patients import (
    has_matching_case,
    list_missing_study_uids,
)
from storage.repositories.photographs import register_instances
from storage.repositories.search_cursors import find_last_search_date, set_last_search_date
from storage.repositories.study_inventory import has_baseline

MAX_RECHECKED_STUDIES = 500
"""The number of queued cases, of any age, that each incremental search checks for a patient correction."""

logger = logging.getLogger(__name__)


def group_studies_by_uid(studies: list[Study]) -> dict[str, list[Study]]:
    """Group query responses by study. A study has one for each patient under whom it is listed."""
    studies_by_uid = defaultdict(list)
    for study in studies:
        studies_by_uid[study.uid].append(study)
    return studies_by_uid


class StudyDiscovery:
    def __init__(self, pacs_client: PacsClient, context: SiteContext, run_state: BatchRunState) -> None:
        self.pacs_name = pacs_client.pacs_settings.name
        self._pacs_client = pacs_client
        self._context = context
        self._store = context.store
        self._run_state = run_state
        self.is_complete = True
        self.registered_study_uids: set[str] = set()

    def get_search_start_date(self) -> date:
        """Return the date `look_back_days` before the last complete search, since studies arrive late and in parts."""
        today = self._get_today()
        with self._store.begin_read() as unit:
            last_search_date = find_last_search_date(unit, self.pacs_name) or today
            if last_search_date > today:  # The clock was ahead, so the searches since then covered the wrong dates.
                last_search_date = self._context.settings.schedule.get_local_date(
                    find_last_success_time(unit) or unit.now
                )
            reference_date = min(last_search_date, today)
            # A clock that is or was behind must not extend the window over the baseline. If instead the first run had
            # a clock that was ahead, the window is empty and the full listing finds the new studies.
            has_inventory = self._pacs_client.pacs_settings.full_listing and has_baseline(unit, self.pacs_name)
            if has_inventory and (first_start_time := find_first_start_time(unit)):
                reference_date = max(reference_date, self._context.settings.schedule.get_local_date(first_start_time))
        return reference_date - timedelta(self._context.settings.schedule.look_back_days)

    def run_incremental_search(self, since: date | None) -> None:
        """Register the studies from `since` or the search start date; advance the cursor if none can be missing."""
        today = self._get_today()
        start_date = self.get_search_start_date()
        with self._store.begin_write() as unit:
            # If the first search fails, the next one must still start at this one's start date.
            if find_last_search_date(unit, self.pacs_name) is None:
                set_last_search_date(unit, self.pacs_name, today)
        listed_study_uids = self.register_studies(StudyQuery(since or start_date))
        if self.is_complete and (since or start_date) <= start_date:
            with self._store.begin_write() as unit:
                set_last_search_date(unit, self.pacs_name, today)
        self._recheck_queued_studies(listed_study_uids)

    def register_studies(self, query: StudyQuery) -> set[str]:
        """Register the instances of the studies that match `query`, and return the studies' UIDs."""
        studies = self.find_studies(query)
        self._register_instances(studies, verify_headers=bool(query.accession))
        return {study.uid for study in studies}

    def find_studies(self, query: StudyQuery) -> list[Study]:
        """Return the matches. If the response is incomplete, record an error and return those that were received."""
        studies = []
        try:
            for study in self._pacs_client.find_studies(query):
                studies.append(study)
        except PacsRequestError as error:
            self._record_incomplete_search(error)
        return studies

    def iterate_study_instances(self, studies: list[Study]) -> Iterator[tuple[Study, list[InstanceReference]]]:
        """Yield each study with its instances. A study whose query fails is recorded as an error and omitted."""
        for study in studies:
            if self._run_state.should_stop():
                self.is_complete = False
                return
            try:
                yield study, self._pacs_client.find_instances(study)
            except PacsRequestError as error:
                self._record_incomplete_search(error)

    def _recheck_queued_studies(self, listed_study_uids: Collection[str]) -> None:
        with self._store.begin_read() as unit:
            queued_study_uids = list_queued_study_uids(unit, self.pacs_name, MAX_RECHECKED_STUDIES)
            missing_study_uids = list_missing_study_uids(unit, self.pacs_name)
        for study_uid in dict.fromkeys([*missing_study_uids, *queued_study_uids]):
            if study_uid in listed_study_uids or self._run_state.should_stop():
                continue
            try:
                studies = self._pacs_client.find_studies_by_uid(study_uid)
                with self._store.begin_read() as unit:
                    is_unchanged = all(has_matching_case(unit, self.pacs_name, study) for study in studies)
                if study_uid in missing_study_uids or not is_unchanged:
                    self._register_instances(studies)
            except PacsRequestError as error:
                self._run_state.record_error(error)

    def _register_instances(self, studies: list[Study], *, verify_headers: bool = False) -> None:
        studies_by_uid = group_studies_by_uid(studies)
        for study, instances in self.iterate_study_instances(studies):
            self.register_study(study, instances, studies_by_uid[study.uid], verify_headers=verify_headers)

    def register_study(
        self,
        study: Study,
        instances: list[InstanceReference],
        listed_studies: list[Study],
        *,
        verify_headers: bool = False,
    ) -> bool:
        """Follow the PACS's corrections, and register the new `instances`. Return False if an error was recorded.

        Args:
            listed_studies: One for each patient under whom the study is listed, including `study`.
            verify_headers: Retrieve the headers again even if the query responses show no change.
        """
        exclusion_reason = get_listing_exclusion_reason(study, self._context.settings.filter)
        try:
            reconcile_study(self._pacs_client, self._store, listed_studies, instances, force=verify_headers)
            with self._store.begin_write() as unit:
                new_instance_count = register_instances(unit, self.pacs_name, study, instances, exclusion_reason)
            if exclusion_reason:
                self._run_state.increment_counters(skipped=new_instance_count)
            else:
                follow_rejection_notes(self._pacs_client, self._store, study.uid)
        except PacsRequestError as error:
            self._record_incomplete_search(error)
            return False
        self.registered_study_uids.add(study.uid)
        return True

    def _record_incomplete_search(self, error: PacsRequestError) -> None:
        self.is_complete = False
        self._run_state.record_error(error)

    def _get_today(self) -> date:
        return self._context.settings.schedule.get_local_date(self._context.clock())
