"""Photographs that a camera pushes to the Storage SCP, and that a later batch analyses."""

import copy

import pytest
from pynetdicom import AE

from daemon.batch.retrieval import SourceRetriever
from daemon.pacs.storage_scp import run_storage_scp
from storage.archive import Archive
from storage.domain.dicom_entities import Eye
from storage.errors import StorageError
from tests.support.batch_harness import assert_results_stored_once
from tests.support.orthanc import find_free_port


@pytest.fixture
def push_photographs(batch_harness):
    """Yield a function that returns each C-STORE status, or None if the association is rejected."""
    port = find_free_port()
    listener = {"host": "127.0.0.1", "port": port, "cameras": ["CAMERA1"]}
    batch_harness.update_settings(listener=listener)

    def send_c_stores(photographs, calling_ae_title="CAMERA1"):
        camera = AE(calling_ae_title)
        camera.add_requested_context(photographs[0].SOPClassUID, photographs[0].file_meta.TransferSyntaxUID)
        association = camera.associate("127.0.0.1", port, ae_title="FUNDUSD")
        if not association.is_established:
            return None
        statuses = [association.send_c_store(photograph).Status for photograph in photographs]
        association.release()
        return statuses

    with run_storage_scp(batch_harness.settings) as scp:
        scp.push_handler = SourceRetriever(batch_harness.context).store_pushed_instance
        yield send_c_stores


def test_push_duplicated_and_also_listed_gives_one_result(
    batch_harness, faulty_pacs, create_study_photographs, push_photographs
):
    right, left = create_study_photographs()
    assert push_photographs([right, left, left]) == [0, 0, 0]
    faulty_pacs.add_instances([right])

    batch_harness.assert_recovers(faulty_pacs.list_instances, [right, left])

    assert not faulty_pacs.retrieval_counts
    assert len(batch_harness.get_case_reasons()) == 1


def test_push_result_lost_by_pacs_is_resent(batch_harness, faulty_pacs, create_study_photographs, push_photographs):
    photographs = create_study_photographs(eyes=[Eye.LEFT])
    push_photographs(photographs)
    batch_harness.run_batch()
    faulty_pacs.instances.clear()

    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)


def test_push_unlisted_ae_title_is_rejected(batch_harness, create_study_photographs, push_photographs):
    assert push_photographs(create_study_photographs(), "UNLISTED") is None
    assert batch_harness.count_photographs() == {}


def test_push_archive_write_fails_returns_out_of_resources(
    batch_harness, faulty_pacs, create_study_photographs, push_photographs, monkeypatch
):
    def raise_disk_full(*_):
        raise StorageError("No space left on device.")

    photographs = create_study_photographs(eyes=[Eye.LEFT])
    with monkeypatch.context() as patch:
        patch.setattr(Archive, "write_file", raise_disk_full)
        assert push_photographs(photographs) == [0xA700]

    assert push_photographs(photographs) == [0]
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)


def test_push_different_content_with_reused_uid_is_archived_and_queued(
    batch_harness, faulty_pacs, create_study_photographs, push_photographs
):
    original, other_eye = create_study_photographs()
    conflicting = copy.deepcopy(original)
    conflicting.PixelData = other_eye.PixelData
    conflicting.PatientID = "OTHER"

    assert push_photographs([original, conflicting, conflicting]) == [0, 0, 0]
    batch_harness.run_batch()

    assert batch_harness.count_photographs() == {"delivered": 1, "failed": 1}
    assert len(list(batch_harness.archive.root.rglob("source.dcm"))) == 2
    assert ["identity" in reasons for reasons in batch_harness.get_case_reasons().values()] == [True, True]
    assert_results_stored_once(faulty_pacs.list_instances(), [original])
