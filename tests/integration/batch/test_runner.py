import random
from datetime import UTC, date, datetime, timedelta

import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from sqlalchemy import select

from daemon.demo.synthetic_studies import convert_to_greyscale, encode_jpeg, load_retina_image
from daemon.pacs.dimse_client import DimseClient
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState
from storage.models.screening import Photograph
from storage.repositories.batch_runs import find_last_batch_run
from storage.repositories.photographs import reset_for_analysis
from storage.repositories.search_cursors import set_last_search_date
from storage.repositories.statistics import count_files_by_delivery_state, count_status_messages
from tests.support.batch_harness import assert_results_stored_once, build_dimse_section, filter_results
from tests.support.faulty import FaultyPacs

FIRST_PATIENT = ("DEMO-001", "Demo^Patient1")


def get_past_date(day_count):
    return date.today() - timedelta(day_count)


def test_run_with_new_study_delivers_each_result_once_and_is_recorded(
    create_batch_harness, faulty_pacs, create_study_photographs, database_url
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=database_url)
    faulty_pacs.add_instances(photographs := create_study_photographs())

    run_state = harness.run_batch()

    assert (run_state.counters.analysed, run_state.counters.sent, run_state.errors) == (2, 7, [])
    assert {"find", "fetch", "segment", "write", "archive", "send"} <= run_state.timer.seconds_by_stage.keys()
    recorded_run = harness.read_repository(find_last_batch_run)
    assert (recorded_run.counters.analysed, recorded_run.counters.sent) == (2, 7)
    assert recorded_run.started_at <= recorded_run.ended_at
    harness.assert_recovers(faulty_pacs.list_instances, photographs)
    assert set(faulty_pacs.store_counts.values()) == set(faulty_pacs.retrieval_counts.values()) == {1}
    assert not any(harness.read_repository(count_files_by_delivery_state).values())


def test_run_with_invalid_instances_records_each_cause_and_continues(
    batch_harness, faulty_pacs, create_study_photographs, thumbnail_jpegs
):
    truncated, corrupt = create_study_photographs()
    without_pixels, greyscale = create_study_photographs()
    document, _ = create_study_photographs()
    valid_photographs = create_study_photographs()
    truncated.PixelData = encapsulate([thumbnail_jpegs[Eye.RIGHT][:2000]])
    corrupt.PixelData = encapsulate([b"not a picture!"])
    del without_pixels.PixelData
    greyscale.PixelData = encapsulate([encode_jpeg(convert_to_greyscale(load_retina_image()[::6, ::6]))])
    document.SOPClassUID = uid.EncapsulatedPDFStorage
    faulty_pacs.add_instances([truncated, corrupt, without_pixels, greyscale, document, *valid_photographs])

    assert batch_harness.run_batch().errors == []

    assert batch_harness.count_photographs() == {"delivered": 2, "failed": 3, "skipped": 2}
    with batch_harness.database.open_read_session() as session:
        status_by_uid = {row.sop_uid: (row.state, row.message) for row in session.scalars(select(Photograph))}
    for dataset, expected_state, expected_text in (
        (truncated, "failed", "truncated"),
        (corrupt, "failed", "corrupt"),
        (without_pixels, "failed", "no pixels"),
        (greyscale, "skipped", "grey"),
        (document, "skipped", "Encapsulated PDF"),
    ):
        state, message = status_by_uid[dataset.SOPInstanceUID]
        assert state == expected_state
        assert expected_text in message
    case_reasons = batch_harness.get_case_reasons()
    assert [patient_id for (patient_id, _), reasons in case_reasons.items() if "failed" in reasons] == [
        "DEMO-001",
        "DEMO-002",
    ]
    assert_results_stored_once(faulty_pacs.list_instances(), valid_photographs)


