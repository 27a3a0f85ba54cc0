"""Studies with no analysable photograph: queued, reviewed, or counted in the run summary."""

from datetime import UTC, datetime

import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from daemon.demo.synthetic_studies import convert_to_greyscale, encode_jpeg, load_retina_image
from daemon.monitoring.run_summary import build_run_summary
from storage.dicom.common import create_dataset
from storage.domain.dicom_entities import Eye
from tests.support.batch_harness import BatchHarness, build_dimse_section, filter_results
from tests.support.review import REFER_VERDICT, ReviewHarness

RED_FREE = {"ImageType": ["ORIGINAL", "PRIMARY", "", "REDFREE"]}
ANGIOGRAM = {"ImageType": ["ORIGINAL", "PRIMARY", "", "FA"]}
GREY = {"PixelData": encapsulate([encode_jpeg(convert_to_greyscale(load_retina_image()[::6, ::6]))])}
MONOCHROME = GREY | {"PhotometricInterpretation": "MONOCHROME2"}


def get_summary(harness):
    return build_run_summary(harness.context, datetime.now(UTC))


def get_warnings(harness, text):
    return [warning for warning in get_summary(harness).warnings if text in warning]


@pytest.mark.parametrize(
    ("attributes", "expected_cause"),
    [
        (RED_FREE, "red-free"),
        (MONOCHROME, "monochrome"),
        ({"HorizontalFieldOfView": 200}, "wide-field"),
        (GREY, "grey"),
    ],
)
def test_batch_no_analysable_photograph_queues_reviewable_case(
    faulty_pacs, create_study_photographs, quick_bundle, tmp_path, request, attributes, expected_cause
):
    review_harness = ReviewHarness(tmp_path / "site")
    request.addfinalizer(review_harness.database.close)
    harness = BatchHarness(review_harness.settings.archive.path, quick_bundle, [build_dimse_section(faulty_pacs)])
    request.addfinalizer(harness.database.close)
    faulty_pacs.add_instances(create_study_photographs(**attributes))

    harness.run_batch()

    assert get_summary(harness).counts["not_screened"] == 1
    assert get_warnings(harness, "not screened: 1")
    client = review_harness.create_client("ann")
    [case_id] = client.get_queue_ids(reason="not_screened")
    assert '"url": "/photographs/1"' in client.get(f"/cases/{case_id}").text
    assert expected_cause in client.get(f"/api/cases/{case_id}").json()["concerns"][0]["sentence"]
    assert client.get("/photographs/1/full.jpg").status_code == 200
    assert client.submit_verdict(case_id, REFER_VERDICT).status_code == 200
    assert client.get_queue_ids() == []
    review_harness.context.report_writer.write_due_reports()
    assert harness.run_batch().errors == []
    assert [result.Modality for result in filter_results(faulty_pacs.list_instances())] == ["SR"]


def test_batch_other_examinations_are_counted_and_not_queued(batch_harness, faulty_pacs, create_study_photographs):
    red_free, angiogram = create_study_photographs()
    red_free.update(RED_FREE)
    angiogram.update(ANGIOGRAM)
    localiser, tomogram = create_study_photographs(**MONOCHROME, ModalitiesInStudy=["OP", "OPT"])
    tomogram.update({"Modality": "OPT", "SOPClassUID": uid.OphthalmicTomographyImageStorage})
    device = create_dataset(CodeValue="392012008", CodingSchemeDesignator="SCT", CodeMeaning="OCT scanner")
    scanner_images = create_study_photographs(**MONOCHROME, AcquisitionDeviceTypeCodeSequence=[device])
    faulty_pacs.add_instances([red_free, angiogram, localiser, tomogram, *scanner_images])

    batch_harness.run_batch()

    assert list(batch_harness.get_case_reasons().values()) == [set()] * 3
    counts = get_summary(batch_harness).counts
    assert (counts["other_examination_studies"], counts["not_screened"]) == (3, 0)


@pytest.mark.parametrize("filter_settings", [{"stations": ["typo"]}, {"descriptions": ["typo"]}])
def test_summary_filter_excludes_everything_warns(
    create_batch_harness, faulty_pacs, create_study_photographs, filter_settings
):
    harness = create_batch_harness(build_dimse_section(faulty_pacs), filter=filter_settings)
    faulty_pacs.add_instances(create_study_photographs(StudyDescription="Screening", StationName="EYE"))

    harness.run_batch()

    assert list(harness.get_case_reasons().values()) == [set()]
    assert get_warnings(harness, "No study was screened, and [filter] excluded 1.")


def test_summary_exclusion_count_warns_only_on_jump(batch_harness, faulty_pacs, create_study_photographs):
    for study_count, expected_warning_count in ((6, 0), (12, 1), (2, 0)):
        for _ in range(study_count):
            faulty_pacs.add_instances(create_study_photographs(eyes=[Eye.LEFT], **ANGIOGRAM))
        batch_harness.run_batch()
        assert get_summary(batch_harness).counts["other_examination_studies"] == study_count
        assert len(get_warnings(batch_harness, "rose to")) == expected_warning_count
