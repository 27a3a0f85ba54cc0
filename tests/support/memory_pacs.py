"""A PACS without a socket. Only the transport is replaced: queries, retries and splitting are PacsClient's own."""

import io
from collections import defaultdict
from copy import deepcopy
from fnmatch import fnmatchcase

import pydicom
from pydicom import Dataset

from daemon.errors import PacsRequestError, PacsUnreachableError
from daemon.pacs.client import PacsClient, TruncatedResponseError
from daemon.pacs.transcoding import load_dataset
from storage.dicom.common import encode_dataset

MEMORY_PACS_SECTION = {"name": "main", "host": "127.0.0.1", "port": 1, "ae_title": "MEMORY", "retries": 0}
UID_KEYWORD_BY_LEVEL = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
INDEXED_KEYWORDS = (
    *UID_KEYWORD_BY_LEVEL.values(),
    *("StudyDate", "StudyTime", "StudyDescription", "AccessionNumber", "Modality", "SOPClassUID", "ImageLaterality"),
    *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"),
)


class MemoryPacs:
    """`before_request` and `after_store` take the service name or the dataset, and inject a fault by raising."""

    def __init__(self):
        self.instances = {}
        self.is_down = False
        self.max_matches = None
        self.truncates_silently = True
        self.ignored_keywords = set()
        self.unindexed_keywords = set()
        """These are returned empty, and match no value."""
        self.queries = []
        self.before_request = lambda service, request: None
        self.after_store = lambda dataset: None
        self._index = {}

    def add_instances(self, instances):
        """Add or replace `instances`. A changed instance must be added again."""
        for instance in instances:
            self.instances[instance.SOPInstanceUID] = instance
            self._index[instance.SOPInstanceUID] = {key: str(instance.get(key) or "") for key in INDEXED_KEYWORDS}

    def delete_instances(self, instances):
        for instance in instances:
            del self.instances[instance.SOPInstanceUID], self._index[instance.SOPInstanceUID]

    def list_instances(self):
        return list(self.instances.values())

    def create_client(self, pacs_settings, _settings=None):
        return MemoryPacsClient(pacs_settings, self)

    def install(self, monkeypatch):
        """Make `create_pacs_client` return clients of this PACS for DIMSE sections."""
        monkeypatch.setattr("daemon.pacs.dimse_client.DimseClient", self.create_client)

    def find_matches(self, level, keys):
        self.queries.append((level, keys))
        groups = defaultdict(list)
        for row in list(self._index.values()):
            groups[row[UID_KEYWORD_BY_LEVEL[level]], row["PatientID"]].append(row)
        patterns = {key: value for key, value in keys.items() if value and key not in self.ignored_keywords}
        matches = []
        for rows in groups.values():
            values = rows[0] | {
                "ModalitiesInStudy": "\\".join(sorted({row["Modality"] for row in rows})),
                "NumberOfStudyRelatedInstances": str(len(rows)),
            }
            values |= dict.fromkeys(self.unindexed_keywords, "")
            if all(_matches_key(key, values.get(key, ""), pattern) for key, pattern in patterns.items()):
                matches.append(values)
        return matches


class MemoryPacsClient(PacsClient):
    def __init__(self, pacs_settings, pacs):
        super().__init__(pacs_settings)
        self._pacs = pacs

    def check_connection(self, *, is_destination):
        self._begin_request("echo", None)
        return []

    def close(self):
        """There is no connection."""

    def _begin_request(self, service, request):
        if self._pacs.is_down:
            raise PacsUnreachableError(f"{self.pacs_settings} cannot be reached.")
        self._pacs.before_request(service, request)

    def _send_query(self, level, keys):
        self._begin_request("find", keys)
        rows = self._pacs.find_matches(level, keys)
        matches = [Dataset() for _ in rows[: self._pacs.max_matches]]
        for match, row in zip(matches, rows, strict=False):
            match.update({key: row.get(key, "") for key in keys})
        if len(matches) < len(rows) and not self._pacs.truncates_silently:
            raise TruncatedResponseError(self.pacs_settings, matches)
        return matches

    def _send_retrieve_request(self, instance):
        self._begin_request("get", instance)
        if instance.uid not in self._pacs.instances:
            raise PacsRequestError(f"{self.pacs_settings} listed a photograph but did not send it.")
        return encode_dataset(deepcopy(self._pacs.instances[instance.uid]))

    def _send_store_request(self, payload):
        dataset = pydicom.dcmread(io.BytesIO(encode_dataset(load_dataset(payload))))
        self._begin_request("store", dataset)
        if dataset.SOPInstanceUID not in self._pacs.instances:
            self._pacs.add_instances([dataset])
        self._pacs.after_store(dataset)


def _matches_key(keyword, value, pattern):
    if keyword in ("StudyDate", "StudyTime") and "-" in pattern:
        lower_bound, upper_bound = pattern.split("-")
        return bool(value) and lower_bound <= value and (not upper_bound or value <= upper_bound)
    return fnmatchcase(value, pattern) if "*" in pattern else pattern in value.split("\\")
