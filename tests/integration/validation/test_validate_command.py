"""`validate` and `calibrate`, with a pipeline that gives every photograph a referral score of 0.01."""

import json

import pytest
from typer.testing import CliRunner

from daemon.cli import app
from daemon.errors import FundusdError
from daemon.settings import read_settings
from monai_bundle.errors import SheetError
from monai_bundle.manifest import Bundle
from storage.domain.triage import Reason
from tests.support.batch_harness import filter_results
from tests.support.fake_pipeline import create_fake_pipeline
from tests.support.site import write_settings


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.setattr("daemon.compute.pipeline.create_pipeline", create_fake_pipeline)
    monkeypatch.chdir(tmp_path)
    return lambda command_line: CliRunner().invoke(app, command_line.split(), catch_exceptions=False).stdout


def write_inputs(directory, sheet_text, contents_by_name):
    (directory / "grades.csv").write_text(sheet_text)
    (directory / "in").mkdir()
    for name, content in contents_by_name.items():
        (directory / "in" / name).write_bytes(content)


def test_validate_with_imperfect_sheet_scores_or_names_every_row_and_image(tmp_path, run_command, thumbnail_jpegs):
    sheet_rows = [
        "Image;Grade;Patient;Eye;Camera",
        "a;severe;P1;OD;<b>One</b>",
        "B.JPG;0;p1;OS;<B>one</B>",
        "absent.jpg;2",
        "a.jpg;3,0;P1;right",
        "conflict;0",
        "conflict;4",
        "ungraded;",
        "corrupt;2",
        ";200",
    ]
    contents = dict.fromkeys(("a.jpg", "b.jpg", "conflict.jpg", "ungraded.jpg", "extra.jpg"), thumbnail_jpegs["R"])
    write_inputs(tmp_path, "\n".join(sheet_rows), contents | {"corrupt.jpg": thumbnail_jpegs["R"][:900]})

    output = run_command("validate in --grades grades.csv --out out")

    summary = json.loads((tmp_path / "out/validation.json").read_text())
    assert (summary["image_count"], summary["by_eye"]["count"], summary["by_patient"]["count"]) == (2, 2, 1)
    assert [(problem["row"], problem["kind"]) for problem in summary["problems"]] == [
        *((4, "row_without_image"), (5, "repeated_row"), (6, "ambiguous"), (7, "ambiguous")),
        *((8, "row_without_grade"), (9, "not_analysed"), (10, "row_without_image"), (None, "image_without_row")),
    ]
    assert "absent.jpg" in output
    assert "in/extra.jpg" in output
    assert [camera["camera"] for camera in summary["cameras"]] == ["<b>One</b>"]
    page = (tmp_path / "out/validation.html").read_text()
    assert "&lt;b&gt;One" in page
    assert page.count('<figure class="missed">') == 1
    assert page.count("data:image/jpeg") == 2


def test_validate_with_invalid_grades_names_each_row(tmp_path, run_command):
    write_inputs(tmp_path, "image,grade\na,5\nb,0\nc,mild to moderate", {})
    with pytest.raises(SheetError, match=r"row 2, .*\n.*row 4, "):
        run_command("validate in --grades grades.csv --out out")


def test_validate_by_accession_matches_eyes_and_changes_nothing(
    tmp_path, run_command, faulty_pacs, create_study_photographs
):
    photographs = create_study_photographs(AccessionNumber="0042")
    faulty_pacs.add_instances(photographs)
    write_settings(tmp_path, faulty_pacs.port, "DEMO")
    (tmp_path / "grades.csv").write_text("Accession Number,eye,grade\n0042,L,3\n0042,R,0\n0043,R,0\n*,R,0")

    run_command("validate --grades grades.csv --out out --config fundusd.toml")

    summary = json.loads((tmp_path / "out/validation.json").read_text())
    assert {image["eye"]: image["grade"] for image in summary["images"]} == {"L": 3, "R": 0}
    assert summary["by_patient"]["count"] == 1
    assert [problem["row"] for problem in summary["problems"]] == [4, 5]
    assert not (tmp_path / "archive").exists()
    assert filter_results(faulty_pacs.list_instances()) == []


def test_calibrate_from_validation_records_camera_and_rejects_other_bundle(tmp_path, run_command, thumbnail_jpegs):
    write_inputs(tmp_path, "image,grade\na,2", {"a.jpg": thumbnail_jpegs["R"]})
    config_path = write_settings(tmp_path, 4242, "DEMO")
    run_command("validate in --grades grades.csv --out out")
    summary_path = tmp_path / "out/validation.json"
    summary = json.loads(summary_path.read_text())
    summary["images"] = [
        summary["images"][0] | {"patient_index": index, "grade": 2 * (index >= 30), "referral_score": index / 100}
        for index in range(60)
    ]
    summary_path.write_text(json.dumps(summary))
    command_line = "calibrate --config fundusd.toml --miss-rate 0.1 --camera Acme"

    assert 'calibrated_cameras = ["acme"]' in run_command(f"{command_line} --validation out --dry-run")
    run_command(f"{command_line} --validation out")

    triage_settings = read_settings(config_path).triage
    assert (triage_settings.referral_score, triage_settings.calibrated_cameras) == (0.3, ("acme",))
    with pytest.raises(FundusdError, match="'acme' is excluded: it has 1 referable"):
        run_command(f"{command_line} in --grades grades.csv")
    summary_path.write_text(json.dumps(summary | {"bundle": "another"}))
    with pytest.raises(FundusdError, match="is for bundle another"):
        run_command(f"{command_line} --validation out")


def test_batch_at_calibrated_site_queues_every_case_of_new_camera(
    batch_harness, faulty_pacs, create_study_photographs, monkeypatch
):
    monkeypatch.setattr("daemon.triage.case_rules.QUALITY_CONTROL_INTERVAL", 2**40)
    batch_harness.update_settings(triage={"calibrated_for": Bundle().version, "calibrated_cameras": ["Acme One"]})
    for model_name in ("One", "Two"):
        attributes = {"Manufacturer": "Acme", "ManufacturerModelName": model_name, "StationName": ""}
        faulty_pacs.add_instances(create_study_photographs(PatientID=model_name, **attributes))

    batch_harness.run_batch()

    reasons_by_model = {patient_id: reasons for (patient_id, _), reasons in batch_harness.get_case_reasons().items()}
    assert reasons_by_model == {"One": set(), "Two": {Reason.QUALITY_CONTROL}}
