"""Applies the file size limit while an instance is received, so that a larger one is never held in memory."""

import io
from collections.abc import Buffer
from email.message import Message
from typing import Any, override

import requests
from pynetdicom import evt

from daemon.errors import UnreadableError
from daemon.ingest import parsing

CHUNK_BYTES = 2**20
MULTIPART_HEADER_END = b"\r\n\r\n"


class _DiscardingBuffer(io.BytesIO):
    """Replaces the buffer of a DIMSE message that has exceeded the limit."""

    def __init__(self, byte_count: int) -> None:
        super().__init__()
        self.byte_count = byte_count

    @override
    def write(self, content: Buffer, /) -> int:
        return memoryview(content).nbytes


def discard_oversized_message(event: evt.Event) -> None:
    """Handle EVT_PDU_RECV. The transfer continues, so that the association stays usable for other instances."""
    message: Any = event.assoc.dimse.message
    if message and (byte_count := message.data_set.tell()) > parsing.MAX_FILE_BYTES:
        message.data_set = _DiscardingBuffer(byte_count)


def read_stored_file(event: evt.Event) -> bytes:
    """Return the instance of a C-STORE request as a DICOM file.

    Raises:
        UnreadableError: It exceeds the limit.
    """
    request: Any = event.request
    if isinstance(request.DataSet, _DiscardingBuffer):
        parsing.validate_file_size(request.DataSet.byte_count)
    return event.encoded_dataset()


def read_retrieved_file(response: requests.Response) -> bytes:
    """Return the DICOM file in a streamed WADO-RS response, unchanged.

    dicomweb-client is not used: it parses the file, and inflates a deflated one without a limit.

    Raises:
        UnreadableError: It exceeds the limit, or the response has different instances.
        ValueError: The response is malformed.
    """
    body = bytearray()
    for chunk in response.iter_content(CHUNK_BYTES):
        body += chunk
        parsing.validate_file_size(len(body))
    headers = Message()
    headers["Content-Type"] = response.headers.get("Content-Type", "")
    if headers.get_content_type() not in ("multipart/related", "application/dicom"):
        raise ValueError("The response is not DICOM.")
    if (boundary := headers.get_boundary()) is None:
        return bytes(body)
    body[:0] = b"\r\n"
    _, *parts, _ = body.split(f"\r\n--{boundary}".encode(), maxsplit=3)
    if not parts:
        raise ValueError("The response has no complete part.")
    files = {bytes(part[part.index(MULTIPART_HEADER_END) + len(MULTIPART_HEADER_END) :]) for part in parts}
    if len(files) > 1:
        raise UnreadableError("The PACS stores different instances under one SOPInstanceUID.")
    return files.pop()
