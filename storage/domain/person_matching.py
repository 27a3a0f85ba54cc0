"""Matches a person's records across visits, to display prior studies. Delivery uses a stricter comparison."""

import re
from dataclasses import replace

from storage.domain.dicom_entities import PatientIdentity


def is_same_person(first: PatientIdentity, second: PatientIdentity) -> bool:
    """Compare two identities, ignoring letter case, and middle names and titles if the birth date is known.

    A record without a Patient ID may combine several people, so it matches none.
    """
    if not first.identifier or replace(first, name="") != replace(second, name=""):
        return False
    if first.name.casefold() == second.name.casefold():
        return True
    return bool(first.birth_date) and _parse_name(first.name) == _parse_name(second.name)


def _parse_name(name: str) -> tuple[list[str], list[str]]:
    """Return the words of the family name, and the first given name, of a DICOM PN value."""
    family_name, given_names, *_ = f"{name.casefold().strip('=').partition('=')[0]}^".split("^")
    return re.findall(r"\w+", family_name), re.findall(r"\w+", given_names)[:1]
