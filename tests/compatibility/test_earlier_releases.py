import json
import subprocess
from importlib.metadata import version

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from daemon.context import open_site
from daemon.review.imaging.cache import ImageCache
from daemon.settings import read_settings
from storage.maintenance.verification import verify_archive
from storage.models.base import Base
from storage.models.review import Review
from storage.models.screening import Case, Photograph
from storage.repositories.auth.accounts import get_account, verify_password
from storage.repositories.cases import update_case_triage
from tests.compatibility.site_builder import PASSWORD, RELEASES_DIRECTORY, collect_site_counts

MAX_RELEASE_ARCHIVE_BYTES = 1_500_000


@pytest.fixture(params=sorted(RELEASES_DIRECTORY.glob("*.tar.xz")), ids=lambda path: path.name)
def released_site(request, tmp_path):
    subprocess.run(["tar", "--extract", "--file", request.param, "--directory", tmp_path], check=True)
    with open_site(read_settings(tmp_path / "fundusd.toml")) as context:
        yield context


def test_release_archive_for_current_version_exists_and_is_small():
    assert (RELEASES_DIRECTORY / f"{version('fundusd')}.tar.xz").stat().st_size < MAX_RELEASE_ARCHIVE_BYTES


def test_site_from_earlier_release_opens_without_data_loss(released_site, tmp_path):
    expected_counts = json.loads((tmp_path / "facts.json").read_text())

    counts = collect_site_counts(released_site.store)
    report = verify_archive(released_site.database)

    assert (counts["photographs"], counts["queue"]) == (expected_counts["photographs"], expected_counts["queue"])
    assert all(counts["rows"][table] >= row_count for table, row_count in expected_counts["rows"].items())
    assert (report.file_count, report.errors) == (expected_counts["rows"]["files"], [])
    with released_site.store.begin_read() as unit:
        assert compare_metadata(MigrationContext.configure(unit.session.connection()), Base.metadata) == []
        assert [eye.referable for eye in unit.session.scalars(select(Review)).one().verdict.eyes] == [False, False]
        assert verify_password(get_account(unit, "demo").password_hash, PASSWORD)
        for photograph in unit.session.scalars(select(Photograph).where(Photograph.results.any())):
            ImageCache(released_site.archive).prefetch_images([photograph.current_files])


def test_triage_of_site_from_earlier_release_does_not_requeue_reviewed_case(released_site):
    expected_counts = collect_site_counts(released_site.store)
    with released_site.store.begin_write() as unit:
        update_case_triage(unit, unit.session.scalars(select(Case)).all())
    assert collect_site_counts(released_site.store) == expected_counts
