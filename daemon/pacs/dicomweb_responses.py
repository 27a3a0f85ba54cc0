"""Parses QIDO-RS matches and STOW-RS responses."""

from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any
from xml.etree import ElementTree

import requests
from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag

from daemon.pacs.store_status import STATUS_PROCESSING_FAILURE, STATUS_TRANSFER_SYNTAX_NOT_SUPPORTED

FAILED_SOP_SEQUENCE_TAG = "00081198"
FAILURE_REASON_TAG = "00081197"
PERSON_NAME_GROUPS = ("Alphabetic", "Ideographic", "Phonetic")


def parse_match(json_match: Mapping[str, Any], keywords: Iterable[str]) -> Dataset:
    """Read only `keywords`, which must have a string VR, so that no other attribute can fail the query.

    `Dataset.from_json` is not used: archives omit "vr", send a scalar as "Value", and send "" for a number.
    """
    attributes = {tag.upper(): attribute for tag, attribute in json_match.items()}
    match = Dataset()
    for keyword in keywords:
        if (attribute := attributes.get(Tag(keyword).json_key)) is None:
            continue
        text = "\\".join(map(_format_value, _list_values(attribute)))
        if dictionary_VR(keyword) != "IS" or text.isdecimal():
            setattr(match, keyword, text)
    return match


def read_failure_reason(response: requests.Response) -> int:
    """Return the Failure Reason of a STOW-RS response for one instance, or 0 if the instance was stored.

    Raises:
        requests.HTTPError: The status is an error of the request and not of the instance.
    """
    if response.status_code == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
        return STATUS_TRANSFER_SYNTAX_NOT_SUPPORTED
    if response.status_code != HTTPStatus.CONFLICT:
        response.raise_for_status()
    try:
        failure_reasons = _list_failure_reasons(response)
    except ValueError, ElementTree.ParseError:
        # Only 200 and 204 state without a body that every instance was stored.
        failure_reasons = [] if response.status_code == HTTPStatus.OK else [0]
    if failure_reasons or response.status_code == HTTPStatus.CONFLICT:
        return next(filter(None, failure_reasons), STATUS_PROCESSING_FAILURE)
    return 0


def _list_failure_reasons(response: requests.Response) -> list[int]:
    """Return one value for each item of Failed SOP Sequence: its Failure Reason, or 0 if it has none."""
    content = response.content.strip()
    if not content:
        return []
    if content.startswith(b"<"):
        # Some archives send XML whatever the Accept header says.
        items = ElementTree.fromstring(content).findall(f".//*[@tag='{FAILED_SOP_SEQUENCE_TAG}']/*")
        return [int(item.findtext(f"*[@tag='{FAILURE_REASON_TAG}']/*") or 0) for item in items]
    body = response.json()
    return [
        int(next(iter(_list_values(item.get(FAILURE_REASON_TAG))), 0))
        for dataset in (body if isinstance(body, list) else [body])
        for item in _list_values(dataset.get(FAILED_SOP_SEQUENCE_TAG))
    ]


def _list_values(attribute: object) -> list[Any]:
    value = attribute.get("Value") if isinstance(attribute, dict) else attribute
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "=".join(str(value.get(group) or "") for group in PERSON_NAME_GROUPS).rstrip("=")
    return "" if value is None else str(value)
