"""Finds the studies that a date query misses, by comparing a listing of all dates with the previous listing.

The first listing is the baseline: its studies predate the installation, and are screened only if they are within the
look-back window, are requested, or gain a photograph.
"""

import hashlib
import heapq
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from itertools import batched

from daemon.batch.discovery import StudyDiscovery
from daemon.context import SiteContext
from daemon.errors import PacsRequestError
from daemon.pacs import PacsClient
from daemon.pacs.client import TruncatedResponseError
from daemon.pacs.study_matches import StudyMatch
from daemon.run_state import BatchRunState
from storage.domain.batch_runs import InventoryEntry
from storage.domain.dicom_entities import Study
from storage.repositories.study_inventory import (
    has_baseline,
    list_registered_study_uids,
    load_inventory,
    mark_baseline_complete,
    save_inventory_entries,
)

MAX_ROTATED_STUDIES = 500
"""Each run lists the instances of this many unchanged studies, since a count does not show a replaced photograph."""
MAX_UNCOUNTED_STUDIES = 1000
"""Each run lists the instances of this many of the latest studies for which the PACS returns no instance count."""
ENTRIES_PER_TRANSACTION = 500
MIN_TIMESTAMP = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class _Listing:
    """One Study Instance UID in the current listing."""

    studies: list[Study]
    """One for each patient under whom it is listed."""
    entry: InventoryEntry

    @property
    def uid(self) -> str:
        return self.studies[0].uid

    @property
    def study_date(self) -> date:
        return self.studies[0].date or date.min


class StudyInventory:
    """Runs once, after `discovery` has searched the look-back window."""

    def __init__(
        self, pacs_client: PacsClient, discovery: StudyDiscovery, context: SiteContext, run_state: BatchRunState
    ) -> None:
        self._pacs_client = pacs_client
        self._discovery = discovery
        self._store = context.store
        self._run_state = run_state
        self._pacs_name = discovery.pacs_name
        with self._store.begin_read() as unit:
            self._has_baseline = has_baseline(unit, self._pacs_name)
            self._entries = load_inventory(unit, self._pacs_name)
            self._registered_uids = list_registered_study_uids(unit, self._pacs_name)

    def register_changed_studies(self) -> None:
        """Register the instances of new and changed studies, and of a rotating sample of the others."""
        listings, is_finished = self._list_studies()
        if not self._has_baseline:
            self._extend_baseline(listings, is_finished=is_finished)
        changed_listings: list[_Listing] = []
        unchanged_listings: list[_Listing] = []
        for listing in sorted(listings, key=lambda listing: listing.study_date, reverse=True):
            (changed_listings if self._has_changed(listing) else unchanged_listings).append(listing)
        for listing in (*changed_listings, *self._select_rechecked_listings(unchanged_listings)):
            if self._run_state.should_stop():
                return
            self._check_study(listing)

    def _list_studies(self) -> tuple[list[_Listing], bool]:
        """Return the PACS's studies, and whether the listing went as far as the PACS allows."""
        matches_by_uid: dict[str, dict[StudyMatch, None]] = defaultdict(dict)
        is_finished = True
        try:
            for match in self._pacs_client.find_all_studies():
                matches_by_uid[match.study.uid][match] = None
        except PacsRequestError as error:
            self._run_state.record_error(error)
            is_finished = isinstance(error, TruncatedResponseError) and bool(matches_by_uid)
        return [_build_listing(list(matches)) for uid, matches in matches_by_uid.items() if uid], is_finished

    def _extend_baseline(self, listings: list[_Listing], *, is_finished: bool) -> None:
        new_entries = (
            replace(listing.entry, is_baseline=True)
            for listing in listings
            if listing.entry.uid_digest not in self._entries
        )
        for entries in batched(new_entries, ENTRIES_PER_TRANSACTION, strict=False):
            with self._store.begin_write() as unit:
                save_inventory_entries(unit, self._pacs_name, entries)
            self._entries |= {entry.uid_digest: entry for entry in entries}
        if is_finished:
            with self._store.begin_write() as unit:
                mark_baseline_complete(unit, self._pacs_name)

    def _has_changed(self, listing: _Listing) -> bool:
        previous = self._entries.get(listing.entry.uid_digest)
        return (
            previous is None
            or previous.patient_digest != listing.entry.patient_digest
            or previous.instance_count != listing.entry.instance_count
        )

    def _select_rechecked_listings(self, listings: list[_Listing]) -> list[_Listing]:
        """Select from `listings`, which are in descending order of date, those whose instances are listed anyway."""
        now = self._store.clock()

        def get_check_time(listing: _Listing) -> datetime:
            checked_at = self._entries[listing.entry.uid_digest].checked_at
            return checked_at if checked_at and checked_at <= now else MIN_TIMESTAMP

        candidates = [listing for listing in listings if listing.uid not in self._discovery.registered_study_uids]
        uncounted = [listing for listing in candidates if listing.entry.instance_count is None][:MAX_UNCOUNTED_STUDIES]
        rotated = heapq.nsmallest(MAX_ROTATED_STUDIES, candidates, key=get_check_time)
        return list({listing.uid: listing for listing in (*uncounted, *rotated)}.values())

    def _check_study(self, listing: _Listing) -> None:
        """List a study's instances, and register them unless it stays in the baseline.

        The entry is saved last, so that the next run repeats a check that failed or was interrupted.
        """
        study_instances = list(self._discovery.iterate_study_instances(listing.studies))
        if len(study_instances) < len(listing.studies):
            return
        entry = replace(listing.entry, photograph_count=len(study_instances[0][1]), checked_at=self._store.clock())
        previous = self._entries.get(entry.uid_digest)
        is_registered = listing.uid in self._registered_uids
        if previous and previous.is_baseline and not is_registered and not _has_gained_photograph(previous, entry):
            entry = replace(entry, is_baseline=True)
        else:
            for study, instances in study_instances:
                if not self._discovery.register_study(study, instances, listing.studies):
                    return
        with self._store.begin_write() as unit:
            save_inventory_entries(unit, self._pacs_name, [entry])


def _has_gained_photograph(previous: InventoryEntry, current: InventoryEntry) -> bool:
    """Compare the photograph counts or, if the study's photographs were never counted, the instance counts."""
    if previous.photograph_count is not None:
        return (current.photograph_count or 0) > previous.photograph_count
    return previous.instance_count is not None and (current.instance_count or 0) > previous.instance_count


def _build_listing(matches: list[StudyMatch]) -> _Listing:
    studies = [match.study for match in matches]
    study_uid = studies[0].uid
    patients = sorted(
        f"{patient.issuer}\0{patient.identifier}\0{patient.name}\0{patient.birth_date}"
        for patient in (study.patient for study in studies)
    )
    instance_count = sum(match.instance_count or 0 for match in matches) or None
    entry = InventoryEntry(_compute_digest(study_uid), _compute_digest(study_uid, *patients), instance_count)
    return _Listing(studies, entry)


def _compute_digest(*values: str) -> str:
    return hashlib.blake2b("\0".join(values).encode(errors="replace"), digest_size=16).hexdigest()
