"""A site whose CLI commands run in the test process, and fixtures that populate it."""

import json
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from sqlalchemy import select
from typer.testing import CliRunner

from daemon.cli import app
from daemon.settings import read_settings
from storage.database.engine import OLD_DATABASES_DIRECTORY_NAME, Database
from storage.database.snapshot import reflect_tables
from storage.maintenance.restore import move_database
from tests.compatibility.site_builder import build_site

PACS_SECTION = "[[pacs]]\nname = 'main'\nhost = '127.0.0.1'\nport = 1\nae_title = 'DEMO'\n"


@dataclass
class SiteHarness:
    directory: Path

    def configure(self, url=None, archive_settings="", extra_settings=""):
        """Write the settings file, and return self. `archive_settings` and `extra_settings` are TOML."""
        self.directory.mkdir(exist_ok=True)
        database_setting = f"database = {json.dumps(url)}\n" if url else ""
        self.config_path.write_text(
            f"[archive]\npath = 'archive'\n{database_setting}{archive_settings}\n{PACS_SECTION}{extra_settings}"
        )
        return self

    @property
    def config_path(self):
        return self.directory / "fundusd.toml"

    @property
    def archive_directory(self):
        return self.directory / "archive"

    @property
    def settings(self):
        return read_settings(self.config_path)

    def open_database(self):
        archive_settings = self.settings.archive
        return closing(Database(archive_settings.path, archive_settings.database))

    def run_command(self, *arguments, stdin=None):
        command_line = [*map(str, arguments), "--config", str(self.config_path)]
        return CliRunner().invoke(app, command_line, stdin, {"SUDO_USER": "engineer"}, catch_exceptions=False)

    def read_rows(self):
        """Return all rows by table name. Their attributes are the column names."""
        with self.open_database() as database, database.open_read_session() as session:
            return {
                name: session.execute(select(table).order_by(*table.primary_key)).all()
                for name, table in reflect_tables(session.connection()).items()
            }

    def read_files(self):
        """Return the content of all archived files by relative path."""
        paths = self.archive_directory.glob("photographs/**/*.*")
        return {str(path.relative_to(self.archive_directory)): path.read_bytes() for path in paths}


@pytest.fixture(scope="session")
def template_archive(tmp_path_factory, quick_bundle):
    site_directory = tmp_path_factory.mktemp("site")
    build_site(site_directory, quick_bundle)
    return site_directory / "archive"


@pytest.fixture
def create_empty_site(tmp_path):
    return lambda name="empty", url=None: SiteHarness(tmp_path / name).configure(url)


@pytest.fixture
def sqlite_site(template_archive, create_empty_site):
    """A site after one batch run and one verdict."""
    site = create_empty_site("site")
    shutil.copytree(template_archive, site.archive_directory)
    return site


@pytest.fixture
def site(sqlite_site, database_url):
    """The data of `sqlite_site`, on both database dialects."""
    if database_url:
        with closing(Database(sqlite_site.archive_directory)) as source_database:
            move_database(source_database, database_url, "test")
        shutil.rmtree(sqlite_site.archive_directory / OLD_DATABASES_DIRECTORY_NAME)
    return sqlite_site.configure(database_url)
