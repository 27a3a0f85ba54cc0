import csv
import json
import os
from pathlib import Path

from daemon.analysis.measurements.definitions import MEASUREMENT_DEFINITIONS
from daemon.batch.local_files import FileResult, analyse_files, write_measurement_table
from daemon.settings.local import read_local_settings
from storage.domain.result_summary import UnanalysedSummary
from tests.support.fake_pipeline import create_fake_pipeline
from tests.support.result_summaries import create_result_summary


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_measurement_table_with_mixed_results_has_documented_column_for_every_measurement(tmp_path):
    measurements = {"cup_to_disc": {"value": 0.42, "low": 0.38, "high": 0.47}, "custom_index": {"value": -1.5}}
    summaries = [
        create_result_summary(measurements=measurements, missing_measurements={"avr": "No disc."}),
        UnanalysedSummary(source="=1+1.jpg", status="failed", message="Truncated."),
    ]

    write_measurement_table([FileResult(Path("eye"), summary) for summary in summaries], tmp_path)

    analysed, failed = read_rows(tmp_path / "measurements.csv")
    assert [analysed[name] for name in ("cup_to_disc_low", "custom_index", "avr")] == ["0.38", "-1.5", ""]
    assert analysed["not_measured"] == "avr: No disc."
    assert [failed[name] for name in ("source", "flagged", "cup_to_disc")] == ["'=1+1.jpg", "True", ""]
    assert MEASUREMENT_DEFINITIONS.keys() <= analysed.keys()
    dictionary = read_rows(tmp_path / "measurements_dictionary.csv")
    assert [row["column"] for row in dictionary] == list(analysed)
    assert all(row["description"] and row["type"] for row in dictionary)


def test_analyse_files_again_without_masks_removes_earlier_masks(tmp_path, thumbnail_jpegs):
    input_path = tmp_path / os.fsdecode(b"M\xfcller.jpg")
    input_path.write_bytes(thumbnail_jpegs["R"])
    directory = tmp_path / "out"
    mask_counts = []
    for write_masks in (True, False):
        with create_fake_pipeline(*read_local_settings(None, None), 1) as pipeline:
            list(analyse_files({input_path: directory}, pipeline, write_masks=write_masks))
        mask_counts.append(len(list(directory.glob("masks/*.png"))))
    assert mask_counts == [9, 0]
    assert json.loads((directory / "result.json").read_text())["source"].endswith("M\\xfcller.jpg")
