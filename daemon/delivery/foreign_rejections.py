"""Reads the IHE IOCM rejection notes that other systems have stored in a study."""

import logging

from daemon.errors import PacsRequestError, PacsTransientError, UnreadableError
from daemon.ingest.parsing import parse_dicom, translate_header_errors
from daemon.pacs import PacsClient
from storage.dicom.rejection_note import list_rejected_uids
from storage.repositories.remediations import list_instances_by_uid
from storage.repositories.unit_of_work import DataStore

logger = logging.getLogger(__name__)


def find_rejected_uids(pacs_client: PacsClient, store: DataStore, study_uid: str) -> set[str]:
    """Return the SOP Instance UIDs that the study's rejection notes reference, ignoring those that fundusd created.

    A Key Object Selection document that the PACS refuses to send is logged and ignored: most only mark key images.
    """
    documents = pacs_client.find_instances_by_modality(study_uid, ["KO"])
    if not documents:
        return set()
    with store.begin_read() as unit:
        own_uids = {note.sop_uid for note in list_instances_by_uid(unit, [document.uid for document in documents])}
    rejected_uids: set[str] = set()
    for document in documents:
        if document.uid in own_uids:
            continue
        try:
            dataset = parse_dicom(pacs_client.retrieve_instance(document))
            with translate_header_errors():
                rejected_uids.update(list_rejected_uids(dataset))
        except PacsTransientError:
            raise
        except (PacsRequestError, UnreadableError) as error:
            logger.warning("A Key Object Selection document in %s is unreadable: %s", pacs_client.pacs_settings, error)
    return rejected_uids