@pytest.mark.parametrize(
    ("keyword", "value_representation", "value", "is_essential"),
    [
        ("HorizontalFieldOfView", "FL", [45.0, 45.0], False),
        ("HorizontalFieldOfView", "LO", "45 degrees", False),
        ("Rows", "US", [236, 236], True),
        ("ImageType", "US", 1, False),
    ],
)
def test_run_with_malformed_attribute_fails_that_photograph_only_if_essential(
    batch_harness, faulty_pacs, create_study_photographs, keyword, value_representation, value, is_essential
):
    malformed, valid = create_study_photographs()
    malformed.add_new(keyword, value_representation, value)
    faulty_pacs.add_instances([malformed, valid])

    assert batch_harness.run_batch().errors == []

    assert batch_harness.count_photographs() == ({"delivered": 1, "failed": 1} if is_essential else {"delivered": 2})
    assert_results_stored_once(faulty_pacs.list_instances(), [valid] if is_essential else [malformed, valid])


def test_run_with_name_too_long_to_index_completes(
    create_batch_harness, faulty_pacs, create_study_photographs, postgres
):
    faulty_pacs.add_instances(
        photographs := create_study_photographs(eyes=[Eye.LEFT], PatientName=random.Random(0).randbytes(4000).hex())
    )
    harness = create_batch_harness(build_dimse_section(faulty_pacs), database_url=postgres.create_database())

    harness.assert_recovers(faulty_pacs.list_instances, photographs)


@pytest.mark.parametrize("byte_count", [0, 200, 480])
@pytest.mark.usefixtures("single_photograph_study")
def test_run_with_truncated_header_fails_under_listed_patient(batch_harness, monkeypatch, byte_count):
    retrieve_instance = DimseClient.retrieve_instance
    monkeypatch.setattr(DimseClient, "retrieve_instance", lambda *arguments: retrieve_instance(*arguments)[:byte_count])

    batch_harness.run_batch()

    assert batch_harness.count_photographs() == {"failed": 1}
    assert list(batch_harness.get_case_reasons()) == [FIRST_PATIENT]
    assert "failed" in batch_harness.get_case_reasons()[FIRST_PATIENT]


def test_discovery_with_default_look_back_covers_seven_days_and_late_studies(
    batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.add_instances(create_study_photographs(get_past_date(8)))
    faulty_pacs.add_instances(recent_study := create_study_photographs(get_past_date(7), [Eye.LEFT]))
    batch_harness.run_batch()
    assert batch_harness.count_photographs() == {"delivered": 1}

    faulty_pacs.add_instances(late_study := create_study_photographs(get_past_date(5), [Eye.LEFT]))

    batch_harness.assert_recovers(faulty_pacs.list_instances, recent_study + late_study)


def test_discovery_after_month_of_downtime_covers_whole_period(batch_harness, faulty_pacs, create_study_photographs):
    batch_harness.write_repository(set_last_search_date, "main", get_past_date(30))
    faulty_pacs.add_instances(old_study := create_study_photographs(get_past_date(33), [Eye.LEFT]))
    faulty_pacs.faults["find"] = lambda _: 0xC000
    assert "refused a search" in batch_harness.run_batch().errors[0]
    faulty_pacs.clear_faults()

    batch_harness.assert_recovers(faulty_pacs.list_instances, old_study)


def test_run_with_missing_eye_queues_case_until_other_eye_arrives(batch_harness, faulty_pacs, create_study_photographs):
    right, left = create_study_photographs()
    faulty_pacs.add_instances([right])
    batch_harness.run_batch()
    assert "missing_eye" in batch_harness.get_case_reasons()[FIRST_PATIENT]

    faulty_pacs.add_instances([left])

    batch_harness.assert_recovers(faulty_pacs.list_instances, [right, left])
    assert not {"missing_eye", "identity"} & batch_harness.get_case_reasons()[FIRST_PATIENT]


def test_run_with_filters_skips_with_reason_and_retrieves_only_when_header_is_needed(
    create_batch_harness, faulty_pacs, create_study_photographs
):
    harness = create_batch_harness(
        build_dimse_section(faulty_pacs),
        filter={"stations": ["eye*"], "not_descriptions": ["*research*"], "min_age": 12},
    )
    defaults = {"eyes": [Eye.LEFT], "StationName": "EYE-2"}
    faulty_pacs.add_instances(
        create_study_photographs(**defaults, PatientBirthDate=f"{get_past_date(11 * 366):%Y%m%d}")
    )
    faulty_pacs.add_instances(create_study_photographs(**defaults, StudyDescription="A Research study"))
    faulty_pacs.add_instances(unknown_age_study := create_study_photographs(**defaults, PatientBirthDate=""))
    faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT], StationName="DERMATOLOGY"))

    assert harness.run_batch().counters.skipped == 3

    messages = harness.read_repository(count_status_messages, PhotographState.SKIPPED)
    assert {message.split()[-1] for message in messages} == {"age.", "description.", "station."}
    assert len(faulty_pacs.retrieval_counts) == 2
    assert_results_stored_once(faulty_pacs.list_instances(), unknown_age_study)


