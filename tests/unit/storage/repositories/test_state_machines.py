"""The photograph and delivery state machines, driven through the repositories on SQLite."""

import shutil
from contextlib import closing
from dataclasses import dataclass

import pytest
from sqlalchemy import func, select, update

from daemon.triage.case_rules import triage_case
from storage.database.engine import Database
from storage.domain.artifacts import ArchivedFile, ArtifactName, ResultArtifact
from storage.domain.dicom_entities import Eye, InstanceReference, PatientIdentity, Study, StudyQuery
from storage.domain.states import (
    DELIVERY_TRANSITIONS,
    MAX_RETRIEVAL_ATTEMPTS,
    MAX_TOTAL_RETRIEVAL_ATTEMPTS,
    PHOTOGRAPH_TRANSITIONS,
    DeliveryState,
    PhotographState,
    SkipReason,
)
from storage.domain.triage import Reason
from storage.errors import InvalidTransitionError, PhotographNotFoundError
from storage.models.screening import Case, Event, File, Photograph
from storage.repositories.cases import build_reason_condition
from storage.repositories.deliveries import (
    discard_damaged_file,
    enqueue_artifact,
    list_outbound_instances,
    list_priority_deliveries,
    mark_confirmed,
    mark_sent,
    record_missing_instance,
    record_store_failure,
    set_delivery_state,
)
from storage.repositories.photograph_queries import (
    list_outdated_photograph_ids,
    list_pending_photographs,
    list_retryable_photograph_ids,
    list_source_instances,
)
from storage.repositories.photographs import (
    mark_failed,
    mark_skipped,
    record_retrieval,
    record_retrieval_failure,
    register_instances,
    register_pushed_instance,
    reset_for_analysis,
)
from storage.repositories.results import list_superseded_results, record_result
from storage.repositories.unit_of_work import DataStore
from storage.repositories.withdrawal import withdraw_orphaned_results, withdraw_photographs, withdraw_superseded_result
from tests.support.result_summaries import create_result_summary

PACS = "main"
PHOTOGRAPH_ID = 1
RESULT_ID = 1
STUDY = Study("1.1", PatientIdentity(PACS, "P1", "Test^Patient", "19500101"), None, "A1", "")
INSTANCE = InstanceReference(STUDY.uid, "1.2", "1.3", "")
ARCHIVED_FILE = ArchivedFile("photographs/00000/1/file", "0" * 64, 1)


def flag_failed_photographs(case):
    failures = (photograph for photograph in case.photographs if photograph.state == PhotographState.FAILED)
    return [Reason.FAILED.create_flag(photograph.message) for photograph in failures]


@dataclass
class RepositoryHarness:
    store: DataStore

    def call_in_transaction(self, function, *arguments, **options):
        """Call a repository function in its own transaction."""
        with self.store.begin_write() as unit:
            return function(unit, *arguments, **options)

    def fetch_values(self, statement):
        with self.store.begin_read() as unit:
            return unit.session.scalars(statement).all()

    def get_value(self, column):
        [value] = self.fetch_values(select(column))
        return value

    def get_states(self):
        """Return the photograph's state, followed by the delivery states of its files."""
        statement = select(File.delivery_state).where(File.sop_uid.is_not(None)).order_by(File.id)
        return self.get_value(Photograph.state), *self.fetch_values(statement)

    def record_report(self, bundle_version="1"):
        """Record a result with one DICOM instance, and return the DUE instances."""
        artifact = ResultArtifact(ArtifactName.REPORT, ARCHIVED_FILE, f"2.{bundle_version}")
        self.call_in_transaction(record_result, PHOTOGRAPH_ID, bundle_version, create_result_summary(), [artifact])
        return self.call_in_transaction(list_outbound_instances, PHOTOGRAPH_ID)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    with closing(Database(directory)) as database, DataStore(database, flag_failed_photographs).begin_write() as unit:
        register_instances(unit, PACS, STUDY, [INSTANCE])
    return directory


