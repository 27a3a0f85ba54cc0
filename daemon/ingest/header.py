"""Reads the patient, study, instance and camera from a DICOM header or a query match."""

from datetime import date, datetime

from pydicom import Dataset
from pydicom.multival import MultiValue

from storage.domain.dicom_entities import InstanceReference, PatientIdentity, Study

SCREENING_STUDY_MODALITIES = frozenset(
    {"OP", "XC", "OT", "SC", "SR", "SEG", "DOC", "KO", "PR", "AR", "KER", "LEN", "OPV", "SRF", "VA"}
)
"""Photographs, derived objects, and eye measurements that come with no images."""
MAX_TEXT_LENGTH = 200
"""No valid value that is read here is longer. A corrupt value can exceed the size of a PostgreSQL index entry."""


def get_text(header: Dataset, keyword: str) -> str:
    """Return an attribute as a string without NULs or padding, truncated to MAX_TEXT_LENGTH; empty if absent."""
    return str(header.get(keyword) or "").replace("\0", "").strip()[:MAX_TEXT_LENGTH]


def get_study(header: Dataset, pacs_name: str) -> Study:
    """Return the study and its patient. `pacs_name` is the issuer if IssuerOfPatientID is empty."""
    patient = PatientIdentity(
        issuer=get_text(header, "IssuerOfPatientID") or pacs_name,
        identifier=get_text(header, "PatientID"),
        name=get_text(header, "PatientName").rstrip("^= "),
        birth_date=get_text(header, "PatientBirthDate"),
    )
    return Study(
        uid=get_text(header, "StudyInstanceUID"),
        patient=patient,
        date=_parse_date(get_text(header, "StudyDate")),
        accession=get_text(header, "AccessionNumber"),
        description=get_text(header, "StudyDescription"),
        has_other_modality=_has_other_modality(header),
    )


def get_instance_reference(header: Dataset) -> InstanceReference:
    return InstanceReference(
        study_uid=get_text(header, "StudyInstanceUID"),
        series_uid=get_text(header, "SeriesInstanceUID"),
        uid=get_text(header, "SOPInstanceUID"),
        sop_class=get_text(header, "SOPClassUID"),
    )


def get_camera_name(header: Dataset) -> str:
    parts = (get_text(header, keyword) for keyword in ("Manufacturer", "ManufacturerModelName", "StationName"))
    return " ".join(filter(None, parts))


def _has_other_modality(header: Dataset) -> bool:
    value = header.get("ModalitiesInStudy") or ""
    modalities = value if isinstance(value, MultiValue) else [value]
    return any(modality and str(modality) not in SCREENING_STUDY_MODALITIES for modality in modalities)


def _parse_date(value: str) -> date | None:
    try:
        return datetime.strptime(value, "%Y%m%d").date()
    except ValueError:
        return None
