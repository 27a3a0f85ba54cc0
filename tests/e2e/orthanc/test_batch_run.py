from datetime import date

import pydicom
import pytest

from daemon.demo.synthetic_studies import create_demo_photographs
from tests.support.batch_harness import COPIED_KEYWORDS
from tests.support.dicom import get_source_uid, list_dciodvfy_errors, read_segments
from tests.support.site import get_status, run_fundusd, write_settings


@pytest.mark.usefixtures("dicom_tools")
def test_run_once_against_orthanc_files_each_result_correctly_and_is_idempotent(start_orthanc, tmp_path, quick_bundle):
    orthanc = start_orthanc()
    photographs = {photograph.SOPInstanceUID: photograph for photograph in create_demo_photographs(date.today())}
    orthanc.upload_instances(photographs.values())
    config_path = write_settings(tmp_path, orthanc.port, "ORTHANC", quick_bundle)

    first_run = run_fundusd("run-once", "--config", config_path)

    assert first_run.returncode == 0, first_run.stderr
    assert "DEMO-" not in first_run.stdout + first_run.stderr
    status = get_status(config_path)
    assert status["photographs"] == {"delivered": 7, "skipped": 1, "waiting": 0, "failed": 0}
    assert status["queue"] == 4
    stored = [instance for instance in orthanc.list_instances() if instance.SOPInstanceUID not in photographs]
    documents = [instance for instance in stored if instance.Modality == "DOC"]
    assert len({document.StudyInstanceUID for document in documents}) == len(documents) == 4
    results = [instance for instance in stored if instance.Modality != "DOC"]
    segmentations = [result for result in results if result.Modality == "SEG"]
    assert len({(get_source_uid(seg), seg.SeriesNumber) for seg in segmentations}) == len(segmentations) == 14
    for result in results:
        source = photographs[get_source_uid(result)]
        for keyword in COPIED_KEYWORDS:
            assert result.get(keyword) == source.get(keyword)
    for segmentation in segmentations:
        source = photographs[get_source_uid(segmentation)]
        assert {frame.shape for frame in read_segments(segmentation).values()} == {(source.Rows, source.Columns)}
    archived_paths = list((tmp_path / "archive").glob("photographs/*/*/*/*.dcm"))
    archived_uids = {pydicom.dcmread(path).SOPInstanceUID for path in archived_paths}
    assert archived_uids == {result.SOPInstanceUID for result in results}
    assert [error for path in archived_paths for error in list_dciodvfy_errors(path, tmp_path)] == []

    second_run = run_fundusd("run-once", "--config", config_path)

    assert second_run.returncode == 0
    assert "Analysed 0 photographs" in second_run.stdout
    assert "sent 0 objects" in second_run.stdout
    assert len(orthanc.list_instances()) == len(photographs) + len(stored)
