"""Filters on cases and on the audit log, and the normal form in which names are compared."""

import unicodedata
from dataclasses import dataclass
from datetime import date, datetime
from enum import StrEnum

from anyascii import anyascii


@dataclass(frozen=True)
class CaseCriteria:
    """Exact-match criteria, all of which must hold. A default matches any value."""

    patient_identifier: str = ""
    issuer: str = ""
    accession: str = ""
    changed_since: datetime | None = None


class AuditCategory(StrEnum):
    VERDICTS = "verdicts"
    CASES = "cases"
    LISTS = "lists"
    EXPORTS = "exports"
    API = "api"
    LOGINS = "logins"
    ADMINISTRATION = "administration"

    @property
    def label(self) -> str:
        labels = {
            AuditCategory.VERDICTS: "Verdicts and acknowledgements",
            AuditCategory.CASES: "Cases and photographs opened",
            AuditCategory.LISTS: "Lists and searches",
            AuditCategory.API: "API requests",
            AuditCategory.LOGINS: "Logins and refusals",
            AuditCategory.ADMINISTRATION: "Accounts, tokens and erasures",
        }
        return labels.get(self, self.capitalize())


@dataclass(frozen=True)
class AuditFilter:
    """A default matches any entry."""

    patient_term: str = ""
    actor_term: str = ""
    """An account or token name, or words of an account's full name."""
    category: AuditCategory | None = None
    first_date: date | None = None
    last_date: date | None = None


def normalize_search_text(text: str) -> str:
    """Remove case, diacritics and punctuation. Words and DICOM name components are separated by one space.

    The result is stored in `patients.search_name`, so a change to this function needs a migration.
    """
    decomposed = unicodedata.normalize("NFKD", text.replace("\N{ACUTE ACCENT}", "'"))
    return " ".join("".join(map(_normalize_character, decomposed.casefold())).split())


def _normalize_character(character: str) -> str:
    if character.isspace() or character in "^=,":
        return " "
    character_name = unicodedata.name(character, "")
    if not character.isalnum() or character_name.startswith("MODIFIER LETTER"):
        return ""
    # Some Latin letters, such as those with a stroke, have no decomposition. Other scripts are not transliterated.
    return anyascii(character).lower() if character_name.startswith("LATIN") else character
