"""Corrections in the PACS, withdrawals and their reversal."""

import copy
from datetime import date, timedelta

import pydicom
import pytest
from pydicom.sr.coding import Code
from sqlalchemy import event

from daemon.commands.batch_operations import reset_failed_photographs, withdraw_study
from storage.dicom.rejection_note import create_rejection_note, list_rejected_uids
from storage.domain.artifacts import ArchivedFile
from storage.domain.dicom_entities import Eye, InstanceReference, PatientIdentity, Study, StudyQuery
from storage.models.review import Review, Verdict
from storage.models.screening import Case, Photograph, Result
from storage.repositories.photographs import mark_failed, record_retrieval, register_instances
from storage.repositories.review.statistics import count_photographs_by_camera
from storage.repositories.statistics import list_camera_case_scores, list_graded_cases
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section, filter_results
from tests.support.corrections import list_standing_instances, read_rows, record_referral, split_verdict_reports
from tests.support.faulty import FaultyPacs

ACCESSION_QUERY = StudyQuery(accession="A00001")
NEW_PATIENT = {"PatientID": "OTHER", "PatientName": "Other^Patient"}


def update_instances(instances, **attributes):
    for instance in instances:
        instance.update(attributes)


def rewrite_listed_ids(pacs, rewrite_id):
    handle_find = pacs.find_matching_instances

    def find_rewritten_instances(query):
        instances = handle_find(query)
        if query.QueryRetrieveLevel == "STUDY":
            instances = copy.deepcopy(instances)
            for instance in instances:
                instance.PatientID = rewrite_id(instance.PatientID)
        return instances

    pacs.find_matching_instances = find_rewritten_instances


@pytest.fixture
def results_pacs():
    with FaultyPacs() as server:
        yield server


@pytest.fixture
def create_routed_harness(create_batch_harness, faulty_pacs, results_pacs):
    """Return a factory for a site that sends results to a second PACS, where no correction reaches them."""
    return lambda **sections: create_batch_harness(
        build_dimse_section(faulty_pacs, send_to="results"),
        build_dimse_section(results_pacs, "results", search=False),
        **sections,
    )


def test_move_of_photographs_only_in_orthanc_rejects_old_objects_and_files_new_ones(
    start_orthanc, create_batch_harness, create_study_photographs
):
    orthanc = start_orthanc()
    orthanc.upload_instances(photographs := create_study_photographs())
    harness = create_batch_harness(build_dimse_section(orthanc, ae_title="ORTHANC"))
    harness.run_batch()
    record_referral(harness)
    for photograph in photographs:
        [resource] = orthanc.http.post("/tools/lookup", content=photograph.SOPInstanceUID).json()
        orthanc.http.delete(resource["Path"]).raise_for_status()
    update_instances(photographs, **NEW_PATIENT)
    orthanc.upload_instances(photographs)

    assert harness.run_batch().errors == []

    standing_instances = list_standing_instances(orthanc.list_instances())
    assert {instance.PatientID for instance in standing_instances} == {"OTHER"}
    [verdict_report], results = split_verdict_reports(standing_instances)
    assert_results_stored_once(results, photographs)
    assert read_rows(harness, Verdict.report_uid) == [verdict_report.SOPInstanceUID]
    standing_uids = {instance.SOPInstanceUID for instance in standing_instances}
    elements = [element for result in filter_results(results) for element in result.iterall()]
    assert {element.value for element in elements if element.keyword == "ReferencedSOPInstanceUID"} <= standing_uids
    assert harness.run_batch().counters.sent == 0


def test_move_to_patient_with_case_for_the_study_merges_cases_and_keeps_verdict(
    create_routed_harness, faulty_pacs, results_pacs, create_study_photographs, database_url
):
    harness = create_routed_harness(database_url=database_url)
    right, left = create_study_photographs()
    faulty_pacs.add_instances([right])
    harness.run_batch()
    record_referral(harness)
    left.update(NEW_PATIENT)
    faulty_pacs.add_instances([left])
    harness.run_batch()
    assert len(read_rows(harness, Case.id)) == 2
    right.update(NEW_PATIENT)

    assert harness.run_batch().errors == []

    assert list(harness.get_case_reasons()) == [("OTHER", "Other^Patient")]
    assert None not in (*read_rows(harness, Case.urgency), *read_rows(harness, Review.verdict_id))
    [verdict_report], results = split_verdict_reports(list_standing_instances(results_pacs.list_instances()))
    assert verdict_report.PatientID == "OTHER"
    assert_results_stored_once(results, [right, left])


