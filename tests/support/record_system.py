"""Runs Medplum's MLLP receiver and FHIR server, and validates HL7 messages with hl7apy."""

import json
import re
import subprocess
from pathlib import Path

import hl7
import httpx
import pytest
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message

MEDPLUM_DIRECTORY = Path(__file__).with_name("medplum")


class RecordSystem:
    def __init__(self, ports):
        self.ports = ports
        self.fhir_url = f"http://127.0.0.1:{ports['fhir']}/fhir"
        self.http = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
        self._control_url = f"http://127.0.0.1:{ports['control']}"

    @property
    def sections(self):
        """The [hl7] and [fhir] settings for these receivers."""
        return {"hl7": {"host": "127.0.0.1", "port": self.ports["hl7"]}, "fhir": {"url": self.fhir_url}}

    def reset_state(self):
        self.http.delete(self._control_url)

    def inject_faults(self, **faults_by_channel):
        """Set the faults of the next messages. `medplum/receivers.js` lists them."""
        self.http.put(self._control_url, json=faults_by_channel)

    def list_hl7_texts(self):
        return self.http.get(self._control_url).json()["hl7"]

    def list_hl7_messages(self):
        return [hl7.parse(text) for text in self.list_hl7_texts()]

    def list_fhir_updates(self):
        """Return the `url`, `authorization` and `resource` of each request that stored a report."""
        return self.http.get(self._control_url).json()["fhir"]

    def list_statuses(self):
        """Return OBR-25 of each HL7 message, and the status of each FHIR update."""
        hl7_statuses = [message["OBR.F25"] for message in self.list_hl7_messages()]
        return hl7_statuses, [update["resource"]["status"] for update in self.list_fhir_updates()]

    def search_reports(self):
        bundle = self.http.get(f"{self.fhir_url}/DiagnosticReport").json()
        return [entry["resource"] for entry in bundle.get("entry", ())]

    def create_resource(self, resource):
        return self.http.post(f"{self.fhir_url}/{resource['resourceType']}", json=resource).raise_for_status().json()


def validate_hl7_message(text):
    """Check the message against the v2.5.1 structure, data types and lengths, and return it parsed."""
    # hl7apy ignores OBX-2, and limits each component of OBX-5 to the 199 characters of type ST.
    text = re.sub(r"(?<=\^Base64\^)[A-Za-z0-9+/=]+", "AAAA", text)
    message = parse_message(text, validation_level=VALIDATION_LEVEL.STRICT)
    assert (message.name, message.version) == ("ORU_R01", "2.5.1")
    assert message.validate()
    return message


def get_observation_values(message, code):
    """Return the unescaped first component of OBX-5, by OBX-4, of the segments whose OBX-3 has `code`."""
    return {
        str(segment[4]): message.unescape(str(segment[5]).split("^")[0])
        for segment in message.segments("OBX")
        if str(segment[3]).startswith(f"{code}^")
    }


@pytest.fixture(scope="session")
def record_system_server(certificates):
    if not (MEDPLUM_DIRECTORY / "node_modules").is_dir():
        pytest.skip("Medplum is not installed (npm install --prefix tests/support/medplum)")
    command = ["node", MEDPLUM_DIRECTORY / "receivers.js", certificates[1]["certificate"], certificates[1]["key"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield RecordSystem(json.loads(process.stdout.readline()))
        process.stdin.close()


@pytest.fixture
def record_system(record_system_server):
    record_system_server.reset_state()
    return record_system_server
