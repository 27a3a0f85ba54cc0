"""Checks the DICOM objects of a real analysis with dicom3tools and DCMTK."""

import io
import subprocess

import pydicom
import pytest

from daemon.ingest.parsing import parse_dicom
from daemon.ingest.source import validate_source
from daemon.results.builder import build_result
from storage.dicom.common import TYPE_2_KEYWORDS, encode_dataset
from storage.domain.triage import TriageThresholds
from tests.support.dicom import get_result_laterality, list_dciodvfy_errors


def build_dicom_files(photograph, analysis):
    """Return the content of each DICOM file of the result, by file name."""
    header = validate_source(parse_dicom(encode_dataset(photograph))).header
    return {
        file.name: file.content for file in build_result(header, analysis, TriageThresholds(0.5)).files if file.sop_uid
    }


@pytest.mark.parametrize("absent_keywords", [(), (*TYPE_2_KEYWORDS, "ImageLaterality", "PatientOrientation")])
def test_result_objects_full_or_minimal_source_header_pass_dciodvfy(
    make_study, diseased_analysis, dicom_tools, tmp_path, absent_keywords
):
    photograph = make_study()[0]
    for keyword in absent_keywords:
        delattr(photograph, keyword)
    dicom_files = build_dicom_files(photograph, diseased_analysis)
    assert len(dicom_files) == 4
    for file_name, content in dicom_files.items():
        (tmp_path / file_name).write_bytes(content)
        assert list_dciodvfy_errors(tmp_path / file_name, tmp_path) == []


def test_measurement_report_read_by_dsrdump_contains_measurements(make_study, diseased_analysis, dicom_tools, tmp_path):
    report_path = tmp_path / "report.dcm"
    photograph = make_study()[0]
    photograph.PixelSpacing = [0.01, 0.01]
    report_path.write_bytes(build_dicom_files(photograph, diseased_analysis)["report.dcm"])
    dump = subprocess.run(["dsrdump", "+Pl", report_path], capture_output=True, text=True, check=True)
    assert "E: " not in dump.stderr
    cup_to_disc = diseased_analysis.findings.measurements.get_value("cup_to_disc")
    assert f'"Cup to disc ratio vertical")="{cup_to_disc}"' in dump.stdout
    crae_micrometres = round(diseased_analysis.findings.measurements.get_value("crae") * 10, 1)
    assert f'"central retinal artery equivalent in micrometres")="{crae_micrometres}" (um,' in dump.stdout
    for expected_text in ("upper bound of 90% prediction interval", '"Right"', "Automated, not reviewed"):
        assert expected_text in dump.stdout


@pytest.mark.parametrize(
    ("character_set", "patient_name"),
    [("ISO_IR 100", "Müller^Zoë"), ("ISO_IR 144", "Иванов^Иван"), (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎")],
)
def test_result_objects_any_character_set_preserve_patient_attributes(
    make_study, healthy_analysis, character_set, patient_name
):
    photograph = make_study()[1]
    photograph.update(
        {"SpecificCharacterSet": character_set, "PatientName": patient_name, "PatientSex": "U", "Laterality": "L"}
    )
    del photograph.ImageLaterality
    for content in build_dicom_files(photograph, healthy_analysis).values():
        result = pydicom.dcmread(io.BytesIO(content))
        assert (result.PatientName, result.PatientSex, get_result_laterality(result)) == (patient_name, "U", "L")
        assert result.IssuerOfPatientID == "DEMO"
