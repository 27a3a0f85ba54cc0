"""Measures the time from the end of a camera's C-STORE to the answer on the photographer's page.

    python -m benchmarks.arrival [--megapixels 12] [--studies 5]

It runs `fundusd serve` with the shipped bundle, pushes each eye of the sample photograph, and polls as the page does.
The CPU time is that of the service and its worker over the same interval.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from datetime import date
from itertools import count
from pathlib import Path

import cv2
import httpx
import psutil
from pynetdicom import AE

from daemon.demo.embedded_pacs import AE_TITLE, EmbeddedPacs
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from storage.domain.dicom_entities import Eye
from tests.support.orthanc import find_free_port
from tests.support.site import BIN_DIRECTORY, write_settings

PASSWORD = "a benchmark password"
PAGE_REFRESH_SECONDS = 0.5

_PATIENT_NUMBERS = count()


def get_cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def push_photograph(photograph, port):
    """Return the time at which the C-STORE response arrived."""
    camera = AE("CAMERA")
    camera.add_requested_context(photograph.SOPClassUID, photograph.file_meta.TransferSyntaxUID)
    association = camera.associate("127.0.0.1", port, ae_title="FUNDUSD")
    assert association.send_c_store(photograph).Status == 0
    end_time = time.perf_counter()
    association.release()
    return end_time


def wait_for_advice(client):
    """Return the advice on the latest study, once it has no pending photograph."""
    version = ""
    while True:
        response = client.get("/arrivals/studies", params={"version": version})
        if response.status_code != 204:
            version = re.search(r'data-version="(.*?)"', response.text)[1]
            advice = re.search(r'class="advice">(.*?)<', response.text)[1]
            if "Checking" not in advice:
                return advice
        time.sleep(PAGE_REFRESH_SECONDS)


def measure_arrivals(service, client, listener_port, megapixels, study_count):
    """Return the wall-clock and CPU seconds of each photograph."""
    side = round((megapixels * 1e6) ** 0.5)
    jpeg_by_eye = {eye: encode_jpeg(cv2.resize(load_retina_image(eye), (side, side))) for eye in Eye}
    measurements = []
    for _ in range(study_count):
        study = create_study(next(_PATIENT_NUMBERS), "Benchmark", date.today())
        for eye, jpeg_bytes in jpeg_by_eye.items():
            start_time = push_photograph(create_ophthalmic_photograph(jpeg_bytes, study, eye), listener_port)
            start_cpu_seconds = get_cpu_seconds(service)
            wait_for_advice(client)
            measurements.append((time.perf_counter() - start_time, get_cpu_seconds(service) - start_cpu_seconds))
    return measurements


@contextmanager
def run_service(site_directory):
    """Yield the process of a ready service, a photographer's HTTP client and the listener's port."""
    listener_port, review_port = find_free_port(), find_free_port()
    sections = (
        f"[listener]\nhost = '127.0.0.1'\nport = {listener_port}\ncameras = ['CAMERA']\n"
        f"[review]\nport = {review_port}\n[schedule]\ncron = '0 0 29 2 *'\n"
    )
    with EmbeddedPacs() as pacs:
        config_option = ["--config", write_settings(site_directory, pacs.port, AE_TITLE, extra_settings=sections)]
        command = [BIN_DIRECTORY / "fundusd", "accounts", "add", "pho", "--role", "photographer", *config_option]
        subprocess.run(command, input=PASSWORD, text=True, check=True, capture_output=True)
        log_path = site_directory / "log"
        with (
            log_path.open("w") as log_file,
            httpx.Client(base_url=f"http://127.0.0.1:{review_port}", timeout=60) as client,
        ):
            service = psutil.Popen(
                [BIN_DIRECTORY / "fundusd", "serve", *config_option], stdout=log_file, stderr=log_file
            )
            try:
                while "arrival worker is ready" not in (log_text := log_path.read_text()):
                    assert service.poll() is None and "Analysis on arrival failed" not in log_text, log_text
                    time.sleep(1)
                csrf_token = client.get("/login/state").json()["csrf"]
                client.post("/login", data={"csrf": csrf_token, "name": "pho", "password": PASSWORD})
                yield service, client, listener_port
            finally:
                service.terminate()
                service.wait()


def main(site_directory, megapixels, study_count):
    with run_service(site_directory) as connection:
        measurements = measure_arrivals(*connection, megapixels, study_count)
    for label, values in zip(("Seconds", "CPU seconds"), zip(*measurements, strict=True), strict=True):
        print(f"{label}: median {statistics.median(values):.2f}, maximum {max(values):.2f}")
    print(f"Load average: {psutil.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, default=12)
    parser.add_argument("--studies", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        main(Path(directory_name), options.megapixels, options.studies)
