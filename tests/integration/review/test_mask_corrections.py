"""A reviewer's mask edits, from the verdict form to the PACS, the report and the training set."""

import csv
import io
import json
from copy import deepcopy

import cv2
import numpy as np
import pytest
from PIL import Image

from daemon.errors import FundusdError
from daemon.settings.pacs import PacsSettings
from daemon.settings.reporting import ReportSettings
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState
from storage.models.auth import AuditLogEntry
from storage.models.review import Verdict
from storage.models.screening import File, MaskCorrection, Photograph, Result
from tests.support.corrections import list_standing_instances
from tests.support.dicom import get_source_uid, list_dciodvfy_errors, read_segments
from tests.support.mask_corrections import (
    ADD_SQUARE,
    ENLARGE_CUP,
    REJECT_RING,
    create_photograph,
    draw_masks,
    encode_edits,
    list_standing_masks,
    run_batch,
)
from tests.support.memory_pacs import MEMORY_PACS_SECTION
from tests.support.site_harness import SiteHarness
from tests.support.study_reports import list_pdf_instances, read_pdf_text
from training.data.site_datasets import read_site_dataset

VERDICT = {"right_grade": "moderate", "left_grade": "ungradable", "outcome": "refer"}


@pytest.fixture
def photograph():
    return create_photograph()


@pytest.fixture
def create_site(create_review_harness, memory_pacs, photograph):
    """Return a function that creates a site, and analyses `photograph` as case 1."""

    def create_analysed_site(review_settings="", pacs_options=None, **options):
        pacs = PacsSettings(**MEMORY_PACS_SECTION, **pacs_options or {})
        harness = create_review_harness(review_settings, pacs=(pacs,), **options)
        memory_pacs.add_instances([photograph])
        assert run_batch(harness) == []
        return harness

    return create_analysed_site


def submit_edits(harness, edits, username="ann", **fields):
    mask_edits = encode_edits(harness, edits) if edits else ""
    return harness.create_client(username).submit_verdict(1, VERDICT, mask_edits=mask_edits, **fields)


def count_outlines(client, label="haemorrhage"):
    return len(set(client.get("/photographs/1/outlines").json()["outerIndices"][label]))


def run_command(harness, *arguments, **options):
    return SiteHarness(harness.config_path.parent).run_command(*arguments, **options)