def test_move_of_one_photograph_splits_case_and_withdraws_verdict(
    create_routed_harness, faulty_pacs, results_pacs, create_study_photographs
):
    harness = create_routed_harness()
    faulty_pacs.add_instances(photographs := create_study_photographs())
    harness.run_batch()
    record_referral(harness)
    photographs[1].update(NEW_PATIENT)

    harness.run_batch()

    verdict_reports, results = split_verdict_reports(list_standing_instances(results_pacs.list_instances()))
    assert [urgency is not None for urgency in read_rows(harness, Case.urgency)] == [True, True]
    assert read_rows(harness, Review.verdict_id) == [None]
    assert verdict_reports == []
    assert_results_stored_once(results, photographs)


@pytest.mark.usefixtures("single_photograph_study")
def test_move_of_reviewed_case_each_time_queues_it_again(batch_harness, faulty_pacs):
    batch_harness.run_batch()
    for patient_id in ("SECOND", "THIRD"):
        record_referral(batch_harness)
        assert read_rows(batch_harness, Case.urgency) == [None]
        update_instances(faulty_pacs.list_instances(), PatientID=patient_id)

        batch_harness.run_batch()

        assert read_rows(batch_harness, Case.urgency) != [None]


@pytest.mark.parametrize("rewrite_id", [lambda value: value.zfill(12), lambda value: f"MPI{ord(value[0])}"])
def test_delivery_with_rewritten_ids_in_listings_succeeds_without_flag_or_second_retrieval(
    batch_harness, faulty_pacs, single_photograph_study, rewrite_id
):
    rewrite_listed_ids(faulty_pacs, rewrite_id)
    batch_harness.run_batch()

    batch_harness.assert_recovers(faulty_pacs.list_instances, single_photograph_study)

    [reasons] = batch_harness.get_case_reasons().values()
    assert "identity" not in reasons
    assert faulty_pacs.retrieval_counts.total() == 1


@pytest.mark.usefixtures("single_photograph_study")
def test_delivery_after_move_that_headers_do_not_show_sends_nothing(batch_harness, faulty_pacs):
    batch_harness.run_batch()
    rewrite_listed_ids(faulty_pacs, lambda _: "OTHER")

    assert "does not match the headers" in record_referral(batch_harness).errors[0]
    assert split_verdict_reports(faulty_pacs.list_instances())[0] == []


@pytest.mark.parametrize("is_laterality_listed", [True, False])
def test_laterality_correction_replaces_results_and_withdraws_verdict(
    batch_harness, faulty_pacs, create_study_photographs, is_laterality_listed
):
    photographs = create_study_photographs()

    def set_lateralities(lateralities):
        for photograph, laterality in zip(photographs, lateralities, strict=True):
            photograph.pop("ImageLaterality", None)
            photograph.update({"ImageLaterality" if is_laterality_listed else "Laterality": laterality})

    set_lateralities("RL")
    faulty_pacs.add_instances(photographs)
    batch_harness.run_batch()
    record_referral(batch_harness)
    set_lateralities("LR")

    runner = batch_harness.create_runner()
    assert (runner.run() if is_laterality_listed else runner.run_query(ACCESSION_QUERY)).errors == []

    verdict_reports, results = split_verdict_reports(list_standing_instances(faulty_pacs.list_instances()))
    assert verdict_reports == []
    assert read_rows(batch_harness, Photograph.eye) == [Eye.LEFT, Eye.RIGHT]
    assert read_rows(batch_harness, Case.urgency) != [None]
    for photograph, laterality in zip(photographs, "LR", strict=True):
        photograph.ImageLaterality = laterality
    assert_results_stored_once(results, photographs)


@pytest.mark.parametrize(
    ("code_value", "is_already_screened"), [("113037", True), ("113038", False), ("113000", False)]
)
def test_foreign_key_object_document_excludes_photograph_only_if_it_is_a_rejection(
    batch_harness, faulty_pacs, create_study_photographs, code_value, is_already_screened
):
    faulty_pacs.add_instances(photographs := create_study_photographs())
    if is_already_screened:
        batch_harness.run_batch()
    document = create_rejection_note(photographs[:1], Code("113037", "DCM", "Rejected for Patient Safety Reasons"))
    document.ConceptNameCodeSequence[0].CodeValue = code_value
    document.Manufacturer = "Other"
    faulty_pacs.add_instances([document])

    assert batch_harness.run_batch().errors == []
    reset_failed_photographs(batch_harness.context, ACCESSION_QUERY, include_skipped=True)

    expected_photographs = photographs if code_value == "113000" else photographs[1:]
    assert_results_stored_once(list_standing_instances(faulty_pacs.list_instances()), expected_photographs)
    assert "waiting" not in batch_harness.count_photographs()