@pytest.fixture
def harness(template_directory, tmp_path):
    """A database with one UNANALYSED photograph."""
    with closing(Database(shutil.copytree(template_directory, tmp_path / "archive"))) as database:
        yield RepositoryHarness(DataStore(database, flag_failed_photographs))


def test_transition_tables_cover_every_state():
    assert PHOTOGRAPH_TRANSITIONS.keys() == set(PhotographState)
    assert DELIVERY_TRANSITIONS.keys() == set(DeliveryState)


def test_photograph_without_errors_is_delivered_with_one_event_per_step(harness):
    harness.call_in_transaction(record_retrieval, PHOTOGRAPH_ID, ARCHIVED_FILE, STUDY, Eye.LEFT, "camera")
    assert harness.get_states() == (PhotographState.UNANALYSED,)
    [outbound] = harness.record_report()
    assert harness.get_states() == (PhotographState.UNSENT, DeliveryState.DUE)
    harness.call_in_transaction(mark_sent, outbound, needs_confirmation=True)
    assert harness.get_states() == (PhotographState.DELIVERED, DeliveryState.UNCONFIRMED)
    harness.call_in_transaction(mark_confirmed, [outbound])
    assert harness.get_states() == (PhotographState.DELIVERED, DeliveryState.DONE)
    actions = harness.fetch_values(select(Event.action).order_by(Event.id))
    assert actions == ["listed", "fetched", "analysed", "sent report.dcm", "confirmed report.dcm"]


def test_register_instances_already_registered_or_generated_adds_nothing(harness):
    harness.record_report()
    generated_instance = InstanceReference(STUDY.uid, "2.0", "2.1", "")
    assert harness.call_in_transaction(register_instances, PACS, STUDY, [INSTANCE, generated_instance]) == 0
    assert harness.fetch_values(select(Photograph.id)) == [PHOTOGRAPH_ID]


def test_list_source_instances_with_pushed_photograph_in_case_is_empty(harness):
    pushed_id = harness.call_in_transaction(
        register_pushed_instance, PACS, STUDY, InstanceReference(STUDY.uid, "1.2", "1.4", ""), "d"
    )
    assert harness.call_in_transaction(list_source_instances, PACS, PHOTOGRAPH_ID, whole_case=False) == [INSTANCE]
    assert harness.call_in_transaction(list_source_instances, PACS, PHOTOGRAPH_ID, whole_case=True) == []
    assert harness.call_in_transaction(list_source_instances, PACS, pushed_id, whole_case=False) == []


def test_record_retrieval_failure_at_limits_queues_case_and_then_stops_retries(harness):
    for attempt in range(1, MAX_TOTAL_RETRIEVAL_ATTEMPTS + 1):
        assert len(harness.call_in_transaction(list_pending_photographs, [PACS])) == 1
        assert harness.call_in_transaction(record_retrieval_failure, PHOTOGRAPH_ID, "Timeout.") == (
            attempt == MAX_RETRIEVAL_ATTEMPTS
        )
        assert (harness.get_value(Case.urgency) is not None) == (attempt >= MAX_RETRIEVAL_ATTEMPTS)
    assert harness.call_in_transaction(list_pending_photographs, [PACS]) == []
    assert harness.get_states() == (PhotographState.FAILED,)


def test_mark_skipped_with_current_result_keeps_photograph_delivered(harness):
    [outbound] = harness.record_report()
    harness.call_in_transaction(mark_sent, outbound, needs_confirmation=False)
    harness.call_in_transaction(reset_for_analysis, PHOTOGRAPH_ID, "engineer", "reprocess")
    harness.call_in_transaction(mark_skipped, PHOTOGRAPH_ID, "Excluded.", SkipReason.FILTERED)
    assert harness.get_states() == (PhotographState.DELIVERED, DeliveryState.DONE)
    assert harness.get_value(Photograph.skip_reason) is None


