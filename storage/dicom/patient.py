"""Applies a patient correction to a DICOM dataset."""

from pydicom import Dataset

from storage.domain.dicom_entities import PatientIdentity

PATIENT_SPECIFIC_KEYWORDS = ("OtherPatientIDsSequence", "IssuerOfPatientIDQualifiersSequence")


def apply_patient_identity(dataset: Dataset, patient: PatientIdentity, accession: str, pacs_name: str) -> None:
    """Overwrite the patient attributes and the accession number of `dataset`.

    If the patient ID or its issuer changes, the previous patient's sex and other IDs are removed.

    Args:
        pacs_name: The source PACS. `patient.issuer` equals it if the header had no IssuerOfPatientID.
    """
    issuer = "" if patient.issuer == pacs_name else patient.issuer
    if (dataset.get("PatientID") or "", dataset.get("IssuerOfPatientID") or "") != (patient.identifier, issuer):
        for keyword in PATIENT_SPECIFIC_KEYWORDS:
            dataset.pop(keyword, None)
        dataset.PatientSex = ""
    if dataset.get("AccessionNumber") != accession:
        dataset.pop("IssuerOfAccessionNumberSequence", None)
    dataset.PatientID = patient.identifier
    dataset.IssuerOfPatientID = issuer
    dataset.PatientName = patient.name
    dataset.PatientBirthDate = patient.birth_date
    dataset.AccessionNumber = accession
