from datetime import date, timedelta

from daemon.batch import runner
from daemon.batch.retrieval import SourceRetriever
from daemon.commands.batch_operations import requeue_unsent_instances
from daemon.pacs import create_pacs_client
from storage.dicom.common import create_dataset
from storage.domain.dicom_entities import Eye, StudyQuery
from storage.repositories.photograph_queries import list_pending_photographs
from storage.repositories.photographs import reset_for_analysis
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section, filter_results
from tests.support.faulty import FaultyPacs

OLD_STUDY_DATE = date.today() - timedelta(60)
NEW_PATIENT = {"PatientID": "OTHER", "PatientName": "Other^Patient", "PatientSex": "M"}


def analyse_without_sending(harness):
    """Analyse the old studies, then mark their instances DUE as `retry --unsent` does."""
    harness.update_settings(send=False)
    harness.run_batch(OLD_STUDY_DATE)
    harness.update_settings(send=True)
    requeue_unsent_instances(harness.context, StudyQuery())


def process_pending_work(harness):
    return harness.create_runner().run_query(StudyQuery())


def test_resend_of_moved_study_in_orthanc_does_not_recreate_previous_patient(
    start_orthanc, create_batch_harness, create_study_photographs
):
    orthanc = start_orthanc()
    other_ids = [create_dataset(PatientID="NATIONAL-1", TypeOfPatientID="TEXT")]
    photographs = create_study_photographs(OLD_STUDY_DATE, PatientSex="F", OtherPatientIDsSequence=other_ids)
    orthanc.upload_instances(photographs)
    harness = create_batch_harness(build_dimse_section(orthanc, ae_title="ORTHANC"))
    analyse_without_sending(harness)
    orthanc.modify_study(photographs[0].StudyInstanceUID, **NEW_PATIENT)

    assert process_pending_work(harness).errors == []

    results = filter_results(orthanc.list_instances())
    assert [(result.PatientID, result.PatientSex) for result in results] == [("OTHER", "")] * 6
    assert not any("OtherPatientIDsSequence" in result for result in results)
    assert len(orthanc.http.get("/patients").json()) == 1
    assert "identity" in harness.get_case_reasons()["OTHER", "Other^Patient"]


def test_delivery_of_study_moved_after_retrieval_uses_new_patient(
    batch_harness, faulty_pacs, single_photograph_study, monkeypatch
):
    record_result = runner.record_result

    def move_study_and_record_result(*arguments):
        single_photograph_study[0].update(NEW_PATIENT)
        record_result(*arguments)

    monkeypatch.setattr(runner, "record_result", move_study_and_record_result)

    assert batch_harness.run_batch().errors == []
    assert single_photograph_study[0].PatientID == "OTHER"
    assert_results_stored_once(faulty_pacs.list_instances(), single_photograph_study)


def test_delivery_after_photograph_is_retrieved_into_another_case_uses_new_patient(
    batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.add_instances(photographs := create_study_photographs(OLD_STUDY_DATE, [Eye.LEFT]))
    analyse_without_sending(batch_harness)
    photographs[0].update(NEW_PATIENT)
    batch_harness.write_repository(reset_for_analysis, 1, "engineer", "retry", retrieve_again=True)
    [pending_photograph] = batch_harness.read_repository(list_pending_photographs, ["main"])
    with create_pacs_client(batch_harness.settings.pacs[0], batch_harness.settings) as pacs_client:
        SourceRetriever(batch_harness.context).load_source(pending_photograph, pacs_client)

    assert process_pending_work(batch_harness).errors == []
    assert_results_stored_once(faulty_pacs.list_instances(), photographs)


def test_delivery_with_send_to_verifies_patient_with_source_pacs(
    create_batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.add_instances(photographs := create_study_photographs(OLD_STUDY_DATE, [Eye.LEFT]))
    with FaultyPacs() as destination:
        harness = create_batch_harness(
            build_dimse_section(faulty_pacs, send_to="results"),
            build_dimse_section(destination, "results", search=False),
        )
        analyse_without_sending(harness)
        photographs[0].update(NEW_PATIENT)

        assert process_pending_work(harness).errors == []

    assert_results_stored_once(destination.list_instances(), photographs)


def test_delivery_of_study_split_between_patients_sends_each_result_under_its_header(
    batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.add_instances(split_study := create_study_photographs(OLD_STUDY_DATE))
    analyse_without_sending(batch_harness)
    split_study[1].update(NEW_PATIENT)

    assert process_pending_work(batch_harness).errors == []

    assert_results_stored_once(faulty_pacs.list_instances(), split_study)


def test_delivery_when_identity_query_is_refused_sends_nothing(batch_harness, faulty_pacs, create_study_photographs):
    faulty_pacs.add_instances(photographs := create_study_photographs(OLD_STUDY_DATE, [Eye.LEFT]))
    analyse_without_sending(batch_harness)
    faulty_pacs.faults["find"] = lambda query: 0xC000 if query.QueryRetrieveLevel == "STUDY" else None

    assert process_pending_work(batch_harness).errors
    assert not faulty_pacs.store_counts
    faulty_pacs.clear_faults()
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)
