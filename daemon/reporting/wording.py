"""Clinical English that the PDF and the messages share."""

import unicodedata
from collections.abc import Sequence
from datetime import date, tzinfo

from storage.domain.study_report import ReportContent, ReportStatus


def format_date(value: date) -> str:
    """Spell out the month, so that the date is unambiguous in every country."""
    return f"{value.day} {value:%B %Y}"


def parse_birth_date(value: str) -> date | None:
    """Parse a DICOM date. Return None if it is empty or invalid."""
    try:
        return date.fromisoformat(value.replace(".", "-"))
    except ValueError:
        return None


def format_birth_date(value: str) -> str:
    birth_date = parse_birth_date(value)
    return format_date(birth_date) if birth_date else value


def join_phrases(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))


def describe_reader(content: ReportContent, timezone: tzinfo) -> str:
    if content.author:
        read_at = content.author.read_at.astimezone(timezone)
        return f"{content.author.full_name}, on {format_date(read_at)} at {read_at:%H:%M}."
    if content.base_status == ReportStatus.WITHDRAWN:
        return "No reading stands for this study."
    scope = f" The software screened for {join_phrases(content.screened_for)} only." if content.screened_for else ""
    return f"No clinician has read this result.{scope}"


def replace_control_characters(text: str) -> str:
    """Keep the line breaks, and replace the other control characters by spaces."""
    return "\n".join(
        "".join(" " if unicodedata.category(character) in ("Cc", "Cs") else character for character in line)
        for line in text.splitlines()
    )