def test_withdraw_after_verdict_rejects_everything_and_allows_fresh_analysis(
    batch_harness, faulty_pacs, single_photograph_study
):
    batch_harness.run_batch()
    record_referral(batch_harness)
    [bundle_version] = read_rows(batch_harness, Result.bundle)
    since = batch_harness.context.clock() - timedelta(1)

    assert withdraw_study(batch_harness.context, ACCESSION_QUERY, "wrong patient", None) == 0

    standing_instances = list_standing_instances(faulty_pacs.list_instances())
    assert [instance for instance in standing_instances if instance.Modality != "DOC"] == single_photograph_study
    assert read_rows(batch_harness, Review.verdict_id) == [None]
    assert batch_harness.read_repository(list_graded_cases, bundle_version) == []
    assert batch_harness.read_repository(list_camera_case_scores, since) == []
    assert batch_harness.read_repository(count_photographs_by_camera, since) == []

    reset_failed_photographs(batch_harness.context, ACCESSION_QUERY, include_skipped=False)

    batch_harness.assert_recovers(
        lambda: list_standing_instances(faulty_pacs.list_instances()), single_photograph_study
    )
    assert read_rows(batch_harness, Case.urgency) != [None]


@pytest.mark.parametrize("fault", ["discarded", "damaged"])
def test_withdraw_with_discarded_or_damaged_object_rejects_all_stored_ones(
    batch_harness, faulty_pacs, single_photograph_study, fault
):
    batch_harness.run_batch()
    path = next(batch_harness.archive.root.rglob("uncertainty.dcm"))
    if fault == "discarded":
        del faulty_pacs.instances[pydicom.dcmread(path).SOPInstanceUID]
    else:
        path.write_bytes(b"corrupt")

    def refuse_note_with_unknown_reference(dataset):
        for study in dataset.CurrentRequestedProcedureEvidenceSequence if dataset.Modality == "KO" else ():
            for series in study.ReferencedSeriesSequence:
                stored = faulty_pacs.instances.get(series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID)
                if stored is None or stored.SeriesInstanceUID != series.SeriesInstanceUID:
                    return 0xA772
        return None

    faulty_pacs.faults["store"] = refuse_note_with_unknown_reference

    assert withdraw_study(batch_harness.context, ACCESSION_QUERY, "wrong patient", None) == 0

    standing_instances = list_standing_instances(faulty_pacs.list_instances())
    assert [instance for instance in standing_instances if instance.Modality != "DOC"] == single_photograph_study


@pytest.mark.parametrize("study_count", [1, 2])
def test_run_with_pacs_that_lists_nothing_for_a_night_loses_no_result(
    batch_harness, faulty_pacs, create_study_photographs, study_count
):
    study_date = date.today() - timedelta(60)
    photographs = [create_study_photographs(study_date, [Eye.LEFT])[0] for _ in range(study_count)]
    faulty_pacs.add_instances(photographs)
    batch_harness.run_batch(study_date)
    faulty_pacs.faults["find"] = lambda _: "drop"
    batch_harness.run_batch()
    # With a second study to compare, the fault is recognised and no result is withdrawn in the first place.
    assert batch_harness.count_photographs() == ({"failed": 1} if study_count == 1 else {"delivered": 2})
    faulty_pacs.clear_faults()

    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)

    assert read_rows(batch_harness, Result.withdrawn_at) == [None] * study_count
    assert not any(map(list_rejected_uids, filter_results(faulty_pacs.list_instances())))


def test_retrieval_with_shared_placeholder_id_needs_constant_statement_count(batch_harness):
    statements = []
    event.listen(batch_harness.database.engine, "before_cursor_execute", lambda *arguments: statements.append(None))
    statement_counts = []
    for number in range(1, 21):
        statements.clear()
        study = Study(f"1.{number}", PatientIdentity("main", "000000", f"Patient{number}", ""), None, "", "")
        with batch_harness.context.store.begin_write() as unit:
            register_instances(unit, "main", study, [InstanceReference(study.uid, "2", f"3.{number}", "")])
            record_retrieval(unit, number, ArchivedFile("source.dcm", "digest", 1), study, Eye.LEFT, "")
            mark_failed(unit, number, "Unreadable.")
        statement_counts.append(len(statements))

    assert statement_counts[-1] == statement_counts[2]
    assert all("identity" in reasons for reasons in batch_harness.get_case_reasons().values())
