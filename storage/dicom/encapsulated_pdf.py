"""The Encapsulated PDF instance that carries a study's report."""

from datetime import tzinfo
from importlib.metadata import version

from pydicom import Dataset, FileMetaDataset
from pydicom.sr.coding import Code
from pydicom.uid import EncapsulatedPDFStorage, ExplicitVRLittleEndian

from storage.dicom.common import (
    PRODUCT_NAME,
    TYPE_2_KEYWORDS,
    UTF8_CHARACTER_SET,
    SeriesNumber,
    copy_patient_and_study,
    create_dataset,
)
from storage.dicom.replacement import derive_series_uid
from storage.domain.study_report import ReportVersion

REPORT_TITLE = "Diabetic eye screening report"
IMAGING_REPORT = Code("18748-4", "LN", "Diagnostic imaging report")
REPLACED_REPORT = Code("121360", "DCM", "Replaced report")


def _create_header(study_header: Dataset, report_uid: str) -> Dataset:
    """Create the patient, study and UID attributes of a report."""
    header = create_dataset(**dict.fromkeys(TYPE_2_KEYWORDS))
    copy_patient_and_study(header, study_header)
    header.SpecificCharacterSet = UTF8_CHARACTER_SET
    header.StudyInstanceUID = study_header.StudyInstanceUID
    header.SeriesInstanceUID = derive_series_uid(report_uid)
    header.SOPInstanceUID = report_uid
    header.SOPClassUID = EncapsulatedPDFStorage
    return header


def create_encapsulated_pdf(
    study_header: Dataset, report: ReportVersion, pdf: bytes, replaced_uid: str | None, timezone: tzinfo
) -> Dataset:
    """Create the instance in a series of its own, whose description tells the versions apart in a viewer's list."""
    issued_at = report.issued_at.astimezone(timezone)
    dataset = _create_header(study_header, report.uid)
    dataset.update(
        create_dataset(
            Modality="DOC",
            SeriesNumber=int(SeriesNumber.STUDY_REPORT),
            SeriesDescription=f"Eye screening report, version {report.number} ({report.status})",
            InstanceNumber=report.number,
            Manufacturer=PRODUCT_NAME,
            ManufacturerModelName=PRODUCT_NAME,
            SoftwareVersions=version(PRODUCT_NAME),
            ConversionType="WSD",
            ContentDate=f"{issued_at:%Y%m%d}",
            ContentTime=f"{issued_at:%H%M%S}",
            AcquisitionDateTime=None,
            BurnedInAnnotation="YES",
            DocumentTitle=f"{REPORT_TITLE} ({report.status})",
            ConceptNameCodeSequence=[_create_code_item(IMAGING_REPORT)],
            VerificationFlag="VERIFIED" if report.content.author else "UNVERIFIED",
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=pdf,
            EncapsulatedDocumentLength=len(pdf),
        )
    )
    if replaced_uid:
        dataset.PredecessorDocumentsSequence = [_create_predecessor(_create_header(study_header, replaced_uid))]
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def extract_pdf(dataset: Dataset) -> bytes:
    """Return the document without the padding that DICOM adds to an odd length."""
    return bytes(dataset.EncapsulatedDocument[: dataset.EncapsulatedDocumentLength])


def _create_predecessor(header: Dataset) -> Dataset:
    instance = create_dataset(
        ReferencedSOPClassUID=header.SOPClassUID,
        ReferencedSOPInstanceUID=header.SOPInstanceUID,
        PurposeOfReferenceCodeSequence=[_create_code_item(REPLACED_REPORT)],
    )
    series = create_dataset(SeriesInstanceUID=header.SeriesInstanceUID, ReferencedSOPSequence=[instance])
    return create_dataset(StudyInstanceUID=header.StudyInstanceUID, ReferencedSeriesSequence=[series])


def _create_code_item(code: Code) -> Dataset:
    return create_dataset(CodeValue=code.value, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=code.meaning)
