"""Runs Debian's Orthanc for tests and benchmarks."""

import io
import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pydicom

from storage.dicom.common import encode_dataset

ORTHANC_PATH = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
DICOMWEB_PLUGIN_PATH = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
TIMEOUT_SECONDS = 60


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Orthanc:
    """Orthanc binds all interfaces, so it is configured to accept only loopback clients and the AE title FUNDUSD."""

    def __init__(self, storage_directory, **options):
        self.storage_directory = storage_directory
        self.port = find_free_port()
        self.http_port = find_free_port()
        self.options = {
            "DicomAet": "ORTHANC",
            "DicomPort": self.port,
            "HttpPort": self.http_port,
            "StorageDirectory": str(storage_directory),
            "IndexDirectory": str(storage_directory),
            "RemoteAccessAllowed": False,
            "DicomCheckCalledAet": True,
            "DicomCheckModalityHost": True,
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "DicomModalities": {"fundusd": ["FUNDUSD", "127.0.0.1", 11112]},
            **options,
        }
        # Orthanc closes a connection after one idle second, and a request sent at that moment is lost.
        no_keepalive = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.http_port}", trust_env=False, timeout=TIMEOUT_SECONDS, limits=no_keepalive
        )

    def __enter__(self):
        self.storage_directory.mkdir(parents=True, exist_ok=True)
        config_path = self.storage_directory / "orthanc.json"
        log_path = self.storage_directory / "log"
        config_path.write_text(json.dumps(self.options))
        self.process = subprocess.Popen([ORTHANC_PATH, f"--logfile={log_path}", config_path])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.http.get("/system")
                return self
            except httpx.TransportError:
                time.sleep(0.05)
        self.process.kill()
        raise RuntimeError(log_path.read_text())

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def upload_instances(self, instances):
        for instance in instances:
            self.http.post("/instances", content=encode_dataset(instance)).raise_for_status()

    def list_instances(self):
        return [
            pydicom.dcmread(io.BytesIO(self.http.get(f"/instances/{orthanc_id}/file").content))
            for orthanc_id in self.http.get("/instances").json()
        ]

    def modify_study(self, study_uid, **attributes):
        """Change attributes of a study and keep its UIDs, as an administrator does to correct a patient."""
        instances = [instance for instance in self.list_instances() if instance.StudyInstanceUID == study_uid]
        for resource in self.http.post("/tools/lookup", content=study_uid).json():
            self.http.delete(resource["Path"]).raise_for_status()
        for instance in instances:
            instance.update(attributes)
        self.upload_instances(instances)
