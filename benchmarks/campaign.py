"""Long-running fault injection. From the repository root:

    python -m benchmarks.campaign faults
    python -m benchmarks.campaign kills [--count 200]
    python -m benchmarks.campaign soak [--count 2000]

`faults` runs the fault tests on both databases. The daemon, the database, the archive and the DICOM traffic are real.
A constant analysis replaces the model.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from datetime import date, timedelta
from functools import cache
from pathlib import Path

import psutil

from daemon.batch.runner import BatchRunner
from daemon.context import create_site_context
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from monai_bundle.manifest import SHIPPED
from storage.clock import get_utc_now
from storage.domain.dicom_entities import Eye
from storage.maintenance.verification import verify_archive
from tests.support.batch_harness import BatchHarness, build_dimse_section
from tests.support.fake_pipeline import create_fake_pipeline
from tests.support.faulty import FaultyPacs
from tests.support.kills import PRELOADED_MODULES, PROCESS_CONTEXT, kill_repeatedly, run_batch_subprocess
from tests.support.orthanc import Orthanc
from tests.support.postgres import PostgresServer

PHOTOGRAPHS_PER_RUN = 100
MAX_KILLS_PER_SITE = 10
FAULT_TEST_PATHS = (
    "tests/integration/batch/test_runner.py",
    "tests/integration/batch/test_faults.py",
    "tests/integration/batch/test_identity.py",
    "tests/integration/pacs/test_storage_scp.py",
    "tests/integration/pacs/test_study_queries.py",
    "tests/e2e/orthanc/test_pacs_interoperability.py",
)


@cache
def get_small_jpeg(eye):
    return encode_jpeg(load_retina_image(eye)[::6, ::6])


def create_photographs(patient_numbers, study_date):
    studies = [
        create_study(patient_number, f"Patient{patient_number}", study_date) for patient_number in patient_numbers
    ]
    return [create_ophthalmic_photograph(get_small_jpeg(eye), study, eye) for study in studies for eye in Eye]


def run_fault_tests():
    for dialect, other_dialect in (("sqlite", "postgresql"), ("postgresql", "sqlite")):
        print(f"On {dialect}:", flush=True)
        command_line = [sys.executable, "-m", "pytest", "-q", *FAULT_TEST_PATHS, "-k", f"not {other_dialect}"]
        subprocess.run(command_line, env=os.environ | {"FUNDUSD_TEST_DATABASE": dialect}, check=True)


def measure_run_cpu_seconds(archive_directory):
    """Return the CPU time of an uninterrupted run that confirms one study and processes another."""
    with FaultyPacs(create_photographs([1], date.today())) as pacs:
        harness = BatchHarness(archive_directory, SHIPPED, [build_dimse_section(pacs)])
        harness.run_batch()
        pacs.add_instances(create_photographs([2], date.today()))
        _, cpu_seconds = run_batch_subprocess(harness)
    return cpu_seconds


def run_kill_test(scratch_directory, kill_count):
    """Kill batch runs at random times, on both databases, and verify that every site recovers."""
    PROCESS_CONTEXT.set_forkserver_preload(
        [*PRELOADED_MODULES, "daemon.demo.synthetic_studies", "tests.support.orthanc", "tests.support.postgres"]
    )
    max_cpu_seconds = measure_run_cpu_seconds(scratch_directory / "calibration")
    rng = random.Random(0)
    kills_by_dialect = {"SQLite": Counter(), "PostgreSQL": Counter()}
    photograph_counts = Counter()
    resend_counts = Counter()
    with PostgresServer() as postgres:
        while remaining_count := kill_count - sum(kills.total() for kills in kills_by_dialect.values()):
            dialect, kills = min(kills_by_dialect.items(), key=lambda item: item[1].total())
            database_url = postgres.create_database() if dialect == "PostgreSQL" else None
            photographs = create_photographs([1, 2], date.today())
            photograph_counts[dialect] += len(photographs)
            archive_directory = scratch_directory / str(photograph_counts.total())
            with FaultyPacs(photographs) as pacs:
                harness = BatchHarness(archive_directory, SHIPPED, [build_dimse_section(pacs)], database_url)
                kills.update(kill_repeatedly(harness, rng, max_cpu_seconds, min(MAX_KILLS_PER_SITE, remaining_count)))
                harness.assert_recovers(pacs.list_instances, photographs)
                harness.database.close()
                resend_counts[dialect] += pacs.store_counts.total() - len(pacs.store_counts)
            print(
                f"{dialect}: {kills.total()} kills, {photograph_counts[dialect]} photographs with each result once, "
                f"{resend_counts[dialect]} instances resent with the same UID. Last event before a kill: {dict(kills)}",
                flush=True,
            )


def run_soak_test(scratch_directory, photograph_count):
    """Run one batch per simulated day in this process, against Orthanc, and print the resource use after each."""
    process = psutil.Process()
    with Orthanc(scratch_directory / "orthanc", SyncStorageArea=False) as orthanc:
        pacs_sections = [build_dimse_section(orthanc, ae_title="ORTHANC")]
        harness = BatchHarness(scratch_directory / "archive", SHIPPED, pacs_sections, schedule={"look_back_days": 0})
        print("photographs  resident MB  threads  open files  CPU seconds")
        for total in range(PHOTOGRAPHS_PER_RUN, photograph_count + 1, PHOTOGRAPHS_PER_RUN):
            now = get_utc_now() + timedelta(total // PHOTOGRAPHS_PER_RUN)
            patient_numbers = range((total - PHOTOGRAPHS_PER_RUN) // len(Eye), total // len(Eye))
            orthanc.upload_instances(create_photographs(patient_numbers, now.date()))
            context = create_site_context(harness.settings, harness.database, lambda now=now: now)
            assert BatchRunner(context, create_pipeline=create_fake_pipeline).run().errors == []
            assert harness.count_photographs() == {"delivered": total}
            assert orthanc.http.get("/statistics").json()["CountInstances"] == 4 * total
            print(
                f"{total:>11}  {process.memory_info().rss / 1e6:>11.0f}  {threading.active_count():>7}  "
                f"{process.num_fds():>10}  {time.process_time():>11.0f}",
                flush=True,
            )
        report = verify_archive(harness.database)
        print(f"{report.file_count} archive files, {len(report.errors)} damaged.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=("faults", "kills", "soak"))
    parser.add_argument("--count", type=int, help="the number of kills, or of photographs for soak")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        match options.scenario:
            case "faults":
                run_fault_tests()
            case "kills":
                run_kill_test(Path(directory_name), options.count or 200)
            case "soak":
                run_soak_test(Path(directory_name), options.count or 2000)