def export_training_set(harness, directory):
    """Return the rows of labels.csv, and the masks by label."""
    run_command(harness, "export", "--out", directory, "--training-set")
    with open(directory / "training_set/labels.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    paths = directory.glob("training_set/masks/*/*")
    return rows, {path.parent.name: np.asarray(Image.open(path)) for path in paths}


def test_correction_with_verdict_replaces_masks_and_measurements_everywhere(
    create_site, memory_pacs, photograph, dicom_tools, tmp_path
):
    harness = create_site()

    # "Outlines poor" must not withdraw the correction.
    response = submit_edits(harness, REJECT_RING | ADD_SQUARE | ENLARGE_CUP, right_segmentation_acceptable="false")
    assert (response.status_code, run_batch(harness)) == (200, [])

    standing = {item.SeriesNumber: item for item in list_standing_instances(memory_pacs.list_instances())}
    assert set(standing) == {photograph.SeriesNumber, 9002, 9007, 9008, 9100, 9200}
    segmentation, report = standing[9007], standing[9008]
    expected_masks = draw_masks((photograph.Rows, photograph.Columns))
    expected_masks["haemorrhage"][:, :100] = False
    expected_masks["hard exudate"][130:135, 98:103] = True
    masks = read_segments(segmentation)
    assert cv2.boundingRect(masks.pop("optic cup")) == (88, 35, 25, 31)
    assert all(np.array_equal(mask, expected_masks[label]) for label, mask in masks.items())
    edited = {item.SegmentLabel for item in segmentation.SegmentSequence if item.SegmentAlgorithmType != "AUTOMATIC"}
    assert edited == {"haemorrhage", "hard exudate", "optic cup"}
    assert (segmentation.ContentCreatorName, segmentation.ImageLaterality) == ("Reviewer ANN^", "R")
    for instance in (segmentation, report):
        assert (instance.PatientID, get_source_uid(instance)) == (photograph.PatientID, photograph.SOPInstanceUID)
        assert instance.SeriesDescription.endswith("right eye (corrected by a reviewer)")
        (tmp_path / "instance.dcm").write_bytes(encode_dataset(instance))
        assert list_dciodvfy_errors(tmp_path / "instance.dcm", tmp_path) == []
    reported_values = {
        item.ConceptNameCodeSequence[0].CodeMeaning: item.MeasuredValueSequence[0].NumericValue
        for item in report.ContentSequence[-1].ContentSequence[0].ContentSequence
        if item.ValueType == "NUM"
    }
    assert (reported_values["haemorrhage count"], reported_values["hard exudate count"]) == (1, 2)

    client = harness.create_client("ben")
    [resource] = client.get("/api/cases/1").json()["photographs"]
    assert resource["result"]["cup_to_disc"] == round(31 / 41, 3)
    assert resource["result"]["measurements"]["exudate_to_fovea"]["value"] == 10 / 40
    assert "0.76*" in client.get("/cases/1").text
    assert count_outlines(client) == 1
    assert "Outlines corrected by Reviewer ANN: optic disc optic cup hard exudate" in read_pdf_text(standing[9200])
    assert len(list_pdf_instances(memory_pacs.list_instances())) == 2
    assert "corrected the outlines of photograph 1" in harness.fetch_column(AuditLogEntry.action)
    assert client.get_queue_ids() == []


def test_correction_repeated_then_extended_then_reprocessed_leaves_one_seg(create_site, memory_pacs):
    harness = create_site()
    ann = harness.create_client("ann")
    first_request = {"revision": ann.open_case(1), "mask_edits": encode_edits(harness, REJECT_RING)}
    assert [ann.submit_verdict(1, VERDICT, **first_request).status_code for _ in range(2)] == [200, 200]
    assert run_batch(harness) == []

    stale_edits = json.dumps([json.loads(first_request["mask_edits"])[0] | ENLARGE_CUP])
    ben = harness.create_client("ben")
    assert ben.submit_verdict(1, VERDICT, mask_edits=stale_edits, replaced_verdict_id=1).status_code == 409
    assert submit_edits(harness, ENLARGE_CUP, "ben", replaced_verdict_id=1, outcome="urgent").status_code == 422
    assert submit_edits(harness, ENLARGE_CUP, "ben", replaced_verdict_id=1).status_code == 200
    harness.update_row(1, Photograph, state=PhotographState.UNANALYSED)
    assert run_batch(harness) == []

    assert harness.fetch_column(MaskCorrection.labels) == [["haemorrhage"], ["haemorrhage", "optic cup"]]
    [segmentation] = list_standing_masks(memory_pacs.list_instances())
    assert segmentation.ContentCreatorName == "Reviewer BEN^"
    assert not read_segments(segmentation)["haemorrhage"][:, :100].any()
    assert count_outlines(ben) == 1


def test_correction_after_analysis_with_new_bundle_stands_until_next_correction(create_site, memory_pacs, tmp_path):
    harness = create_site()
    submit_edits(harness, REJECT_RING)
    assert run_batch(harness) == []
    harness.update_row(1, Result, bundle="previous")
    harness.update_row(1, Photograph, state=PhotographState.UNANALYSED)
    assert run_batch(harness) == []
    with pytest.raises(FundusdError, match="no such result"):
        run_command(harness, "withdraw", "--superseded", "--reason", "New bundle")

    assert count_outlines(harness.create_client("ann")) == 2
    assert [item.SeriesNumber for item in list_standing_masks(memory_pacs.list_instances())] == [9007, 9001]
    assert "Outlines corrected by" in read_pdf_text(list_pdf_instances(memory_pacs.list_instances())[-1])
    assert not export_training_set(harness, tmp_path / "out")[1]["haemorrhage"][:, :100].any()

    assert submit_edits(harness, ENLARGE_CUP).status_code == 200
    assert run_batch(harness) == []
    assert len(list_standing_masks(memory_pacs.list_instances())) == 1


def test_correction_while_colleague_holds_claim_changes_nothing(create_site):
    harness = create_site()
    harness.create_client("ben").open_case(1)
    file_paths = set(harness.archive.root.rglob("*.dcm"))

    assert submit_edits(harness, REJECT_RING).status_code == 409
    assert submit_edits(harness, REJECT_RING, "aud", revision="0").status_code == 403

    assert harness.fetch_column(MaskCorrection.id) == []
    assert set(harness.archive.root.rglob("*.dcm")) == file_paths


def test_correction_that_does_not_fit_is_refused_with_its_verdict(create_site):
    harness = create_site()
    triangle = [[0, 0], [5, 0], [0, 5]]
    for edits, expected_message in (
        ({"rejected_lesions": [{"label": "haemorrhage", "pixel": [60, 150]}]}, "No haemorrhage is outlined"),
        ({"rejected_lesions": [{"label": "haemorrhage", "pixel": [236, 0]}]}, "outside the photograph"),
        ({"added_lesions": [{"label": "artery", "outline": triangle}]}, "must be one of"),
        ({"added_lesions": [{"label": "haemorrhage", "outline": triangle[:2]}]}, "at least 3 items"),
        ({"cup_outline": triangle}, "outside the optic disc"),
        ({"cup_outline": [[-1, 0], *triangle]}, "greater than or equal to 0"),
    ):
        response = submit_edits(harness, edits)
        assert (response.status_code, expected_message in response.json()["detail"]) == (422, True), response.text
    assert harness.fetch_column(Verdict.id) == []


def test_correction_in_blinded_pilot_is_refused_until_reading_is_saved(create_site):
    harness = create_site("hide_model_until_saved = true")
    assert [submit_edits(harness, edits).status_code for edits in (REJECT_RING, None, REJECT_RING)] == [422, 200, 200]
    assert len(harness.fetch_column(MaskCorrection.id)) == 1


@pytest.mark.parametrize(
    ("second_fields", "second_edits", "expected_corrections"),
    [
        ({}, None, [("ann", ["haemorrhage"])]),
        ({}, ENLARGE_CUP, [("ben", ["optic cup"])]),
        ({"right_grade": "severe"}, ENLARGE_CUP, []),
    ],
)
def test_correction_of_first_reader_is_hidden_until_case_is_settled(
    create_site, second_fields, second_edits, expected_corrections
):
    harness = create_site("second_reading = true")
    submit_edits(harness, REJECT_RING)
    ben = harness.create_client("ben")
    assert count_outlines(ben) == 2
    assert "rejected_lesions" not in ben.get("/cases/1").text
    assert "rejected_lesions" in harness.create_client("ann").get("/cases/1").text

    assert submit_edits(harness, second_edits, "ben", **second_fields).status_code == 200

    corrections = zip(*map(harness.fetch_column, (MaskCorrection.reviewer_name, MaskCorrection.labels)), strict=True)
    assert list(corrections) == expected_corrections


def test_correction_with_results_held_for_review_never_sends_model_masks(create_site, memory_pacs):
    harness = create_site(report=ReportSettings(hold_until_review=True))
    submit_edits(harness, REJECT_RING)
    assert run_batch(harness) == []
    assert {item.SeriesNumber for item in memory_pacs.list_instances()[1:]} == {9002, 9007, 9008, 9100, 9200}


def test_correction_for_pacs_without_seg_replaces_overlay(create_site, memory_pacs):
    harness = create_site(pacs_options={"segmentations": False})
    submit_edits(harness, REJECT_RING)
    assert run_batch(harness) == []
    [capture] = [item for item in list_standing_instances(memory_pacs.list_instances()) if item.Modality == "OT"]
    assert capture.ImageComments == "Corrected by a reviewer"


@pytest.mark.parametrize("is_sent_first", [False, True])
def test_correction_after_patient_is_changed_stands_under_new_patient(
    create_site, memory_pacs, photograph, is_sent_first
):
    harness = create_site()
    submit_edits(harness, REJECT_RING)
    if is_sent_first:
        assert run_batch(harness) == []
    moved_photograph = deepcopy(photograph)
    moved_photograph.update({"PatientID": "OTHER", "PatientName": "Other^Patient"})
    memory_pacs.add_instances([moved_photograph])

    assert run_batch(harness) == []

    [segmentation] = list_standing_masks(memory_pacs.list_instances())
    assert (segmentation.PatientID, segmentation.ContentCreatorName) == ("OTHER", "Reviewer ANN^")
    assert count_outlines(harness.create_client("ann")) == 1


def test_correction_with_damaged_file_is_reported_and_not_replaced_by_model(create_site, memory_pacs):
    harness = create_site()
    submit_edits(harness, REJECT_RING)
    [path] = harness.archive.root.rglob("correction-*/segmentation.dcm")
    content = path.read_bytes()
    path.write_bytes(b"damaged")

    run_batch(harness)
    assert list_standing_masks(memory_pacs.list_instances()) == []
    assert sum(harness.fetch_column(File.store_failure_count)) == 1

    path.write_bytes(content)
    assert run_batch(harness) == []
    assert [item.SeriesNumber for item in list_standing_masks(memory_pacs.list_instances())] == [9007]


def test_correction_after_withdrawal_is_rejected_and_not_exported(create_site, memory_pacs, photograph, tmp_path):
    harness = create_site()
    submit_edits(harness, REJECT_RING)
    assert run_batch(harness) == []

    run_command(harness, "withdraw", "--accession", photograph.AccessionNumber, "--reason", "Misfiled")
    run_batch(harness)

    assert list_standing_masks(memory_pacs.list_instances()) == []
    assert export_training_set(harness, tmp_path / "out") == ([], {})


def test_correction_is_restored_to_postgresql_and_erased_with_patient(create_site, photograph, postgres, tmp_path):
    harness = create_site()
    submit_edits(harness, REJECT_RING)
    site = SiteHarness(harness.config_path.parent)
    site.run_command("backup", tmp_path / "backup")

    restored_site = SiteHarness(tmp_path / "restored").configure(postgres.create_database())
    assert restored_site.run_command("restore", tmp_path / "backup").exit_code == 0

    assert restored_site.read_files() == site.read_files()
    for table_name in ("mask_corrections", "verdicts"):
        assert restored_site.read_rows()[table_name] == site.read_rows()[table_name] != []
    restored_site.run_command("erase", "--patient-id", photograph.PatientID, "--why", "Request", "--yes")
    assert (restored_site.read_rows()["mask_corrections"], restored_site.read_files()) == ([], {})


def test_training_set_has_only_corrected_or_accepted_masks(create_site, tmp_path):
    harness = create_site()
    cup_labels = {"optic disc", "optic cup"}
    for edits, rating, expected_labels in (
        (None, "", set()),
        (ENLARGE_CUP, "false", cup_labels),
        (None, "true", {*cup_labels, "hard exudate", "soft exudate", "haemorrhage", "microaneurysm"}),
    ):
        submit_edits(harness, edits, right_segmentation_acceptable=rating, note=rating)
        assert set(export_training_set(harness, tmp_path / f"out-{rating}")[1]) == expected_labels


def test_training_set_has_corrected_masks_and_grades_without_identifiers(
    create_site, memory_pacs, photograph, tmp_path
):
    pixels = np.array(photograph.pixel_array)
    cv2.putText(pixels, "ID", (2, 12), cv2.FONT_HERSHEY_PLAIN, 0.9, (255, 255, 255))
    photograph.set_pixel_data(pixels, "RGB", 8, generate_instance_uid=False)
    harness = create_site()
    submit_edits(harness, REJECT_RING, right_oedema="true", right_other_diseases="cataract", note="Told Patient.")
    unseen_photograph = deepcopy(create_photograph(Eye.LEFT))
    unseen_photograph.update({keyword: photograph.get(keyword) for keyword in ("StudyInstanceUID", "AccessionNumber")})
    memory_pacs.add_instances([unseen_photograph])
    assert run_batch(harness) == []

    [row], masks = export_training_set(harness, tmp_path / "out")

    assert list(row.values())[2:-1] == ["R", "2", "yes", "no", "no", "yes"]
    with open(tmp_path / "out/results.csv", encoding="utf-8-sig") as file:
        [result] = (item for item in csv.DictReader(file) if item["photograph"] == row["image"])
    assert (result["patient"], result["haemorrhage_count"]) == (row["patient"], "1")
    assert result["corrected_segments"] == "haemorrhage"
    assert {label: cv2.connectedComponents(mask)[0] - 1 for label, mask in masks.items()} == {
        "hard exudate": 1,
        "soft exudate": 0,
        "haemorrhage": 1,
        "microaneurysm": 0,
    }
    image = Image.open(io.BytesIO((tmp_path / f"out/training_set/images/{row['image']}.png").read_bytes()))
    assert image.info == {}
    assert pixels[:16, :24].max() == 255 and not np.asarray(image)[:16, :24].any()
    assert np.array_equal(np.asarray(image)[50:180, 50:180], pixels[50:180, 50:180])
    assert "exported as pseudonymised photographs" in harness.fetch_column(AuditLogEntry.action)
    [image] = read_site_dataset(tmp_path / "out/training_set")
    assert row["patient"] in image.patient
