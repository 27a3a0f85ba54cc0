"""The compact form of a study-level query match."""

import re
from dataclasses import dataclass, field

from pydicom import Dataset
from pydicom.multival import MultiValue

from daemon.ingest.header import get_study, get_text
from daemon.ingest.validation import PHOTOGRAPH_MODALITIES
from storage.domain.dicom_entities import Study

TIME_PATTERN = re.compile(r"([01]\d|2[0-3]):?([0-5]\d)?:?([0-5]\d)?")


@dataclass(frozen=True, slots=True)
class StudyMatch:
    """Two matches are equal if they have the same study and patient."""

    study: Study
    second_of_day: int | None = field(compare=False)
    modalities: tuple[str, ...] = field(compare=False)
    instance_count: int | None = field(compare=False)
    """Number of Study Related Instances; None if the PACS does not return it."""

    @property
    def may_contain_photographs(self) -> bool:
        """Modalities in Study is optional, so only a value that lists other modalities excludes a study."""
        return not self.modalities or not PHOTOGRAPH_MODALITIES.isdisjoint(self.modalities)


def parse_study_match(match: Dataset, pacs_name: str) -> StudyMatch:
    modality_value = match.get("ModalitiesInStudy") or ""
    modality_text = " ".join(map(str, modality_value)) if isinstance(modality_value, MultiValue) else modality_value
    return StudyMatch(
        study=get_study(match, pacs_name),
        second_of_day=_parse_second_of_day(get_text(match, "StudyTime")),
        modalities=tuple(re.findall(r"\w+", str(modality_text))),
        instance_count=_parse_instance_count(match),
    )


def _parse_second_of_day(value: str) -> int | None:
    if not (parts := TIME_PATTERN.match(value)):
        return None
    hours, minutes, seconds = map(int, parts.groups("0"))
    return hours * 3600 + minutes * 60 + seconds


def _parse_instance_count(match: Dataset) -> int | None:
    try:
        return int(match.get("NumberOfStudyRelatedInstances") or 0) or None
    except TypeError, ValueError:
        return None
