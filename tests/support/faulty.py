"""A PACS on loopback with fault injection."""

import threading
from collections import Counter
from fnmatch import fnmatchcase

from daemon.demo.embedded_pacs import EmbeddedPacs

STATUS_SUCCESS = 0x0000
STATUS_UNABLE_TO_PROCESS = 0xC000
STATUS_CANCEL = 0xFE00
STATUS_BY_FAULT = {
    "abort": STATUS_UNABLE_TO_PROCESS,
    "cut": None,
    "hang": STATUS_UNABLE_TO_PROCESS,
    "drop": STATUS_SUCCESS,
}


class FaultyPacs(EmbeddedPacs):
    """`faults` maps "find", "get" or "store" to a function that takes the request's dataset and returns a fault:

    - "abort": abort the association.
    - "cut": close the socket within a PDU.
    - "hang": block until `clear_faults` is called.
    - "drop": return Success without performing the operation.
    - An integer: return that status.
    - None: no fault.
    """

    def __init__(self, instances=(), port=0):
        super().__init__(instances, port)
        self.faults = {}
        self.max_matches = None
        self.truncates_silently = False
        self.ignored_keywords = set()
        self.store_counts = Counter()
        self.retrieval_counts = Counter()
        self._unblock_event = threading.Event()

    def __exit__(self, *_):
        self.clear_faults()
        super().__exit__()

    def add_instances(self, instances):
        self.instances |= {instance.SOPInstanceUID: instance for instance in instances}

    def list_instances(self):
        return list(self.instances.values())

    def clear_faults(self):
        self.faults = {}
        self.max_matches = None
        unblock_event, self._unblock_event = self._unblock_event, threading.Event()
        unblock_event.set()

    def handle_find(self, event):
        if (status := self._inject_fault("find", event.identifier, event)) is not None:
            yield status, None
            return
        for index, response in enumerate(super().handle_find(event)):
            if index == self.max_matches:
                yield STATUS_SUCCESS if self.truncates_silently else STATUS_CANCEL, None
                return
            yield response

    def handle_get(self, event):
        self.retrieval_counts[event.identifier.SOPInstanceUID] += 1
        status = self._inject_fault("get", event.identifier, event)
        if status is None:
            yield from super().handle_get(event)
        elif status == STATUS_SUCCESS:
            yield 0  # The first value is the number of sub-operations.
        else:
            yield 1
            yield status, None

    def handle_store(self, event):
        if (status := self._inject_fault("store", event.dataset, event)) is not None:
            return status
        self.store_counts[event.dataset.SOPInstanceUID] += 1
        return super().handle_store(event)

    def find_matching_instances(self, query):
        ignored_keywords = {"QueryRetrieveLevel", "SpecificCharacterSet", *self.ignored_keywords}
        matching_keys = {
            element.keyword: str(element.value)
            for element in query
            if element.value and element.keyword not in ignored_keywords
        }
        candidates = self.list_instances()
        if uid := matching_keys.get("SOPInstanceUID"):
            candidates = [self.instances[uid]] if uid in self.instances else []
        return [
            instance
            for instance in candidates
            if all(
                _matches_key(keyword, str(instance.get(keyword, "")), pattern)
                for keyword, pattern in matching_keys.items()
            )
        ]

    def _inject_fault(self, service, dataset, event):
        """Return the status to send, or None to process the request."""
        fault = self.faults.get(service, lambda _: None)(dataset)
        if fault == "abort":
            event.assoc.abort()
        if fault == "cut":
            _close_during_large_send(event.assoc.dul.socket)
        if fault == "hang":
            self._unblock_event.wait()
        return STATUS_BY_FAULT.get(fault, fault)


def _close_during_large_send(connection):
    original_send = connection.send

    def send_truncated(data):
        if len(data) < 2000:
            original_send(data)
        else:
            original_send(data[:1000])
            connection.close()

    connection.send = send_truncated


def _matches_key(keyword, value, pattern):
    if keyword in ("StudyDate", "StudyTime") and "-" in pattern:
        lower_bound, upper_bound = pattern.split("-")
        return bool(value) and lower_bound <= value and (not upper_bound or value <= upper_bound)
    return fnmatchcase(value, pattern) if "*" in pattern else value == pattern
