"""Runs a batch of 40 test photographs against Orthanc, verifies the results, and prints the time of each stage.

    python -m benchmarks.night DATA [--keep DIR]

DATA is the data directory that docs/reference/datasets.md describes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from datetime import date
from pathlib import Path

import pydicom

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg
from storage.domain.dicom_entities import Eye
from tests.support.dicom import get_source_uid, list_dciodvfy_errors
from tests.support.orthanc import DICOMWEB_PLUGIN_PATH, Orthanc
from tests.support.site import get_status, run_fundusd, write_settings
from training.data.datasets import load_split
from training.data.labelled_image import Split

IMAGE_COUNT_BY_DATASET = {"rite": 14, "hrf": 8, "fundus_avseg": 10, "idrid": 8}
# pynetdicom installs a program of the same name in the virtual environment.
MOVESCU_PATH = shutil.which("movescu", path=os.defpath)


def create_sources(data_directory):
    """Return DICOM photographs by SOP Instance UID. The datasets give no laterality, so the headers have none."""
    images = [
        image
        for name, image_count in IMAGE_COUNT_BY_DATASET.items()
        for image in load_split(data_directory, name, Split.TEST)[:image_count]
    ]
    sources = {}
    for index, image in enumerate(images):
        is_jpeg = image.image_path.suffix == ".jpg"
        jpeg_bytes = image.image_path.read_bytes() if is_jpeg else encode_jpeg(image.read_pixels())
        source = create_ophthalmic_photograph(jpeg_bytes, create_study(index, image.name, date.today()), Eye.LEFT)
        del source.ImageLaterality
        sources[source.SOPInstanceUID] = source
    return sources


def verify_results(orthanc, sources, site_directory):
    segs = [instance for instance in orthanc.list_instances() if instance.Modality == "SEG"]
    assert len({(get_source_uid(seg), seg.SeriesNumber) for seg in segs}) == len(segs) == 2 * len(sources)
    for seg in segs:
        for keyword in ("PatientID", "PatientName", "StudyInstanceUID", "Rows", "Columns"):
            assert seg.get(keyword) == sources[get_source_uid(seg)].get(keyword)
    paths = [path for name in ("segmentation", "uncertainty") for path in site_directory.glob(f"archive/**/{name}.dcm")]
    assert {pydicom.dcmread(path).SOPInstanceUID for path in paths} == {seg.SOPInstanceUID for seg in segs}
    errors = [error for path in paths for error in list_dciodvfy_errors(path, site_directory)]
    print(f"{len(segs)} SEG instances in Orthanc and the archive match their sources; dciodvfy errors: {len(errors)}")
    summaries = [json.loads(path.read_text()) for path in site_directory.glob("archive/**/result.json")]
    reason_counts = Counter(reason for summary in summaries for reason in summary["reasons"])
    print("Flagged:", sum(summary["flagged"] for summary in summaries), dict(reason_counts))


def verify_retrieval(orthanc, sources, site_directory):
    """Retrieve each whole study with DCMTK's movescu and with WADO-RS, both with their defaults."""
    instance_counts = Counter(instance.StudyInstanceUID for instance in orthanc.list_instances())
    for source in sources.values():
        study_uid = source.StudyInstanceUID
        response = orthanc.http.get(f"/dicom-web/studies/{study_uid}").raise_for_status()
        assert response.content.count(b"Content-Type: application/dicom") == instance_counts[study_uid]
        with tempfile.TemporaryDirectory(dir=site_directory) as output_directory:
            keys = ["-k", "QueryRetrieveLevel=STUDY", "-k", f"StudyInstanceUID={study_uid}"]
            options = ["-S", "-aet", "FUNDUSD", "-aec", "ORTHANC", "--port", "11112", "-od", output_directory]
            subprocess.run([MOVESCU_PATH, *options, *keys, "127.0.0.1", str(orthanc.port)], check=True)
            assert len(list(Path(output_directory).iterdir())) == instance_counts[study_uid]
    print(f"movescu and WADO-RS each retrieve all {instance_counts.total()} instances of {len(sources)} studies")


def main(data_directory, site_directory):
    site_directory.mkdir(exist_ok=True)
    sources = create_sources(data_directory)
    with Orthanc(site_directory / "orthanc", Plugins=[str(DICOMWEB_PLUGIN_PATH)]) as orthanc:
        orthanc.upload_instances(sources.values())
        config_path = write_settings(site_directory, orthanc.port, "ORTHANC")
        start_time = time.perf_counter()
        output = run_fundusd("run-once", "--config", config_path, "--timings", check=True).stdout
        elapsed_seconds = time.perf_counter() - start_time
        print("Photographs:", get_status(config_path)["photographs"])
        verify_results(orthanc, sources, site_directory)
        print("Second run:", run_fundusd("run-once", "--config", config_path, check=True).stdout.strip())
        verify_retrieval(orthanc, sources, site_directory)
    print("\nSeconds per photograph. Stages run in separate processes or threads, so their times overlap.")
    for stage, seconds in [*re.findall(r"(\w+): ([\d.]+) s", output), ("wall-clock", elapsed_seconds)]:
        print(f"{stage:<10}{float(seconds) / len(sources):>10.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        main(options.data, options.keep or Path(directory_name))
