"""One batch run: discover, retrieve, validate, analyse, archive and deliver."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import date, datetime
from functools import partial
from itertools import chain

from daemon.batch.crash_guard import CrashGuard
from daemon.batch.discovery import StudyDiscovery
from daemon.batch.inventory import StudyInventory
from daemon.batch.pacs_rename import follow_pacs_rename
from daemon.batch.reservations import reserve_photographs
from daemon.batch.retrieval import SourceRetriever
from daemon.compute.pipeline import AnalysisJob, AnalysisPipeline, PhotographOutcome, create_pipeline
from daemon.context import SiteContext
from daemon.delivery.send_queue import PacsSender
from daemon.errors import (
    EXPECTED_ERRORS,
    PacsRequestError,
    PacsUnavailableError,
    SettingsError,
    SkippedPhotographError,
    UnreadableError,
)
from daemon.pacs import PacsClient, create_pacs_client
from daemon.record_system.sender import MessageSender
from daemon.reporting.issuer import ReportIssuer
from daemon.results.builder import PhotographResult
from daemon.run_state import BatchRunState
from daemon.settings.compute import ComputeSettings
from daemon.settings.triage import TriageSettings
from monai_bundle.runtime.progress import ProgressReporter
from storage.domain.artifacts import ResultArtifact
from storage.domain.dicom_entities import StudyQuery
from storage.domain.result_summary import AnalysisStatus
from storage.domain.work_items import PendingPhotograph
from storage.errors import StorageError
from storage.repositories.batch_runs import finish_batch_run, start_batch_run
from storage.repositories.deliveries import (
    list_photograph_ids_to_deliver,
    list_priority_deliveries,
    list_refused_photograph_ids,
)
from storage.repositories.photograph_queries import list_pending_photographs, list_photograph_ids
from storage.repositories.photographs import mark_failed, mark_skipped, record_retrieval_failure
from storage.repositories.remediations import list_photograph_ids_to_remediate
from storage.repositories.results import choose_result_directory_name, list_result_file_names, record_result

type PipelineFactory = Callable[[ComputeSettings, TriageSettings, int], AnalysisPipeline]
"""The last argument is the number of photographs to analyse."""

logger = logging.getLogger(__name__)


class BatchRunner:
    """Executes one run. Expected errors are recorded in `run_state.errors` and are not raised.

    Once `stop_event` is set or `deadline` has passed, the photographs in progress are finished and the others stay
    pending.
    """

    def __init__(
        self,
        context: SiteContext,
        stop_event: threading.Event | None = None,
        deadline: datetime | None = None,
        *,
        create_pipeline: PipelineFactory = create_pipeline,
    ) -> None:
        self.run_state = BatchRunState(stop_event or threading.Event(), deadline)
        self._context = context
        self._settings = context.settings
        self._store = context.store
        self._create_pipeline = create_pipeline
        self._retriever = SourceRetriever(context)
        self._available_clients: dict[str, PacsClient] = {}
        self._senders: dict[str, PacsSender] = {}
        self._reservations = ExitStack()
        self.is_search_complete = False
        """Every PACS has answered the run's search in full, so the remaining work is in the database."""

    def run(self, since: date | None = None) -> BatchRunState:
        """Search each PACS, process everything pending, and record the run in the database.

        Args:
            since: The first study date to search. By default it is derived from each PACS's search cursor.
        """
        run_id = None
        with self._open_connections():
            with self._store.begin_write() as unit:
                new_run_id = start_batch_run(unit, unit.now)
            run_id = new_run_id  # Assigned only after the commit has succeeded.
            self._discover_studies(lambda discovery: self._search_all_dates(discovery, since))
            self._process_pending_photographs()
            for sender in self._senders.values():
                sender.submit_reencoding()
        if run_id is not None:
            # If this write fails, the run has either recorded the same error already or completed its work.
            with suppress(StorageError), self._store.begin_write() as unit:
                finish_batch_run(unit, run_id, unit.now, self.run_state.counters)
        return self.run_state

    def run_query(self, query: StudyQuery) -> BatchRunState:
        """Search for `query` unless it is empty, then process what is pending.

        A query with an accession number processes only that accession's photographs.
        """
        with self._open_connections():
            if query.is_empty:
                self.is_search_complete = True
            else:
                self._discover_studies(lambda discovery: discovery.register_studies(query))
            selected_ids = None
            if query.accession:
                with self._store.begin_read() as unit:
                    selected_ids = set(list_photograph_ids(unit, query))
            self._process_pending_photographs(selected_ids)
        return self.run_state

    def send_priority_deliveries(self) -> BatchRunState:
        """Send the due reports and rejection notes, which do not wait for a scheduled run."""
        with self._open_connections():
            self._run_on_each_sender(self._submit_priority_deliveries)
        return self.run_state

    def update_reports(self) -> BatchRunState:
        """Issue the reports of the cases that have changed, and send them with the messages that are due."""
        with self._open_connections():
            self._publish_reports(is_batch=False)
        return self.run_state

    def _submit_priority_deliveries(self, sender: PacsSender) -> None:
        with self._store.begin_read() as unit:
            photograph_ids = list_priority_deliveries(unit, sender.source_names)
        sender.submit_photographs(photograph_ids)

    def _publish_reports(self, *, is_batch: bool) -> None:
        message_sender = MessageSender(self._context, self.run_state)
        # An identity check of the first pass can correct a patient, which makes another version due.
        for is_first_pass in (True, False):
            ignores_delays = is_batch and is_first_pass
            issuer = ReportIssuer(self._context, self.run_state, waits_for_retakes=not is_batch)
            photograph_ids = issuer.issue_due_reports(ignores_delays=ignores_delays)
            for sender in self._senders.values():
                sender.submit_photographs(self._list_unsent_ids(sender, photograph_ids))
                sender.wait_until_idle()
            message_sender.send_due_messages(ignores_delays=ignores_delays)

    @contextmanager
    def _open_connections(self) -> Iterator[None]:
        """Create a client and a sender for each PACS, and record an expected error that ends the `with` block."""
        try:
            with ExitStack() as stack, self._reservations:
                for pacs_settings in self._settings.pacs:
                    pacs_client = create_pacs_client(pacs_settings, self._settings)
                    self._available_clients[pacs_settings.name] = stack.enter_context(pacs_client)
                    sender = PacsSender(pacs_settings, self._context, self.run_state)
                    self._senders[pacs_settings.name] = stack.enter_context(sender)
                yield
        except EXPECTED_ERRORS as error:
            self.run_state.record_error(error)

    @contextmanager
    def _isolate_outage(self, pacs_name: str) -> Iterator[None]:
        """Stop using a PACS that becomes unavailable in the `with` block, so that the others can continue."""
        try:
            yield
        except (PacsUnavailableError, SettingsError) as error:
            self.run_state.record_error(error)
            self._available_clients.pop(pacs_name).close()

    def _discover_studies(self, search: Callable[[StudyDiscovery], object]) -> None:
        incomplete_names = {pacs.name for pacs in self._settings.pacs if pacs.search}
        for pacs_name, pacs_client in list(self._available_clients.items()):
            if pacs_client.pacs_settings.search:
                with self.run_state.timer.measure_stage("find"), self._isolate_outage(pacs_name), pacs_client:
                    follow_pacs_rename(pacs_client, self._context)
                    search(discovery := StudyDiscovery(pacs_client, self._context, self.run_state))
                    if discovery.is_complete:
                        incomplete_names.remove(pacs_name)
        self.is_search_complete = not incomplete_names

    def _search_all_dates(self, discovery: StudyDiscovery, since: date | None) -> None:
        """Search the look-back window first, so that a slow or refused full listing does not delay recent studies."""
        discovery.run_incremental_search(since)
        pacs_client = self._available_clients[discovery.pacs_name]
        if pacs_client.pacs_settings.full_listing and not self.run_state.should_stop():
            StudyInventory(pacs_client, discovery, self._context, self.run_state).register_changed_studies()

    def _process_pending_photographs(self, selected_ids: Collection[int] | None = None) -> None:
        # Earlier runs' instances are sent first: that can reveal damaged files, which adds photographs to analyse.
        if selected_ids is None:
            self._run_on_each_sender(PacsSender.submit_confirmation)
        # Instances that the PACS has refused before go last, because their failures may open the circuit breaker.
        with self._store.begin_read() as unit:
            refused_ids = list_refused_photograph_ids(unit)
        self._run_on_each_sender(
            lambda sender: sender.submit_photographs(
                unsent_id for unsent_id in self._list_unsent_ids(sender, selected_ids) if unsent_id not in refused_ids
            )
        )
        crash_guard = CrashGuard(self._store, self.run_state)
        suspect_ids = crash_guard.triage_suspects()
        list_photographs = partial(
            list_pending_photographs, pacs_names=list(self._senders), photograph_ids=selected_ids
        )
        photographs = self._reservations.enter_context(reserve_photographs(self._context, list_photographs))
        self._process_photographs(
            [photograph for photograph in photographs if photograph.id not in suspect_ids], crash_guard
        )
        for sender in self._senders.values():
            unsent_ids = set(self._list_unsent_ids(sender, selected_ids))
            sender.submit_photographs(refused_id for refused_id in refused_ids if refused_id in unsent_ids)
        if refused_ids or suspect_ids:
            self._run_on_each_sender(lambda _: None)
            # Those sends may have revealed damaged files too.
            added_photographs = self._reservations.enter_context(reserve_photographs(self._context, list_photographs))
            last_photographs = [photograph for photograph in added_photographs if photograph.id in refused_ids]
            last_photographs += [photograph for photograph in photographs if photograph.id in suspect_ids]
            self._process_photographs(last_photographs, crash_guard, one_at_a_time=True)
        for sender in self._senders.values():
            sender.wait_until_idle()
        self._publish_reports(is_batch=True)
        for sender in self._senders.values():
            if sender.pacs_settings.confirm == "commitment":
                sender.submit_confirmation()

    def _run_on_each_sender(self, submit: Callable[[PacsSender], None]) -> None:
        for sender in self._senders.values():
            submit(sender)
        for sender in self._senders.values():
            sender.wait_until_idle()

    def _list_unsent_ids(self, sender: PacsSender, selected_ids: Collection[int] | None) -> list[int]:
        with self._store.begin_read() as unit:
            unsent_ids = list_photograph_ids_to_remediate(unit, sender.source_names)
            unsent_ids += list_photograph_ids_to_deliver(unit, sender.source_names)
        return [
            unsent_id for unsent_id in dict.fromkeys(unsent_ids) if selected_ids is None or unsent_id in selected_ids
        ]

    def _process_photographs(
        self, photographs: list[PendingPhotograph], crash_guard: CrashGuard, *, one_at_a_time: bool = False
    ) -> None:
        """Analyse and deliver `photographs`.

        Args:
            one_at_a_time: Finish each before retrieving the next, so that a crash is attributed to only one.
        """
        deferred_photographs = []
        groups = [[photograph] for photograph in photographs] if one_at_a_time else [photographs]
        for sender in self._senders.values():
            sender.is_retrieval_active = True
        with (
            crash_guard,
            self._create_pipeline(self._settings.compute, self._settings.triage, len(photographs)) as pipeline,
            ProgressReporter("Photographs", len(photographs)) as progress,
        ):
            job_iterators = (self._retrieve_jobs(group, crash_guard, progress) for group in groups)
            for outcome in chain.from_iterable(map(pipeline.process_jobs, job_iterators)):
                self.run_state.record_progress()
                self._record_outcome(outcome)
                photograph = outcome.key
                crash_guard.record_end(photograph.id)
                if outcome.result and self._can_deliver_during_retrieval(photograph):
                    self._get_sender(photograph).submit_photographs([photograph.id])
                elif outcome.result:
                    deferred_photographs.append(photograph)
                progress.advance()
            if pipeline.device_error:
                self.run_state.record_error(pipeline.device_error)
        for pacs_client in self._available_clients.values():
            pacs_client.close()
        for sender in self._senders.values():
            sender.is_retrieval_active = False
        for photograph in deferred_photographs:
            self._get_sender(photograph).submit_photographs([photograph.id])

    def _retrieve_jobs(
        self, photographs: Iterable[PendingPhotograph], crash_guard: CrashGuard, progress: ProgressReporter
    ) -> Iterator[AnalysisJob[PendingPhotograph]]:
        """Retrieve each photograph when the pipeline asks for its next job, which bounds the memory in use."""
        for photograph in self._retriever.iterate_with_frames(photographs):
            if self.run_state.should_stop():
                return
            if photograph.source or photograph.pacs in self._available_clients:
                crash_guard.record_start(photograph.id)
            if job := self._retrieve_job(photograph):
                yield job
            else:
                crash_guard.record_end(photograph.id)
                progress.advance()

    def _retrieve_job(self, photograph: PendingPhotograph) -> AnalysisJob[PendingPhotograph] | None:
        with self.run_state.timer.measure_stage("fetch"), self._isolate_outage(photograph.pacs):
            try:
                if source := self._retriever.load_source(photograph, self._available_clients.get(photograph.pacs)):
                    return AnalysisJob(photograph, source.header, source.image)
            except (SkippedPhotographError, UnreadableError) as error:
                self._record_outcome(PhotographOutcome.from_error(photograph, error))
            except PacsRequestError as error:
                logger.warning("Photograph %d was not retrieved: %s", photograph.id, error)
                with self._store.begin_write() as unit:
                    has_failed = record_retrieval_failure(unit, photograph.id, str(error))
                self.run_state.increment_counters(failed=has_failed)
        return None

    def _record_outcome(self, outcome: PhotographOutcome[PendingPhotograph]) -> None:
        photograph_id = outcome.key.id
        if outcome.result:
            self._archive_result(photograph_id, outcome.result)
            self.run_state.timer.add_durations(outcome.stage_seconds)
            self.run_state.increment_counters(analysed=1, flagged=outcome.result.summary.flagged)
        elif outcome.status == AnalysisStatus.SKIPPED:
            logger.info("Photograph %d is skipped: %s", photograph_id, outcome.message)
            with self._store.begin_write() as unit:
                mark_skipped(unit, photograph_id, outcome.message, outcome.skip_reason)
            self.run_state.increment_counters(skipped=1)
        else:
            logger.warning("Photograph %d failed: %s", photograph_id, outcome.message)
            with self._store.begin_write() as unit:
                mark_failed(unit, photograph_id, outcome.message)
            self.run_state.increment_counters(failed=1)

    def _archive_result(self, photograph_id: int, result: PhotographResult) -> None:
        """Write the result's files, then record them. A file that is already recorded is never overwritten."""
        bundle_version = result.summary.bundle_version
        with self.run_state.timer.measure_stage("archive"):
            with self._store.begin_read() as unit:
                existing_names = list_result_file_names(unit, photograph_id, bundle_version)
                directory_name = choose_result_directory_name(unit, photograph_id, bundle_version)
            artifacts = [
                ResultArtifact(
                    file.name,
                    self._context.archive.write_file(photograph_id, f"{directory_name}/{file.name}", file.content),
                    file.sop_uid,
                )
                for file in result.files
                if file.name not in existing_names
            ]
            with self._store.begin_write() as unit:
                record_result(unit, photograph_id, bundle_version, result.summary, artifacts)

    def _can_deliver_during_retrieval(self, photograph: PendingPhotograph) -> bool:
        """Return True if both the source and the destination allow a second association: delivery uses both."""
        source = self._settings.get_pacs(photograph.pacs)
        destination = self._settings.get_destination(photograph.pacs)
        return source.max_associations > 1 and destination.max_associations > 1

    def _get_sender(self, photograph: PendingPhotograph) -> PacsSender:
        return self._senders[self._settings.get_destination(photograph.pacs).name]
