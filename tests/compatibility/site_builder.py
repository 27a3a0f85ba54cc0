"""Builds this release's small site, which every later release must open.

Run `python -m tests.compatibility.site_builder` once per release. Never modify an earlier release's archive.
"""

import json
import tarfile
import tempfile
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from pathlib import Path

from sqlalchemy import func, select

from daemon.batch.runner import BatchRunner
from daemon.context import open_site_exclusively
from daemon.demo.embedded_pacs import AE_TITLE, EmbeddedPacs
from daemon.demo.synthetic_studies import (
    convert_to_greyscale,
    create_ophthalmic_photograph,
    create_study,
    encode_jpeg,
    load_retina_image,
)
from daemon.settings import read_settings
from storage.database.snapshot import reflect_tables
from storage.domain.dicom_entities import Eye
from storage.domain.review import Actor, AuditAction, CaseGrading, EyeGrading, Grade, Outcome, Role
from storage.models.screening import Case, Patient
from storage.repositories.auth.accounts import create_account, hash_password
from storage.repositories.auth.audit_log import write_audit_entry
from storage.repositories.review.verdicts import compute_case_revision, record_verdict
from storage.repositories.statistics import count_photographs_by_state, count_waiting_cases
from tests.support.site import write_settings

RELEASES_DIRECTORY = Path(__file__).parent / "releases"
PASSWORD = "a made-up password"
REVIEWED_PATIENT_ID = "DEMO-001"
QUEUED_PATIENT_ID = "DEMO-002"


def create_photographs():
    """Create both eyes and a skipped image for the first patient, and one eye for the second.

    Both left eyes use the same image, so that their overlays, the largest files, compress to the size of one.
    """
    reviewed_study = create_study(1, "Åström", date.today())
    queued_study = create_study(2, "One eye", date.today())
    left_image = load_retina_image(Eye.LEFT)
    images = [
        (reviewed_study, Eye.RIGHT, load_retina_image(Eye.RIGHT)),
        (reviewed_study, Eye.LEFT, left_image),
        (reviewed_study, Eye.LEFT, convert_to_greyscale(left_image)),
        (queued_study, Eye.LEFT, left_image),
    ]
    return [create_ophthalmic_photograph(encode_jpeg(pixels[::4, ::4]), study, eye) for study, eye, pixels in images]


def build_site(directory, bundle=None):
    """Run one batch, record a verdict on the first patient, and return the site's counts."""
    with EmbeddedPacs(create_photographs()) as pacs:
        settings = read_settings(write_settings(directory, pacs.port, AE_TITLE, bundle))
        with open_site_exclusively(settings) as context:
            BatchRunner(context).run()
            _review_first_case(context.store)
            return collect_site_counts(context.store)


def collect_site_counts(store):
    """Return the content of facts.json."""
    with store.begin_read() as unit:
        row_counts = {
            name: unit.session.scalar(select(func.count()).select_from(table))
            for name, table in reflect_tables(unit.session.connection()).items()
        }
        return {
            "photographs": asdict(count_photographs_by_state(unit)),
            "queue": count_waiting_cases(unit),
            "rows": row_counts,
        }


def _review_first_case(store):
    password_hash = hash_password(PASSWORD)
    eye_gradings = tuple(EyeGrading(eye, Grade.NONE) for eye in Eye)
    grading = CaseGrading(eye_gradings, Outcome.ROUTINE_RECALL, "A made-up verdict.")
    with store.begin_write() as unit:
        user = create_account(unit, "demo", "Demo reviewer", Role, password_hash).user
        case = unit.session.scalars(select(Case).join(Patient).filter_by(identifier=REVIEWED_PATIENT_ID)).one()
        write_audit_entry(unit, Actor(user.name, "127.0.0.1"), AuditAction.CASE_OPENED, [case.id])
        revision = compute_case_revision(unit, case)
        record_verdict(unit, case, user, grading, expected_revision=revision, requires_second_reading=False)


def _filter_tar_member(member):
    """Remove ownership metadata, and exclude lock files."""
    return None if member.name.endswith(".lock") else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    archive_path = RELEASES_DIRECTORY / f"{version('fundusd')}.tar.xz"
    with tempfile.TemporaryDirectory() as directory_name:
        site_directory = Path(directory_name)
        (site_directory / "facts.json").write_text(json.dumps(build_site(site_directory), indent=1))
        with tarfile.open(archive_path, "x:xz") as tar_file:
            for path in sorted(site_directory.iterdir()):
                tar_file.add(path, path.name, filter=_filter_tar_member)
    print(f"{archive_path}: {archive_path.stat().st_size} bytes")


if __name__ == "__main__":
    main()
