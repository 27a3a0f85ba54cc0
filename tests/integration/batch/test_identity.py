import copy
from datetime import date, timedelta

import pytest
from sqlalchemy import select

from daemon.pacs.dimse_client import DimseClient
from storage.domain.dicom_entities import Eye
from storage.maintenance.erasure import erase_patient, find_patient_records
from storage.models.screening import Patient
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section
from tests.support.study_reports import list_pdf_instances

FIRST_PATIENT = ("DEMO-001", "Demo^Patient1")


def get_identity_conflicts(harness):
    return {patient for patient, reasons in harness.get_case_reasons().items() if "identity" in reasons}


def update_all_instances(pacs, **attributes):
    for dataset in pacs.list_instances():
        dataset.update(attributes)


@pytest.fixture
def override_query_responses(monkeypatch):
    """Return a function that makes C-FIND responses differ from the stored headers."""

    def override_attributes(**attributes):
        find_matches = DimseClient.find_matches

        def find_modified_matches(*arguments, **keys):
            matches = find_matches(*arguments, **keys)
            for match in matches:
                match.update(attributes)
            return matches

        monkeypatch.setattr(DimseClient, "find_matches", find_modified_matches)

    return override_attributes


@pytest.mark.parametrize("shared_keyword", ["PatientID", "StudyInstanceUID"])
def test_identity_with_identifier_shared_by_two_patients_flags_both_cases(
    create_batch_harness, faulty_pacs, create_study_photographs, shared_keyword, database_url
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url)
    faulty_pacs.add_instances(first_study := create_study_photographs(eyes=[Eye.LEFT]))
    harness.run_batch()
    assert get_identity_conflicts(harness) == set()

    faulty_pacs.add_instances(
        second_study := create_study_photographs(
            eyes=[Eye.RIGHT], **{shared_keyword: first_study[0].get(shared_keyword)}
        )
    )

    harness.assert_recovers(faulty_pacs.list_instances, first_study + second_study)
    assert get_identity_conflicts(harness) == {FIRST_PATIENT, (second_study[0].PatientID, "Demo^Patient2")}


def test_identity_with_lossy_query_response_is_not_flagged(
    batch_harness, faulty_pacs, create_study_photographs, override_query_responses
):
    right, left = create_study_photographs(PatientName="Wałęsa^Zoë")
    override_query_responses(IssuerOfPatientID="", PatientBirthDate="", PatientName="WASA^ZOË")
    faulty_pacs.add_instances([right])
    batch_harness.run_batch()
    faulty_pacs.add_instances([left])

    batch_harness.assert_recovers(faulty_pacs.list_instances, [right, left])

    assert list(batch_harness.get_case_reasons()) == [("DEMO-001", "Wałęsa^Zoë")]
    assert get_identity_conflicts(batch_harness) == set()


def test_filter_without_description_in_query_response_uses_header(
    create_batch_harness, faulty_pacs, create_study_photographs, override_query_responses
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), filter={"descriptions": ["*screening"]})
    faulty_pacs.add_instances(included_study := create_study_photographs(eyes=[Eye.LEFT]))
    faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT], StudyDescription="Other"))
    override_query_responses(StudyDescription="")

    harness.run_batch()

    assert harness.count_photographs() == {"delivered": 1, "skipped": 1}
    assert_results_stored_once(faulty_pacs.list_instances(), included_study)


@pytest.mark.parametrize("issuer", [None, "DEMO"])
@pytest.mark.usefixtures("single_photograph_study")
def test_erasure_with_patient_row_from_query_response_deletes_it(batch_harness, override_query_responses, issuer):
    override_query_responses(IssuerOfPatientID="")
    batch_harness.run_batch()
    records = find_patient_records(batch_harness.database, "DEMO-001", issuer, None)

    erase_patient(batch_harness.database, records, "engineer", "erasure request")

    with batch_harness.database.open_read_session() as session:
        assert session.scalars(select(Patient)).all() == []


def test_correction_unconfirmed_by_header_changes_no_patient(
    batch_harness, faulty_pacs, single_photograph_study, override_query_responses
):
    batch_harness.run_batch()
    override_query_responses(PatientID="OTHER")

    [error_message] = batch_harness.run_batch().errors

    # The conflict adds a remark to the study's report, and that version is not sent.
    assert "does not match the headers" in error_message
    assert [document.InstanceNumber for document in list_pdf_instances(faulty_pacs.list_instances())] == [1]
    assert_results_stored_once(faulty_pacs.list_instances(), single_photograph_study)
    assert get_identity_conflicts(batch_harness) == {FIRST_PATIENT}


def test_correction_of_name_updates_case_and_unsent_instances(batch_harness, faulty_pacs, single_photograph_study):
    faulty_pacs.faults["store"] = lambda dataset: 0xA700 if dataset.Modality == "SEG" else None
    batch_harness.run_batch()
    faulty_pacs.clear_faults()

    update_all_instances(faulty_pacs, PatientName="Demo^Corrected", PatientBirthDate="19600229")

    batch_harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)
    assert list(batch_harness.get_case_reasons()) == [("DEMO-001", "Demo^Corrected")]
    assert get_identity_conflicts(batch_harness) == set()


def test_correction_of_id_in_old_queued_study_moves_and_flags_case(
    batch_harness, faulty_pacs, create_study_photographs
):
    study_date = date.today() - timedelta(60)
    faulty_pacs.add_instances(photographs := create_study_photographs(study_date, [Eye.LEFT]))
    batch_harness.run_batch(study_date)

    update_all_instances(faulty_pacs, PatientID="MERGED")
    batch_harness.run_batch()

    assert (
        set(batch_harness.get_case_reasons()) == get_identity_conflicts(batch_harness) == {("MERGED", "Demo^Patient1")}
    )
    assert_results_stored_once(faulty_pacs.list_instances(), photographs)


def test_retrieval_with_two_instances_under_one_uid_fails_without_result(
    batch_harness, faulty_pacs, create_study_photographs
):
    right, left = create_study_photographs()
    faulty_pacs.add_instances([right])
    conflicting_instance = copy.deepcopy(right)
    conflicting_instance.PixelData = left.PixelData
    find_instances = faulty_pacs.find_matching_instances
    faulty_pacs.find_matching_instances = lambda query: (
        [*matches, conflicting_instance] if (matches := find_instances(query)) else []
    )

    batch_harness.run_batch()

    assert batch_harness.count_photographs() == {"failed": 1}
    assert "failed" in batch_harness.get_case_reasons()[FIRST_PATIENT]
    assert not faulty_pacs.store_counts
