"""Storage commitment reports that arrive after the batch, and callers that leave associations open."""

import threading
from contextlib import contextmanager
from datetime import timedelta

import pytest
from pydicom import uid
from pynetdicom import AE, build_context, build_role, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance, Verification

from daemon.pacs.dimse_client import DimseClient
from daemon.pacs.storage_scp import run_storage_scp
from daemon.service.scheduler import run_scheduler
from storage.dicom.common import create_dataset
from tests.support.batch_harness import build_dimse_section
from tests.support.orthanc import find_free_port


@pytest.fixture
def commitment_requests(faulty_pacs):
    """Make `faulty_pacs` accept each N-ACTION without reporting, and return the list of its requests."""
    requests = []

    def handle_action(event):
        requests.append(event.action_information)
        return 0, None

    [server] = faulty_pacs.application_entity._servers
    server.contexts.append(build_context(StorageCommitmentPushModel))
    server.bind(evt.EVT_N_ACTION, handle_action)
    return requests


@pytest.fixture
def harness(create_batch_harness, faulty_pacs, monkeypatch):
    """The wait for a report is zero, whatever the timeout of the other responses."""
    initialize_client = DimseClient.__init__

    def initialize_without_wait(client, *arguments):
        initialize_client(client, *arguments)
        client._report_timeout_seconds = 0

    monkeypatch.setattr(DimseClient, "__init__", initialize_without_wait)
    return create_batch_harness(
        build_dimse_section(faulty_pacs, confirm="commitment"),
        listener={"host": "127.0.0.1", "port": find_free_port(), "cameras": ["CAMERA"], "associations": 2},
        schedule={"cron": "0 0 29 2 *"},
    )


@contextmanager
def open_association(harness, calling_ae_title):
    caller = AE(calling_ae_title)
    caller.add_requested_context(Verification)
    caller.add_requested_context(StorageCommitmentPushModel)
    roles = [build_role(StorageCommitmentPushModel, scp_role=True)] if calling_ae_title == "DEMO" else []
    association = caller.associate("127.0.0.1", harness.settings.listener.port, ae_title="FUNDUSD", ext_neg=roles)
    try:
        yield association
    finally:
        association.release()


def send_report(harness, **sequences):
    report = create_dataset(TransactionUID=uid.generate_uid(), **sequences)
    with open_association(harness, "DEMO") as association:
        status, _ = association.send_n_event_report(
            report, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
    return status.Status


def test_commitment_report_after_batch_confirms_committed_and_resends_failed_instances(
    harness, faulty_pacs, commitment_requests, single_photograph_study
):
    assert harness.run_batch().errors == []
    failed_reference, *committed_references = commitment_requests[-1].ReferencedSOPSequence
    with run_storage_scp(harness.settings):
        assert send_report(harness, ReferencedSOPSequence=committed_references) == 0x0213
    with run_scheduler(harness.context, threading.Event(), print):
        assert send_report(harness, ReferencedSOPSequence=committed_references) == 0
        assert send_report(harness, FailedSOPSequence=[failed_reference]) == 0

    harness.run_batch()

    assert list(commitment_requests[-1].ReferencedSOPSequence) == [failed_reference]
    resent_uids = [sop_uid for sop_uid, store_count in faulty_pacs.store_counts.items() if store_count > 1]
    assert resent_uids == [failed_reference.ReferencedSOPInstanceUID]


@pytest.mark.usefixtures("commitment_requests", "single_photograph_study")
def test_commitment_report_overdue_is_error_of_run(harness, monkeypatch):
    monkeypatch.setattr("daemon.delivery.confirmation.MAX_COMMITMENT_DELAY", timedelta(0))
    [error_message] = harness.run_batch().errors
    assert "sent no storage commitment report" in error_message


def test_listener_camera_is_not_offered_commitment(harness):
    with run_storage_scp(harness.settings), open_association(harness, "CAMERA") as association:
        assert [context.abstract_syntax for context in association.accepted_contexts] == [Verification]


def test_listener_full_evicts_only_idle_association_for_configured_caller(harness, monkeypatch, caplog):
    with (
        run_storage_scp(harness.settings),
        open_association(harness, "CAMERA") as oldest,
        open_association(harness, "CAMERA") as newest,
    ):
        assert [association.send_c_echo().Status for association in (oldest, newest)] == [0, 0]
        for min_idle_seconds, calling_ae_title in ((3600, "CAMERA"), (0, "UNLISTED")):
            monkeypatch.setattr("daemon.pacs.association_limit.MIN_IDLE_SECONDS", min_idle_seconds)
            with open_association(harness, calling_ae_title) as association:
                assert association.is_rejected
        with open_association(harness, "CAMERA") as association:
            assert association.send_c_echo().Status == newest.send_c_echo().Status == 0
        oldest.join(30)
        assert oldest.is_aborted
    assert "Raise listener.associations" in caplog.text
