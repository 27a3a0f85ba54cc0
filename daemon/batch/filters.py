"""Applies the [filter] settings. An exclusion reason is a message, or "" if the photograph is included."""

from collections.abc import Iterable
from datetime import datetime
from fnmatch import fnmatchcase

from daemon.settings.pacs import FilterSettings
from storage.domain.dicom_entities import Study


def get_listing_exclusion_reason(study: Study, filter_settings: FilterSettings) -> str:
    """Filter a study by its query response. Study Description is optional there; if it is empty, the header decides."""
    description_reason = _get_description_exclusion_reason(study, filter_settings) if study.description else ""
    return description_reason or _get_age_exclusion_reason(study, filter_settings)


def get_header_exclusion_reason(study: Study, station_name: str, filter_settings: FilterSettings) -> str:
    """Filter a photograph by the study and the Station Name in its header."""
    return (
        _get_description_exclusion_reason(study, filter_settings)
        or _get_age_exclusion_reason(study, filter_settings)
        or _get_station_exclusion_reason(station_name, filter_settings)
    )


def _get_description_exclusion_reason(study: Study, filter_settings: FilterSettings) -> str:
    is_included = not filter_settings.descriptions or _matches_any(study.description, filter_settings.descriptions)
    if is_included and not _matches_any(study.description, filter_settings.excluded_descriptions):
        return ""
    return "The [filter] settings exclude its study description."


def _get_station_exclusion_reason(station_name: str, filter_settings: FilterSettings) -> str:
    if not filter_settings.stations or _matches_any(station_name, filter_settings.stations):
        return ""
    return "The [filter] settings exclude its station."


def _get_age_exclusion_reason(study: Study, filter_settings: FilterSettings) -> str:
    age_years = _compute_age_years(study)
    if age_years is None or filter_settings.min_age <= age_years <= filter_settings.max_age:
        return ""
    return "The [filter] settings exclude patients of this age."


def _matches_any(value: str, patterns: Iterable[str]) -> bool:
    """Match case-insensitively. Only * and ? are wildcards, so [ is escaped."""
    return any(fnmatchcase(value.casefold(), pattern.casefold().replace("[", "[[]")) for pattern in patterns)


def _compute_age_years(study: Study) -> int | None:
    """Return the patient's age on the study date, or None if either date is missing or implausible."""
    try:
        birth_date = datetime.strptime(study.patient.birth_date, "%Y%m%d").date()
    except ValueError:
        return None
    if study.date is None or study.date < birth_date:
        return None
    is_before_birthday = (study.date.month, study.date.day) < (birth_date.month, birth_date.day)
    return study.date.year - birth_date.year - is_before_birthday