@pytest.mark.usefixtures("single_photograph_study")
def test_reanalysis_with_photograph_now_filtered_keeps_result(batch_harness):
    batch_harness.run_batch()
    expected_reasons = batch_harness.get_case_reasons()
    batch_harness.write_repository(reset_for_analysis, 1, "engineer", "for a new bundle")
    batch_harness.update_settings(filter={"stations": ["OTHER"]})

    assert batch_harness.run_batch().counters.skipped == 1

    assert (batch_harness.count_photographs(), batch_harness.get_case_reasons()) == ({"delivered": 1}, expected_reasons)


def test_run_with_one_pacs_unavailable_processes_the_others(
    create_batch_harness, faulty_pacs, create_study_photographs
):
    with FaultyPacs() as stopped_pacs:
        pass
    with FaultyPacs() as destination:
        harness = create_batch_harness(
            build_dimse_section(stopped_pacs, "old"),
            build_dimse_section(faulty_pacs, send_to="results"),
            build_dimse_section(destination, "results", search=False),
        )
        faulty_pacs.add_instances(photographs := create_study_photographs())

        [error_message] = harness.run_batch().errors

    assert error_message.startswith('PACS "old"')
    assert_results_stored_once(destination.list_instances(), photographs)
    assert filter_results(faulty_pacs.list_instances()) == []


def test_run_with_photograph_in_two_sources_of_one_destination_sends_one_result(
    create_batch_harness, faulty_pacs, create_study_photographs
):
    faulty_pacs.add_instances(photographs := create_study_photographs(IssuerOfPatientID=""))
    with FaultyPacs(photographs) as mirror:
        harness = create_batch_harness(
            build_dimse_section(faulty_pacs), build_dimse_section(mirror, "mirror", send_to="main")
        )
        harness.run_batch()

    assert harness.count_photographs() == {"delivered": 2, "skipped": 2}
    assert_results_stored_once(faulty_pacs.list_instances(), photographs)
    assert not any("identity" in reasons for reasons in harness.get_case_reasons().values())


def test_run_with_association_limit_of_one_opens_no_second(create_batch_harness, faulty_pacs, create_study_photographs):
    faulty_pacs.add_instances(photographs := create_study_photographs() + create_study_photographs())
    association_counts = set()

    def record_association_count(_):
        associations = faulty_pacs.application_entity.active_associations
        association_counts.add(sum(association.is_established for association in associations))

    faulty_pacs.faults = dict.fromkeys(("find", "get", "store"), record_association_count)

    create_batch_harness(build_dimse_section(faulty_pacs, associations=1)).assert_recovers(
        faulty_pacs.list_instances, photographs
    )

    assert association_counts == {1}


def test_run_at_deadline_stops_and_next_run_completes(batch_harness, faulty_pacs, create_study_photographs):
    faulty_pacs.add_instances(photographs := create_study_photographs())
    runner = batch_harness.create_runner(deadline=datetime.max.replace(tzinfo=UTC))
    faulty_pacs.faults["get"] = lambda _: setattr(runner.run_state, "deadline", datetime.now(UTC))

    run_state = runner.run()

    assert (run_state.counters.analysed, run_state.was_interrupted) == (1, True)
    assert batch_harness.count_photographs() == {"waiting": 2}
    batch_harness.assert_recovers(faulty_pacs.list_instances, photographs)
