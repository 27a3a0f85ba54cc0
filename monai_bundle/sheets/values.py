"""Parses the text of a cell. Each function raises ValueError with a message for `SheetRow.parse_cell`."""

import math
import re
from typing import Literal

GRADE_BY_WORD = {
    **{str(grade): grade for grade in range(5)},
    **dict.fromkeys(("no", "none", "normal", "healthy", "absent", "nil"), 0),
    "mild": 1,
    "moderate": 2,
    "severe": 3,
    **dict.fromkeys(("proliferative", "pdr"), 4),
}
GRADE_FILLER_PATTERN = re.compile(
    r"\b(?:non ?proliferative|npdr|dr|diabetic|retinopathy|apparent|grade|level|icdr|very(?= severe))\b"
)
UNGRADABLE_WORDS = {"u", "ungradable", "ungradeable", "not gradable", "not gradeable", "unassessable"}
ABSENT_WORDS = {"0", "no", "n", "false", "absent", "none", "negative", "m0"}
PRESENT_WORDS = {"1", "2", "yes", "y", "true", "present", "positive", "x", "m1"}
"""IDRiD and Messidor grade the risk of oedema from 0 to 2."""
MISSING_WORDS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"}
LATERALITY_BY_WORD: dict[str, Literal["R", "L"]] = {
    **dict.fromkeys(("r", "right", "od", "re", "right eye"), "R"),
    **dict.fromkeys(("l", "left", "os", "le", "left eye"), "L"),
}


def is_missing(text: str) -> bool:
    return text.casefold() in MISSING_WORDS


def parse_identifier(text: str) -> str:
    """Return `text` without the ".0" that a program adds to an integer."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def parse_number(text: str) -> float:
    """Parse a finite number with a decimal point or comma."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f'"{text}" is not a number')
    return number


def parse_grade(text: str) -> int | None:
    """Return the ICDR grade from 0 to 4 of a number or a phrase, or None for "ungradable"."""
    phrase = " ".join(re.findall(r"^-\d|[^\W_]+", re.sub(r"(?<=\d)[.,]0+\b", "", text.casefold())))
    if phrase in UNGRADABLE_WORDS:
        return None
    grades = {GRADE_BY_WORD.get(word) for word in GRADE_FILLER_PATTERN.sub("", phrase).split()}
    if len(grades) != 1 or None in grades:
        raise ValueError(
            f'"{text}" is not an ICDR grade: use 0 to 4, or none, mild, moderate, severe, proliferative or ungradable'
        )
    return grades.pop()


def parse_presence(text: str) -> bool | None:
    """Return whether a finding is present, or None if the cell does not say."""
    word = parse_identifier(text).casefold()
    if is_missing(word) or word in UNGRADABLE_WORDS:
        return None
    if word not in ABSENT_WORDS | PRESENT_WORDS:
        raise ValueError(f'"{text}" is neither yes nor no')
    return word in PRESENT_WORDS


def parse_laterality(text: str) -> Literal["R", "L"] | None:
    if is_missing(text):
        return None
    word = text.casefold().replace(".", "")
    if word not in LATERALITY_BY_WORD:
        raise ValueError(f'"{text}" is not an eye: use R or L, right or left, or OD or OS')
    return LATERALITY_BY_WORD[word]
