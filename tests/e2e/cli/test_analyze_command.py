import csv
import json

import numpy as np
import pydicom
import pytest
from PIL import Image

from daemon.demo.synthetic_studies import convert_to_greyscale, encode_jpeg, load_retina_image
from storage.dicom.common import encode_dataset
from tests.support.dicom import read_segments
from tests.support.site import run_fundusd

STRUCTURE_LABELS = [
    *("artery", "vein", "optic disc", "optic cup", "macula"),
    *("hard exudate", "soft exudate", "haemorrhage", "microaneurysm"),
]


def test_analyze_with_valid_and_invalid_files_writes_result_for_each(tmp_path, make_study, small_jpegs):
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    (input_directory / "nested").mkdir(parents=True)
    right, left = make_study()
    left.ImageLaterality = "R"
    (input_directory / "partial.dcm").write_bytes(encode_dataset(right)[:5000])
    (input_directory / "eye.dcm").write_bytes(encode_dataset(right))
    (input_directory / "eye.jpg").write_bytes(small_jpegs["R"])
    (input_directory / "nested" / "mislabelled").write_bytes(encode_dataset(left))
    (input_directory / "grey.jpg").write_bytes(encode_jpeg(convert_to_greyscale(load_retina_image())))

    process = run_fundusd(
        "analyze", input_directory, tmp_path / "absent.png", "--out", output_directory, "--probabilities", "--masks"
    )

    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    summaries = {path.parent.name: json.loads(path.read_text()) for path in output_directory.glob("*/result.json")}
    sources = {name: summary.pop("source") for name, summary in summaries.items()}
    assert sources["eye-2"] == str(input_directory / "eye.jpg")
    with (output_directory / "measurements.csv").open(encoding="utf-8-sig") as file:
        rows = {row["directory"]: row for row in csv.DictReader(file)}
    assert {name: row["source"] for name, row in rows.items()} == sources
    assert float(rows["eye"]["cup_to_disc"]) == summaries["eye"]["cup_to_disc"]
    assert {name: summary["status"] for name, summary in summaries.items()} == {
        **dict.fromkeys(("eye", "eye-2", "mislabelled"), "analysed"),
        **dict.fromkeys(("partial", "absent"), "failed"),
        "grey": "skipped",
    }
    assert "truncated" in summaries["partial"]["message"]
    assert [path.name for path in (output_directory / "partial").iterdir()] == ["result.json"]
    assert "laterality" in summaries["mislabelled"]["reasons"]
    assert "laterality" not in summaries["eye"]["reasons"]
    result_directory = output_directory / "eye"
    masks = read_segments(result_directory / "segmentation.dcm")
    assert list(masks) == [*STRUCTURE_LABELS, "uncertain region"]
    np.testing.assert_array_equal(Image.open(result_directory / "masks/optic_disc.png"), masks["optic disc"] * 255)
    assert list(read_segments(result_directory / "probability.dcm")) == STRUCTURE_LABELS
    assert list(read_segments(result_directory / "uncertainty.dcm")) == ["error probability", "epistemic", "aleatoric"]
    assert pydicom.dcmread(result_directory / "report.dcm").PatientID == right.PatientID
    assert Image.open(result_directory / "overlay.png").width > 1000
    assert summaries["eye-2"] == summaries["eye"]
    for label, mask in read_segments(output_directory / "eye-2" / "segmentation.dcm").items():
        np.testing.assert_array_equal(mask, masks[label])


@pytest.mark.parametrize("arguments", [("--bundle", "."), ("--config", "absent.toml")])
def test_analyze_with_invalid_option_prints_one_line(tmp_path, arguments):
    process = run_fundusd("analyze", "eye.jpg", "--out", "out", *arguments, cwd=tmp_path)
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1
