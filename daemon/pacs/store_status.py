"""Interprets the Status of a C-STORE response and the Failure Reason of a STOW-RS response."""

from pydicom.uid import UID

from daemon.errors import PacsRequestError, PacsTransientError, PacsUnsupportedError
from daemon.settings.pacs import PacsSettings

STATUS_PROCESSING_FAILURE = 0x0110
STATUS_DUPLICATE_SOP_INSTANCE = 0x0111
STATUS_SOP_CLASS_NOT_SUPPORTED = 0x0122
STATUS_RESOURCE_LIMITATION = 0x0213
STATUS_TRANSFER_SYNTAX_NOT_SUPPORTED = 0xC122
STATUSES_OUT_OF_RESOURCES = range(0xA700, 0xA800)
STATUSES_WARNING = frozenset((0x0001, 0x0107, 0x0116, *range(0xB000, 0xC000)))
"""PS3.7 Annex C. The instance was stored."""

AZURE_INSTANCE_ALREADY_STORED = 45070
AZURE_INSTANCE_BEING_STORED = 45071
DCM4CHEE_DUPLICATE_REJECTION_NOTE = 0xA770
STATUSES_ALREADY_STORED = (
    STATUS_DUPLICATE_SOP_INSTANCE,
    AZURE_INSTANCE_ALREADY_STORED,
    DCM4CHEE_DUPLICATE_REJECTION_NOTE,
)
"""The response to an instance that is sent again after the first response was lost."""

CAUSE_BY_STATUS = {
    0x0124: "fundusd is not authorised to store it. Ask its administrator to allow that",
    # dcm4chee uses this part of the Out of Resources range for refusals that no retry changes.
    0xA771: "the instance was rejected earlier",
    0xA772: "it does not hold an instance that the rejection note references",
    0xA773: "the rejection note references an instance under another SOP class",
    0xA774: "an instance that the rejection note references is already rejected",
    0xA775: "it does not allow this type of rejection. Ask its administrator to allow it",
    0xA776: "the study's retention period has not expired",
    0xA777: "the instance has no Patient ID. Correct the study in the PACS",
    0xA778: "it holds the study under another Patient ID. Correct the study in the PACS",
    0xA779: "it holds other attributes for this Patient ID. Correct the patient in the PACS",
}


def is_stored_status(status: int) -> bool:
    """Return whether a C-STORE status means that the PACS holds the instance."""
    return status == 0 or status in STATUSES_WARNING or status in STATUSES_ALREADY_STORED


def create_store_error(pacs_settings: PacsSettings, sop_class: UID, status: int) -> PacsRequestError:
    """Return the error for a C-STORE or STOW-RS failure status."""
    description = f"an instance of {sop_class.name} (status 0x{status:04X})"
    if status in (STATUS_SOP_CLASS_NOT_SUPPORTED, STATUS_TRANSFER_SYNTAX_NOT_SUPPORTED):
        return PacsUnsupportedError(
            f"{pacs_settings} does not accept {sop_class.name}. Ask its administrator to allow it."
        )
    if cause := CAUSE_BY_STATUS.get(status):
        return PacsRequestError(f"{pacs_settings} refused {description}: {cause}.")
    if status in STATUSES_OUT_OF_RESOURCES or status == STATUS_RESOURCE_LIMITATION:
        return PacsTransientError(f"{pacs_settings} is out of resources for {description}.")
    if status == AZURE_INSTANCE_BEING_STORED:
        return PacsTransientError(f"{pacs_settings} is still processing an earlier request for {description}.")
    return PacsRequestError(f"{pacs_settings} refused {description}. Check its log for the cause.")
