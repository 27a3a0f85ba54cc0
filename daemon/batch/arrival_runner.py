"""The batch's steps, applied to photographs as they arrive."""

import logging
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import partial

from daemon.batch.crash_guard import CrashGuard
from daemon.batch.discovery import StudyDiscovery, group_studies_by_uid
from daemon.batch.reservations import reserve_photographs
from daemon.batch.runner import BatchRunner
from daemon.compute.pipeline import AnalysisPipeline, PhotographOutcome
from daemon.errors import PacsRequestError, SkippedPhotographError, UnreadableError
from storage.domain.dicom_entities import StudyQuery
from storage.domain.work_items import PendingPhotograph
from storage.repositories.arrivals import list_unretrieved_photographs, mark_arrived

RELISTING_BACKOFF_FACTOR = 0.05
MAX_RELISTING_INTERVAL = timedelta(minutes=2)

logger = logging.getLogger(__name__)


@dataclass
class PolledStudy:
    """The instances of a study are listed less often the longer it is unchanged, which bounds the load on the PACS."""

    changed_at: datetime
    listed_at: datetime
    instance_uids: frozenset[str] = frozenset()

    def is_listing_due(self, now: datetime) -> bool:
        interval = min((self.listed_at - self.changed_at) * RELISTING_BACKOFF_FACTOR, MAX_RELISTING_INTERVAL)
        return not self.listed_at <= now < self.listed_at + interval


@dataclass
class PollState:
    day: date
    studies: dict[tuple[str, str], PolledStudy] = field(default_factory=dict)
    """By PACS name and Study Instance UID."""


class ArrivalRunner(BatchRunner):
    def analyse_archived_photograph(self, photograph: PendingPhotograph, pipeline: AnalysisPipeline) -> bool:
        """Analyse a reserved photograph without contacting a PACS. Return False if its archived source is unusable."""
        crash_guard = CrashGuard(self._store, self.run_state)
        with crash_guard:
            crash_guard.record_start(photograph.id)
            job = self._retrieve_job(photograph)
            for outcome in pipeline.process_jobs([job] if job else []):
                self._record_outcome(outcome)
            crash_guard.record_end(photograph.id)
        counters = self.run_state.counters
        return bool(counters.analysed or counters.skipped or counters.failed)

    def poll_studies(self, state: PollState) -> None:
        """Archive the new photographs of `state.day`, for the arrival worker. The search cursors are not advanced."""
        with self._open_connections():
            self._discover_studies(partial(self._poll_pacs, state))

    def _poll_pacs(self, state: PollState, discovery: StudyDiscovery) -> None:
        now = self._context.clock()
        studies = discovery.find_studies(StudyQuery(state.day, state.day))
        studies_by_uid = group_studies_by_uid(studies)
        polled_by_uid = {
            uid: state.studies.setdefault((discovery.pacs_name, uid), PolledStudy(now, now)) for uid in studies_by_uid
        }
        due_studies = [study for study in studies if polled_by_uid[study.uid].is_listing_due(now)]
        due_studies.sort(key=lambda study: polled_by_uid[study.uid].changed_at, reverse=True)
        for study, instances in discovery.iterate_study_instances(due_studies):
            polled = polled_by_uid[study.uid]
            polled.listed_at = now
            instance_uids = polled.instance_uids | {instance.uid for instance in instances}
            if instance_uids != polled.instance_uids:
                if not discovery.register_study(study, instances, studies_by_uid[study.uid]):
                    continue
                polled.changed_at = now
                polled.instance_uids = instance_uids
            list_photographs = partial(list_unretrieved_photographs, pacs=discovery.pacs_name, study_uid=study.uid)
            with reserve_photographs(self._context, list_photographs) as photographs:
                for photograph in photographs:
                    self._retrieve_arrival(photograph)

    def _retrieve_arrival(self, photograph: PendingPhotograph) -> None:
        with self._store.begin_write() as unit:
            mark_arrived(unit, photograph.id)
        crash_guard = CrashGuard(self._store, self.run_state)
        with crash_guard:
            crash_guard.record_start(photograph.id)
            try:
                self._retriever.load_source(photograph, self._available_clients[photograph.pacs])
            except (SkippedPhotographError, UnreadableError) as error:
                self._record_outcome(PhotographOutcome.from_error(photograph, error))
            except PacsRequestError as error:
                # A PACS may list an instance before it can serve it. Only batch runs count failed retrievals.
                logger.warning("Photograph %d was not retrieved: %s", photograph.id, error)
            crash_guard.record_end(photograph.id)
