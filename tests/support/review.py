"""A review site with directly inserted cases, masks that the test specifies, and a manually advanced clock."""

import io
import re
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta
from functools import cache
from itertools import count

import numpy as np
from argon2 import PasswordHasher
from fastapi.testclient import TestClient
from PIL import Image
from pydicom.uid import generate_uid
from sqlalchemy import select

from daemon.context import create_site_context
from daemon.demo.synthetic_studies import create_ophthalmic_photograph
from daemon.review.app import create_app
from daemon.review.context import ReviewContext
from daemon.settings import read_settings
from monai_bundle.structures import STRUCTURES
from storage.dicom.common import encode_dataset
from storage.dicom.seg_frames import Segment, encode_binary_frames, encode_fractional_frames
from storage.dicom.segmentation import create_segmentation
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye, PatientIdentity, Study
from storage.domain.states import PhotographState
from storage.domain.triage import Reason
from storage.models.screening import Case, File, Photograph, Result
from storage.repositories.auth.accounts import create_account
from storage.repositories.cases import get_or_create_case
from tests.support.database import open_database
from tests.support.orthanc import find_free_port
from tests.support.result_summaries import create_result_summary
from tests.support.site import write_settings

PASSWORD = "a long enough password"
ROLE_BY_USERNAME = {
    "ann": "reviewer",
    "ben": "reviewer",
    "cat": "reviewer",
    "adm": "administrator",
    "aud": "auditor",
    "pho": "photographer",
}
ROUTINE_VERDICT = {"right_grade": "none", "left_grade": "none", "outcome": "routine_recall"}
REFER_VERDICT = {"right_grade": "severe", "left_grade": "mild", "outcome": "refer"}
RETAKE_VERDICT = {"right_grade": "ungradable", "left_grade": "ungradable", "outcome": "retake"}
FINDINGS_FLAG = Reason.FINDINGS.create_flag("")


@cache
def get_password_hash():
    """Hash PASSWORD with minimal Argon2 costs. Verification reads them from the hash, so logins are fast."""
    return PasswordHasher(time_cost=1, memory_cost=8, parallelism=1).hash(PASSWORD)


def encode_full_chroma_jpeg(pixels, **save_options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling="4:4:4", **save_options)
    return buffer.getvalue()


def create_uniform_photograph(study, eye, colour=(50, 20, 10)):
    """Create a photograph of 48 rows and 64 columns in one RGB `colour`."""
    return create_ophthalmic_photograph(encode_full_chroma_jpeg(np.full((48, 64, 3), colour, np.uint8)), study, eye)


def create_seg_files(source, mask_by_label, error_levels):
    """Return the contents of segmentation.dcm and uncertainty.dcm, by file name. `error_levels` is uint8."""
    shape = source.Rows, source.Columns
    segments = [Segment(structure.label, structure.snomed, structure.colour, True) for structure in STRUCTURES]
    masks = [mask_by_label.get(structure.label, np.zeros(shape, bool)) for structure in STRUCTURES]
    error_segment = Segment("error probability", None, (0, 0, 0), False)
    frames_by_name = {
        ArtifactName.SEGMENTATION: encode_binary_frames(segments, masks, shape),
        ArtifactName.UNCERTAINTY: encode_fractional_frames([error_segment], [error_levels], shape),
    }
    return {
        name: encode_dataset(create_segmentation(source, frames, name.name.lower(), 9001, "test"))
        for name, frames in frames_by_name.items()
    }


def create_test_study(study_number=1, name="Test^Patient", identifier=None, study_date=date(2026, 3, 4)):
    patient = PatientIdentity("HOSP", identifier or f"ID-{study_number:03d}", name, "19600102")
    return Study(generate_uid(None), patient, study_date, f"ACC{study_number:03d}", "")


