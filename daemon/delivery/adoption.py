"""After a restore, adopts the results that the PACS received after the backup, so that none is sent twice."""

import logging
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property

from pydicom import Dataset

from daemon.context import SiteContext
from daemon.delivery.foreign_rejections import find_rejected_uids
from daemon.delivery.outbound import archive_in_new_directory, load_header
from daemon.errors import PacsRequestError, PacsTransientError, UnreadableError
from daemon.ingest.parsing import parse_dicom
from daemon.pacs import PacsClient
from storage.dicom.common import CORRECTED_SERIES_NUMBERS, PRODUCT_NAME, get_result_laterality
from storage.dicom.replacement import references_any_uid
from storage.domain.work_items import OutboundInstance, SourcePhotograph
from storage.errors import FileIntegrityError
from storage.repositories.deliveries import list_outbound_instances
from storage.repositories.patients import get_source_photograph
from storage.repositories.remediations import (
    adopt_instance,
    find_restore_time,
    get_bundle_version,
    list_instances_by_uid,
)

logger = logging.getLogger(__name__)


@dataclass
class ResultAdopter:
    pacs_client: PacsClient
    context: SiteContext

    def adopt_stored_results(self, photograph_id: int) -> None:
        """Replace each of the photograph's unsent results by an equivalent one that the PACS already holds."""
        with self.context.store.begin_read() as unit:
            instances = [
                outbound
                for outbound in list_outbound_instances(unit, photograph_id)
                if outbound.result_id and not outbound.was_sent
            ]
            source = get_source_photograph(unit, photograph_id)
        if not instances or self._last_affected_date is None or not self.pacs_client.pacs_settings.search:
            return
        if source.study.date and source.study.date > self._last_affected_date:
            return
        stored_results = self._retrieve_unknown_results(source)
        for outbound in instances:
            if stored_results and (dataset := self._find_equivalent(outbound, stored_results)):
                artifact = archive_in_new_directory(self.context.archive, photograph_id, outbound.name, dataset)
                with self.context.store.begin_write() as unit:
                    is_adopted = adopt_instance(unit, outbound, artifact)
                if is_adopted:
                    self.context.archive.get_path(outbound.archived_file).unlink(missing_ok=True)

    @cached_property
    def _last_affected_date(self) -> date | None:
        """The last study date that can have had results before the latest restore, in any time zone."""
        with self.context.store.begin_read() as unit:
            restore_time = find_restore_time(unit)
        return restore_time.date() + timedelta(1) if restore_time else None

    def _retrieve_unknown_results(self, source: SourcePhotograph) -> list[Dataset]:
        """Return fundusd's unrejected objects about `source` that are in the PACS but not in the database."""
        study_uid = source.instance.study_uid
        listed_instances = self.pacs_client.find_instances_by_modality(study_uid, ("SEG", "SR"))
        with self.context.store.begin_read() as unit:
            known_instances = list_instances_by_uid(unit, [instance.uid for instance in listed_instances])
        excluded_uids = {outbound.sop_uid for outbound in known_instances}
        if any(instance.uid not in excluded_uids for instance in listed_instances):
            excluded_uids |= find_rejected_uids(self.pacs_client, self.context.store, study_uid)
        results = []
        for instance in listed_instances:
            if instance.uid in excluded_uids:
                continue
            try:
                dataset = parse_dicom(self.pacs_client.retrieve_instance(instance))
            except PacsTransientError:
                raise
            except (PacsRequestError, UnreadableError) as error:
                logger.warning("An object in the study of photograph %d cannot be compared: %s", source.id, error)
                continue
            if dataset.get("Manufacturer") == PRODUCT_NAME and references_any_uid(dataset, {source.instance.uid}):
                results.append(dataset)
        return results

    def _find_equivalent(self, outbound: OutboundInstance, stored_results: list[Dataset]) -> Dataset | None:
        """Return the object of the same kind, patient, laterality and bundle version as `outbound`."""
        try:
            header = load_header(self.context.archive, outbound)
        except FileIntegrityError:
            return None
        if header.get("SeriesNumber") in CORRECTED_SERIES_NUMBERS:  # No two corrections are equivalent.
            return None
        with self.context.store.begin_read() as unit:
            bundle_version = get_bundle_version(unit, outbound)
        for dataset in stored_results:
            if (
                all(dataset.get(keyword) == header.get(keyword) for keyword in ("SeriesNumber", "PatientID"))
                and get_result_laterality(dataset) == get_result_laterality(header)
                and any(
                    isinstance(element.value, str) and element.value == bundle_version for element in dataset.iterall()
                )
            ):
                return dataset
        return None