def test_reset_for_analysis_of_skipped_photograph_clears_skip_reason(harness):
    harness.call_in_transaction(mark_skipped, PHOTOGRAPH_ID, "Angiogram.", SkipReason.OTHER_EXAMINATION)
    assert harness.get_value(Photograph.skip_reason) == SkipReason.OTHER_EXAMINATION
    harness.call_in_transaction(reset_for_analysis, PHOTOGRAPH_ID, "engineer", "retry", retrieve_again=True)
    assert harness.get_value(Photograph.skip_reason) is None
    assert [pending.is_stale for pending in harness.call_in_transaction(list_pending_photographs, [PACS])] == [True]


def test_record_result_for_skipped_photograph_is_rejected_and_rolled_back(harness):
    harness.call_in_transaction(mark_skipped, PHOTOGRAPH_ID, "Excluded.")
    with pytest.raises(InvalidTransitionError, match="Photograph 1 cannot change state from SKIPPED to UNSENT"):
        harness.record_report()
    assert harness.get_states() == (PhotographState.SKIPPED,)


def test_mark_failed_for_erased_photograph_raises(harness):
    with pytest.raises(PhotographNotFoundError, match="Photograph 99"):
        harness.call_in_transaction(mark_failed, 99, "Unreadable.")


def test_reason_condition_with_reason_quoted_in_message_matches_only_the_flag(harness):
    harness.call_in_transaction(mark_failed, PHOTOGRAPH_ID, '"reason": "findings"')
    assert harness.fetch_values(select(Case.id).where(build_reason_condition(Reason.FAILED))) == [1]
    assert harness.fetch_values(select(Case.id).where(build_reason_condition(Reason.FINDINGS))) == []


def test_record_store_failure_keeps_instance_due_and_sets_message(harness):
    [outbound] = harness.record_report()
    harness.call_in_transaction(record_store_failure, outbound, "Out of resources.")
    assert harness.get_states() == (PhotographState.UNSENT, DeliveryState.DUE)
    assert harness.get_value(Photograph.message) == "Out of resources."
    assert harness.get_value(File.store_failure_count) == 1


def test_record_missing_instance_after_send_enqueues_it_again(harness):
    [outbound] = harness.record_report()
    harness.call_in_transaction(mark_sent, outbound, needs_confirmation=True)
    harness.call_in_transaction(record_missing_instance, outbound, "Not stored.")
    assert harness.get_states() == (PhotographState.UNSENT, DeliveryState.DUE)
    assert (harness.get_value(File.missing_count), harness.get_value(File.sent_at)) == (1, None)


@pytest.mark.parametrize("delivery_state", [DeliveryState.DECLINED, DeliveryState.WITHHELD])
def test_unsent_instance_must_return_to_due_before_it_is_sent(harness, delivery_state):
    [outbound] = harness.record_report()
    harness.call_in_transaction(set_delivery_state, outbound, delivery_state)
    assert harness.get_states() == (PhotographState.DELIVERED, delivery_state)
    with pytest.raises(InvalidTransitionError, match=f"from {delivery_state.name} to DONE"):
        harness.call_in_transaction(mark_sent, outbound, needs_confirmation=False)
    harness.call_in_transaction(set_delivery_state, outbound, DeliveryState.DUE)
    assert harness.get_states() == (PhotographState.UNSENT, DeliveryState.DUE)


def test_discard_damaged_file_then_analysis_in_one_transaction_replaces_it(harness):
    [outbound] = harness.record_report()
    replacement = ResultArtifact(ArtifactName.REPORT, ARCHIVED_FILE, "2.9")
    with harness.store.begin_write() as unit:
        discard_damaged_file(unit, outbound, "Checksum mismatch.")
        assert len(list_pending_photographs(unit, [PACS])) == 1
        record_result(unit, PHOTOGRAPH_ID, "1", create_result_summary(), [replacement])
    assert (harness.get_value(File.sop_uid), harness.get_value(File.result_id)) == ("2.9", RESULT_ID)


