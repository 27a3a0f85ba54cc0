"""Measures the sending of results to Orthanc, and the PDF, for `benchmarks.speed`. One analysis is reused."""

import os
import shutil
import subprocess
import time
from datetime import date
from unittest.mock import patch

from daemon.compute.pipeline import AnalysisPipeline
from daemon.delivery.send_queue import PacsSender
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study
from daemon.run_state import BatchRunState
from daemon.triage.thresholds import resolve_site_thresholds
from monai_bundle.manifest import SHIPPED, Bundle
from storage.domain.dicom_entities import Eye
from storage.repositories.deliveries import list_photograph_ids_to_deliver
from tests.support.batch_harness import BatchHarness, build_dimse_section
from tests.support.fake_pipeline import FakeWorkerPool
from tests.support.orthanc import Orthanc


class ReplayingWorkerPool(FakeWorkerPool):
    def __init__(self, analysis):
        self._analysis = analysis

    def _analyze_image(self, image):
        return self._analysis


def create_backlog(orthanc, jpeg_bytes, analysis, study_count, archive_directory, association_count=1):
    """Run a batch of two-eyed studies that sends nothing. Return its harness, and the seconds for each study's PDF."""
    studies = [create_study(index, "Bench", date.today()) for index in range(study_count)]
    orthanc.upload_instances(create_ophthalmic_photograph(jpeg_bytes, study, eye) for study in studies for eye in Eye)
    section = build_dimse_section(orthanc, ae_title="ORTHANC", associations=association_count)
    harness = BatchHarness(archive_directory, SHIPPED, [section])
    thresholds = resolve_site_thresholds(Bundle(), harness.settings.triage)
    pipeline = AnalysisPipeline(ReplayingWorkerPool(analysis), thresholds)
    with patch.object(PacsSender, "submit_photographs"):
        run_state = harness.create_runner(create_pipeline=lambda *_: pipeline).run()
    assert not run_state.errors, run_state.errors
    return harness, run_state.timer.seconds_by_stage["report"] / study_count


def measure_sending_rate(harness):
    """Return the photographs a second whose results are verified and stored, with half a study's PDF each."""
    photograph_ids = harness.read_repository(list_photograph_ids_to_deliver, ["main"])
    run_state = BatchRunState()
    start_time = time.perf_counter()
    with PacsSender(harness.settings.pacs[0], harness.context, run_state) as sender:
        sender.submit_photographs(photograph_ids)
    assert not run_state.errors, run_state.errors
    assert run_state.counters.sent == 3.5 * len(photograph_ids)
    return len(photograph_ids) / (time.perf_counter() - start_time)


def measure_storescu_rate(orthanc, association_count, scratch_directory):
    """Return the photographs a second at which DCMTK copies the results in `orthanc` to an empty Orthanc."""
    query = {"Level": "Instance", "Query": {"Manufacturer": "fundusd"}}
    paths = []
    for orthanc_id in orthanc.http.post("/tools/find", json=query).json():
        paths.append(scratch_directory / f"{orthanc_id}.dcm")
        paths[-1].write_bytes(orthanc.http.get(f"/instances/{orthanc_id}/file").content)
    paths.sort(key=lambda path: path.stat().st_size)
    with Orthanc(scratch_directory / "empty") as destination:
        # pynetdicom installs a program of the same name in the virtual environment.
        options = ("--required", "--propose-jls-lossless", "-aet", "FUNDUSD", "-aec", "ORTHANC")
        command = [shutil.which("storescu", path=os.defpath), *options, "127.0.0.1", str(destination.port)]
        start_time = time.perf_counter()
        processes = [
            subprocess.Popen([*command, *paths[index::association_count]], env=os.environ | {"TCP_NODELAY": "1"})
            for index in range(association_count)
        ]
        assert [process.wait() for process in processes] == [0] * association_count
        elapsed_seconds = time.perf_counter() - start_time
        assert len(destination.http.get("/instances").json()) == len(paths)
    return len(paths) / 3.5 / elapsed_seconds
