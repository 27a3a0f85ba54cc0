"""Archives source photographs, whether they are retrieved from a PACS or pushed by a camera."""

import hashlib
import logging
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pydicom import Dataset

from daemon.batch.filters import get_header_exclusion_reason
from daemon.context import SiteContext
from daemon.errors import PacsRequestError, SkippedPhotographError, UnreadableError
from daemon.ingest.header import get_camera_name, get_instance_reference, get_study, get_text
from daemon.ingest.multi_frame import encode_frame, extract_frame
from daemon.ingest.parsing import parse_dicom, translate_header_errors
from daemon.ingest.source import SourceImage, validate_source
from daemon.ingest.validation import validate_header, validate_sop_class, validate_uids
from daemon.pacs import PacsClient
from monai_bundle.decoding.dicom import get_frame_count
from storage.dicom.common import PRODUCT_NAME, get_laterality
from storage.domain.artifacts import ArtifactName
from storage.domain.states import SkipReason
from storage.domain.work_items import PendingPhotograph
from storage.errors import FileIntegrityError
from storage.repositories.photograph_queries import (
    find_duplicate_photograph_id,
    find_source_file,
    list_pending_photographs,
)
from storage.repositories.photographs import record_retrieval, register_frames, register_pushed_instance

_SOURCE_WRITE_LOCK = threading.Lock()
"""Makes writing a source file and recording its checksum atomic. A camera may push what the batch is retrieving."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceRetriever:
    context: SiteContext
    _new_frames: list[PendingPhotograph] = field(default_factory=list, init=False)

    def iterate_with_frames(self, photographs: Iterable[PendingPhotograph]) -> Iterator[PendingPhotograph]:
        """Yield each photograph, followed by the further frames that `load_source` has registered for it."""
        frame_ids = set()
        for photograph in photographs:
            if photograph.id not in frame_ids:
                yield photograph
            while self._new_frames:
                frame_ids.add(self._new_frames[0].id)
                yield self._new_frames.pop(0)

    def load_source(self, photograph: PendingPhotograph, pacs_client: PacsClient | None) -> SourceImage | None:
        """Load and validate the photograph: from the archive if that copy is intact, and otherwise from its PACS.

        Returns:
            None if it must be retrieved and `pacs_client` is None, which means that the PACS is unavailable.

        Raises:
            SkippedPhotographError: It is not a fundus photograph, is excluded by a filter, or is a duplicate.
            UnreadableError: It is corrupt.
        """
        validate_sop_class(photograph.instance.sop_class)
        if photograph.has_reused_uid:
            raise UnreadableError("The camera sent it under the UID of a different photograph.")
        dataset = self._load_dataset(photograph, pacs_client)
        if dataset is None:
            return None
        self._check_exclusions(photograph, dataset)
        if get_frame_count(dataset) > 1:
            self._archive_further_frames(photograph, dataset)
        return validate_source(dataset)

    def store_pushed_instance(self, content: bytes) -> None:
        """Archive a DICOM file that a camera pushed, for the arrival worker or the next batch to analyse."""
        settings = self.context.settings
        pacs_name = settings.listener.pacs or settings.pacs[0].name
        dataset = parse_dicom(content)
        validate_uids(dataset)
        study = get_study(dataset, pacs_name)
        digest = _compute_digest(dataset)
        instance = get_instance_reference(dataset)
        with _SOURCE_WRITE_LOCK:
            with self.context.store.begin_write() as unit:
                photograph_id = register_pushed_instance(unit, pacs_name, study, instance, digest)
            if photograph_id is not None:
                self._archive_source(photograph_id, pacs_name, content, dataset)

    @translate_header_errors()
    def _archive_further_frames(self, first_frame: PendingPhotograph, dataset: Dataset) -> None:
        """Make each further frame a photograph. `first_frame` stays pending until then, so a crash loses none."""
        validate_header(dataset)
        extract_frame(dataset, get_frame_count(dataset))  # Raises if Number of Frames is wrong.
        with self.context.store.begin_write() as unit:
            id_by_frame_number = register_frames(unit, first_frame.id, get_frame_count(dataset))
        for frame_number, photograph_id in id_by_frame_number.items():
            frame = extract_frame(dataset, frame_number)
            self._archive_source(photograph_id, first_frame.pacs, encode_frame(frame), frame)
        with self.context.store.begin_read() as unit:
            self._new_frames.extend(list_pending_photographs(unit, [first_frame.pacs], id_by_frame_number.values()))

    def _load_dataset(self, photograph: PendingPhotograph, pacs_client: PacsClient | None) -> Dataset | None:
        archived_dataset = self._read_archived_dataset(photograph)
        if archived_dataset and not photograph.is_stale:
            return archived_dataset
        try:
            return self._retrieve_dataset(photograph, pacs_client) if pacs_client else None
        except PacsRequestError:
            if archived_dataset:  # The archive may have the only copy of a pushed photograph.
                return archived_dataset
            raise

    def _read_archived_dataset(self, photograph: PendingPhotograph) -> Dataset | None:
        try:
            return parse_dicom(self.context.archive.read_file(photograph.source)) if photograph.source else None
        except FileIntegrityError as error:
            logger.warning("%s It will be retrieved again.", error)
            return None

    def _retrieve_dataset(self, photograph: PendingPhotograph, pacs_client: PacsClient) -> Dataset:
        expected_instance = photograph.instance
        content = pacs_client.retrieve_instance(expected_instance)
        dataset = parse_dicom(content)
        received_instance = get_instance_reference(dataset)
        # A truncated header must not move the photograph out of the case under which it was listed.
        if (received_instance.study_uid, received_instance.uid) != (expected_instance.study_uid, expected_instance.uid):
            raise UnreadableError("The object is truncated or corrupt: its UIDs are not those that the PACS listed.")
        if photograph.frame_number > 1:
            dataset = extract_frame(dataset, photograph.frame_number)
            content = encode_frame(dataset)
        with _SOURCE_WRITE_LOCK:
            with self.context.store.begin_read() as unit:
                source = find_source_file(unit, photograph.id)
            if source and source != photograph.source:  # A camera has pushed it since it was listed as pending.
                return parse_dicom(self.context.archive.read_file(source))
            self._archive_source(photograph.id, photograph.pacs, content, dataset)
        return dataset

    def _archive_source(self, photograph_id: int, pacs_name: str, content: bytes, dataset: Dataset) -> None:
        archived_file = self.context.archive.write_file(photograph_id, ArtifactName.SOURCE, content)
        study = get_study(dataset, pacs_name)
        laterality = get_laterality(dataset)
        camera_name = get_camera_name(dataset)
        digest = _compute_digest(dataset)
        with self.context.store.begin_write() as unit:
            record_retrieval(unit, photograph_id, archived_file, study, laterality, camera_name, digest)

    @translate_header_errors()
    def _check_exclusions(self, photograph: PendingPhotograph, header: Dataset) -> None:
        """Raise SkippedPhotographError for a result of fundusd, a filtered photograph or a duplicate."""
        settings = self.context.settings
        if get_text(header, "Manufacturer") == PRODUCT_NAME and "DERIVED" in (header.get("ImageType") or ()):
            raise SkippedPhotographError(f"It is a result that {PRODUCT_NAME} created.", SkipReason.NOT_PHOTOGRAPH)
        study = get_study(header, photograph.pacs)
        if exclusion_reason := get_header_exclusion_reason(study, get_text(header, "StationName"), settings.filter):
            raise SkippedPhotographError(exclusion_reason, SkipReason.FILTERED)
        destination = settings.get_destination(photograph.pacs)
        if other_source_names := set(settings.list_source_names(destination)) - {photograph.pacs}:
            with self.context.store.begin_read() as unit:
                duplicate_id = find_duplicate_photograph_id(unit, photograph.id, other_source_names)
            if duplicate_id is not None:
                raise SkippedPhotographError(
                    "The same photograph came from another PACS with the same destination.", SkipReason.DUPLICATE
                )


@translate_header_errors()
def _compute_digest(dataset: Dataset) -> str:
    """Return the SHA-256 of the pixel data and the laterality. It is stored, so its input must not change."""
    digest = hashlib.sha256(dataset.get("PixelData") or b"")
    digest.update(str(get_laterality(dataset)).encode())
    return digest.hexdigest()