def test_enqueue_artifact_twice_enqueues_one_priority_delivery(harness):
    for _ in range(2):
        harness.call_in_transaction(
            enqueue_artifact, PHOTOGRAPH_ID, ResultArtifact("verdict-1.dcm", ARCHIVED_FILE, "3.1"), "reviewer"
        )
    assert harness.get_value(func.count(File.id)) == 1
    assert harness.call_in_transaction(list_priority_deliveries, [PACS]) == [PHOTOGRAPH_ID]


def test_mark_sent_after_withdrawal_leaves_instance_withdrawn(harness):
    [outbound] = harness.record_report()
    harness.call_in_transaction(withdraw_photographs, [PHOTOGRAPH_ID], "engineer", "Wrong patient.")
    harness.call_in_transaction(mark_sent, outbound, needs_confirmation=True)
    assert harness.get_states() == (PhotographState.FAILED, DeliveryState.WITHDRAWN)
    assert harness.get_value(Case.urgency) is not None


def test_withdraw_photograph_removes_flags_of_its_result_from_triage(harness):
    harness.store = DataStore(harness.store.database, triage_case)
    summary = create_result_summary().model_copy(update={"triage_flags": (Reason.FINDINGS.create_flag("Lesions."),)})
    harness.call_in_transaction(record_result, PHOTOGRAPH_ID, "1", summary, [])
    assert Reason.FINDINGS in {flag.reason for flag in harness.get_value(Case.triage_flags)}
    harness.call_in_transaction(withdraw_photographs, [PHOTOGRAPH_ID], "engineer", "Wrong patient.")
    assert {flag.reason for flag in harness.get_value(Case.triage_flags)} == {Reason.FAILED, Reason.MISSING_EYE}


@pytest.mark.parametrize("has_result", [True, False])
def test_withdrawn_photograph_with_any_message_is_not_retried_or_reprocessed(harness, has_result):
    if has_result:
        harness.record_report()
    harness.call_in_transaction(withdraw_orphaned_results, PHOTOGRAPH_ID)
    with harness.store.begin_write() as unit:
        unit.session.execute(update(Photograph).values(message="Reworded."))
    assert harness.call_in_transaction(list_retryable_photograph_ids, StudyQuery(), [PhotographState.FAILED]) == []
    assert harness.call_in_transaction(list_outdated_photograph_ids, StudyQuery(), "2") == []
    selected_ids = harness.call_in_transaction(list_outdated_photograph_ids, StudyQuery(accession=STUDY.accession), "2")
    assert selected_ids == ([PHOTOGRAPH_ID] if has_result else [])


def test_withdraw_superseded_result_keeps_photograph_eligible_for_reprocessing(harness):
    for bundle_version in ("1", "2"):
        harness.call_in_transaction(reset_for_analysis, PHOTOGRAPH_ID, "engineer", "reprocess")
        [outbound] = harness.record_report(bundle_version)
        assert harness.call_in_transaction(list_superseded_results, StudyQuery()) == []
        harness.call_in_transaction(mark_sent, outbound, needs_confirmation=False)
    assert harness.call_in_transaction(list_superseded_results, StudyQuery()) == [(PHOTOGRAPH_ID, RESULT_ID)]
    harness.call_in_transaction(withdraw_superseded_result, PHOTOGRAPH_ID, RESULT_ID, "engineer", "Superseded.")
    assert harness.get_states() == (PhotographState.DELIVERED, DeliveryState.WITHDRAWN, DeliveryState.DONE)
    assert harness.call_in_transaction(list_outdated_photograph_ids, StudyQuery(), "3") == [PHOTOGRAPH_ID]


def test_list_retryable_photograph_ids_includes_failed_photograph(harness):
    harness.call_in_transaction(mark_failed, PHOTOGRAPH_ID, "Unreadable.")
    assert harness.call_in_transaction(list_retryable_photograph_ids, StudyQuery(), [PhotographState.FAILED]) == [
        PHOTOGRAPH_ID
    ]
