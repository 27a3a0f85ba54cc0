"""Validated types of request parameters."""

from typing import Annotated

from fastapi import Path
from pydantic import AfterValidator, Field

MAX_ROW_ID = 2**31 - 1
MAX_SHORT_TEXT_LENGTH = 200


def _replace_control_characters(text: str) -> str:
    """Replace control characters with spaces. PostgreSQL rejects NUL, and DICOM text allows only line breaks."""
    characters = text.replace("\r\n", "\n")
    return "".join(character if character >= " " or character == "\n" else " " for character in characters).strip()


RowId = Annotated[int, Path(ge=1, le=MAX_ROW_ID)]
SanitizedText = Annotated[str, AfterValidator(_replace_control_characters)]
ShortText = Annotated[SanitizedText, Field(max_length=MAX_SHORT_TEXT_LENGTH)]