class ReviewHarness:
    """A site with the accounts in ROLE_BY_USERNAME. By default its PACS is a loopback port with no listener.

    `sections` replaces whole sections of the settings.
    """

    def __init__(
        self,
        site_directory,
        review_settings="",
        database_url=None,
        pacs_address=None,
        bundle_directory=None,
        **sections,
    ):
        site_directory.mkdir(exist_ok=True)
        pacs_port, ae_title = pacs_address or (find_free_port(), "ORTHANC")
        review_section = f"[review]\nport = {find_free_port()}\n{review_settings}"
        self.config_path = write_settings(site_directory, pacs_port, ae_title, bundle_directory, review_section)
        self.settings = read_settings(self.config_path).model_copy(update=sections)
        self.database = open_database(self.settings.archive.path, database_url)
        self.now = datetime.now(UTC)
        self.site = create_site_context(self.settings, self.database, lambda: self.now)
        self.archive = self.site.archive
        self.context = ReviewContext(self.site)
        self.app = create_app(self.context)
        self._study_numbers = count(1)
        with self.site.store.begin_write() as unit:
            for username, role in ROLE_BY_USERNAME.items():
                create_account(unit, username, f"{role.capitalize()} {username.upper()}", [role], get_password_hash())

    def advance_clock(self, **duration):
        self.now += timedelta(**duration)

    def create_study(self, *arguments, **options):
        return create_test_study(next(self._study_numbers), *arguments, **options)

    def add_case(self, reason=Reason.FINDINGS, eyes=tuple(Eye), summary=None, camera="", **study_options):
        """Insert a case of uniform photographs and return its ID. With `reason` None, it is not queued."""
        study = self.create_study(**study_options)
        photographs = [(create_uniform_photograph(study, eye), {}) for eye in eyes]
        triage_flags = [reason.create_flag("A sentence.")] if reason else []
        return self.insert_case(study, photographs, triage_flags, summary, camera)

    def insert_case(self, study, photographs, triage_flags, summary=None, camera=""):
        """Insert a case and return its ID.

        Args:
            photographs: Pairs of a source dataset and the contents of its result files, by file name.
            summary: The ResultSummary of every photograph.
        """
        with self.site.store.begin_write() as unit:
            case = get_or_create_case(unit, study)
            if triage_flags:
                case.triage_flags = list(triage_flags)
                case.urgency = triage_flags[0].urgency
                case.queued_at = self.now
            for source, result_files in photographs:
                result = Result(bundle="test", created_at=self.now, summary=summary or create_result_summary())
                photograph = Photograph(
                    pacs="main",
                    study_uid=study.uid,
                    series_uid=source.SeriesInstanceUID,
                    sop_uid=source.SOPInstanceUID,
                    sop_class=source.SOPClassUID,
                    case=case,
                    state=PhotographState.DELIVERED,
                    eye=Eye(source.ImageLaterality) if source.ImageLaterality else None,
                    camera=camera,
                    results=[result],
                )
                unit.session.add(photograph)
                unit.session.flush()
                for name, content in {ArtifactName.SOURCE: encode_dataset(source), **result_files}.items():
                    columns = asdict(self.archive.write_file(photograph.id, name, content))
                    photograph.files.append(File(name=name, result=result if name in result_files else None, **columns))
            return case.id

    def update_row(self, row_id, model=Case, **values):
        with self.database.begin_transaction() as session:
            row = session.get_one(model, row_id)
            for attribute_name, value in values.items():
                setattr(row, attribute_name, value)

    def fetch_rows(self, statement):
        with self.database.open_read_session() as session:
            return session.execute(statement).all()

    def fetch_column(self, attribute):
        """Return the values of an ORM attribute, ordered by row ID."""
        return [value for (value,) in self.fetch_rows(select(attribute).order_by(attribute.class_.id))]

    def write_verdict_reports(self):
        """Write the due verdict reports, and return the paths of all verdict reports in the archive."""
        self.context.report_writer.write_due_reports()
        return sorted(self.settings.archive.path.rglob("verdict-*.dcm"))

    def fetch_prior_studies(self, client, case_id):
        """Wait for the PACS query of `case_id`, and return the JSON response that the case page receives."""
        self.context.prior_studies.load_async(case_id).result()
        return client.get(f"/cases/{case_id}/earlier").json()

    def create_client(self, username=None, **client_options):
        """Create a client, logged in as `username` if that is given."""
        client = ReviewClient(self.app, follow_redirects=False, **client_options)
        if username:
            assert client.log_in(username).status_code == 303
        return client


class ReviewClient(TestClient):
    def submit_form(self, path, **fields):
        """Post a form. A redirect to the result of a search or of an account change is followed."""
        response = self.post(path, data={"csrf": self.get("/login/state").json()["csrf"], **fields})
        location = response.headers.get("location", "")
        return self.get(location) if "?key=" in location else response

    def log_in(self, username, password=PASSWORD, **extra_fields):
        return self.submit_form("/login", name=username, password=password, **extra_fields)

    def open_case(self, case_id):
        """Request the case page, and return the revision in its verdict form."""
        return re.search(r'name="revision" value="(\w+)"', self.get(f"/cases/{case_id}").text)[1]

    def submit_verdict(self, case_id, verdict_fields, revision=None, **overrides):
        revision = revision or self.open_case(case_id)
        return self.submit_form(f"/cases/{case_id}/verdict", revision=revision, **verdict_fields | overrides)

    def get_queue_ids(self, **query):
        return [case["id"] for case in self.get("/api/cases", params=query).json()["cases"]]


def extract_case_ids(response):
    """Return the IDs of the cases that an HTML page links to, in document order."""
    return [int(case_id) for case_id in re.findall(r'href="/cases/(\d+)', response.text)]


def decode_pixels(image_bytes):
    return np.asarray(Image.open(io.BytesIO(image_bytes)))
