"""A site that runs its batches in the test process, and the assertions that the fault tests share."""

from collections import Counter
from dataclasses import asdict

from pydicom.uid import EncapsulatedPDFStorage
from sqlalchemy import select

from daemon.batch.runner import BatchRunner
from daemon.context import create_site_context
from daemon.settings import Settings
from storage.maintenance.verification import verify_archive
from storage.models.screening import Case
from storage.repositories.statistics import count_photographs_by_state
from tests.support.database import open_database
from tests.support.dicom import get_result_laterality, get_source_uid
from tests.support.fake_pipeline import create_fake_pipeline

DEFAULT_RESULT_TYPES = frozenset({"SEG BINARY", "SEG FRACTIONAL", "SR"})
COPIED_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "StudyInstanceUID")


def build_dimse_section(server, name="main", ae_title="DEMO", **overrides):
    """Return a [[pacs]] section, without retries, for a test server on the loopback interface."""
    return {"name": name, "host": "127.0.0.1", "port": server.port, "ae_title": ae_title, "retries": 0, **overrides}


class BatchHarness:
    def __init__(self, archive_directory, bundle_directory, pacs_sections, database_url=None, **sections):
        self.settings_values = {
            "archive": {"path": archive_directory, "database": database_url},
            "compute": {"bundle": bundle_directory},
            "pacs": pacs_sections,
        }
        self.update_settings(**sections)
        self.database = open_database(archive_directory, database_url)

    @property
    def context(self):
        return create_site_context(self.settings, self.database)

    @property
    def archive(self):
        return self.context.archive

    def update_settings(self, **sections):
        self.settings_values |= sections
        self.settings = Settings.model_validate(self.settings_values)

    def create_runner(self, **options):
        return BatchRunner(self.context, **{"create_pipeline": create_fake_pipeline} | options)

    def run_batch(self, since=None):
        return self.create_runner().run(since)

    def read_repository(self, function, *arguments):
        """Call a repository function in its own read transaction."""
        with self.context.store.begin_read() as unit:
            return function(unit, *arguments)

    def write_repository(self, function, *arguments, **options):
        """Call a repository function in its own write transaction."""
        with self.context.store.begin_write() as unit:
            return function(unit, *arguments, **options)

    def count_photographs(self):
        """Return the non-zero photograph counts by state."""
        counts = asdict(self.read_repository(count_photographs_by_state))
        return {state: count for state, count in counts.items() if count}

    def get_case_reasons(self):
        """Return each case's triage reasons, by patient ID and name."""
        with self.database.open_read_session() as session:
            return {
                (case.patient.identifier, case.patient.name): {flag.reason for flag in case.triage_flags}
                for case in session.scalars(select(Case))
            }

    def assert_recovers(self, get_stored_instances, photographs):
        """Assert that one more run leaves nothing pending, and each result of `photographs` in the PACS once."""
        assert self.run_batch().errors == []
        assert self.count_photographs() == ({"delivered": len(photographs)} if photographs else {})
        assert verify_archive(self.database).errors == []
        assert_results_stored_once(get_stored_instances(), photographs)


def get_result_type(result):
    """Masks are "SEG BINARY" also where they were sent with 8 bits for the values 0 and 1."""
    if result.get("MaximumFractionalValue") == 1:
        return "SEG BINARY"
    return f"{result.Modality} {result.get('SegmentationType', '')}".strip()


def filter_results(instances):
    """Return the instances that fundusd created, except study reports and the notes that reject them."""
    return [
        instance
        for instance in instances
        if instance.get("Manufacturer") == "fundusd" and not _concerns_study_report(instance)
    ]


def _concerns_study_report(instance):
    if instance.Modality != "KO":
        return instance.SOPClassUID == EncapsulatedPDFStorage
    return all(
        item.ReferencedSOPSequence[0].ReferencedSOPClassUID == EncapsulatedPDFStorage
        for item in instance.ContentSequence
        if "ReferencedSOPSequence" in item
    )


def assert_results_stored_once(instances, photographs, result_types=DEFAULT_RESULT_TYPES):
    """Assert that `instances` has one result of each type per photograph, with its patient, study and laterality."""
    source_by_uid = {photograph.SOPInstanceUID: photograph for photograph in photographs}
    results = filter_results(instances)
    result_counts = Counter((get_source_uid(result), get_result_type(result)) for result in results)
    assert result_counts == Counter((uid, result_type) for uid in source_by_uid for result_type in result_types)
    for result in results:
        assert get_result_laterality(result) == source_by_uid[get_source_uid(result)].get("ImageLaterality")
        for keyword in COPIED_KEYWORDS:
            assert result.get(keyword) == source_by_uid[get_source_uid(result)].get(keyword)
