"""An in-memory PACS on the loopback interface that supports C-FIND, C-GET and C-STORE."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from pydicom import Dataset
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
)

from daemon.pacs.pynetdicom_patches import SOCKET_EVENT_HANDLERS
from storage.dicom.common import UTF8_CHARACTER_SET

AE_TITLE = "DEMO"
UID_KEYWORD_BY_QUERY_LEVEL = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
STATUS_SUCCESS = 0x0000
STATUS_PENDING = 0xFF00


class EmbeddedPacs:
    """Listen while the context is open. With `port` 0, entering the context selects a free port."""

    def __init__(self, instances: Iterable[Dataset] = (), port: int = 0) -> None:
        self.instances = {dataset.SOPInstanceUID: dataset for dataset in instances}
        self.port = port
        self.application_entity = AE(AE_TITLE)
        self.application_entity.require_called_aet = True
        for sop_class in (StudyRootQueryRetrieveInformationModelFind, StudyRootQueryRetrieveInformationModelGet):
            self.application_entity.add_supported_context(sop_class)
        for storage_context in AllStoragePresentationContexts:
            self.application_entity.add_supported_context(
                str(storage_context.abstract_syntax), ALL_TRANSFER_SYNTAXES, scu_role=True, scp_role=True
            )

    def __enter__(self) -> Self:
        handlers: list[Any] = [
            *SOCKET_EVENT_HANDLERS,
            (evt.EVT_C_FIND, self.handle_find),
            (evt.EVT_C_GET, self.handle_get),
            (evt.EVT_C_STORE, self.handle_store),
        ]
        server = self.application_entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)
        self.port = server.server_address[1]  # type: ignore[union-attr]
        return self

    def __exit__(self, *_: object) -> None:
        self.application_entity.shutdown()

    def handle_find(self, event: evt.Event) -> Iterator[tuple[int, Dataset | None]]:
        query = event.identifier
        uid_keyword = UID_KEYWORD_BY_QUERY_LEVEL[query.QueryRetrieveLevel]
        match_by_uid = {match.get(uid_keyword): match for match in self.find_matching_instances(query)}
        for match in match_by_uid.values():
            response = Dataset({element.tag: match.get(element.tag, element) for element in query})
            response.SpecificCharacterSet = UTF8_CHARACTER_SET
            yield STATUS_PENDING, response

    def handle_get(self, event: evt.Event) -> Iterator[int | tuple[int, Dataset | None]]:
        matches = self.find_matching_instances(event.identifier)
        yield len(matches)
        for match in matches:
            yield STATUS_PENDING, match

    def handle_store(self, event: evt.Event) -> int:
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        self.instances.setdefault(dataset.SOPInstanceUID, dataset)
        return STATUS_SUCCESS

    def find_matching_instances(self, query: Dataset) -> list[Dataset]:
        """Match on the StudyDate range and the three UIDs. Other query keys are ignored."""
        first_date, _, last_date = str(query.get("StudyDate") or "").partition("-")
        return [
            dataset
            for dataset in list(self.instances.values())
            if first_date <= dataset.StudyDate <= (last_date or "99999999")
            and all(
                query.get(keyword) in (None, "", dataset.get(keyword))
                for keyword in UID_KEYWORD_BY_QUERY_LEVEL.values()
            )
        ]
