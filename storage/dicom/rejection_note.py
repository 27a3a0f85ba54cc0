"""The IHE IOCM rejection note, which asks a PACS to hide objects that fundusd sent."""

from collections.abc import Sequence

from highdicom import ko
from pydicom import Dataset
from pydicom.sr.coding import Code

from storage.dicom.common import SeriesNumber, build_series_arguments, copy_patient_and_study, create_placeholder_source

REJECTION_TITLE_VALUES = ("113001", "113037", "113038")
"""DCM codes: rejected for quality, rejected for patient safety, and incorrect modality worklist entry."""


def list_rejected_uids(document: Dataset) -> list[str]:
    """Return the SOP Instance UIDs that a Key Object Selection document rejects; none if it has another title."""
    if not any(
        title.get("CodingSchemeDesignator") == "DCM" and title.get("CodeValue") in REJECTION_TITLE_VALUES
        for title in document.get("ConceptNameCodeSequence") or ()
    ):
        return []
    elements = (element for element in document.iterall() if element.keyword == "ReferencedSOPInstanceUID")
    return list(dict.fromkeys(str(element.value) for element in elements))


def create_rejection_note(instances: Sequence[Dataset], title: Code) -> Dataset:
    """Create a Key Object Selection document that rejects `instances`, which must belong to one study."""
    references = [_create_reference(instance) for instance in instances]
    note = ko.KeyObjectSelectionDocument(
        references, ko.KeyObjectSelection(title, references), **build_series_arguments(SeriesNumber.REJECTION_NOTE)
    )
    # TID 2010 forbids the purpose of reference that highdicom adds.
    for content_item in note.ContentSequence:
        del content_item.ConceptNameCodeSequence
    copy_patient_and_study(note, instances[0])
    return note


def _create_reference(instance: Dataset) -> Dataset:
    reference = create_placeholder_source(instance, instance.SOPClassUID)
    # highdicom chooses between an IMAGE and a COMPOSITE content item by the presence of Rows and Columns.
    if "Rows" not in instance:
        del reference.Rows, reference.Columns
    return reference
