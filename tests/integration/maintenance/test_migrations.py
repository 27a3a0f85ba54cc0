from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, inspect, select, text

from storage.database.engine import SQLITE_FILE_NAME, Database
from storage.database.revisions import (
    MIGRATIONS_DIRECTORY,
    get_current_revision,
    get_head_revision,
    list_revisions,
    upgrade_schema,
)
from storage.database.snapshot import open_snapshot
from storage.domain.states import PhotographOrigin
from storage.errors import StorageError
from storage.models.base import Base
from storage.models.screening import Photograph

FIRST_REVISION = "0001"
REVISION_0002_ROWS = (
    """INSERT INTO cases (id, study_uid, patient_id, accession, description, concerns, corrected, reassigned)
       VALUES (1, '1.2', 1, '', '', '[]', false, false)""",
    """INSERT INTO photographs
       (id, pacs, study_uid, series_uid, sop_uid, variant, sop_class, case_id, state, message, attempts, stale, digest,
        camera)
       VALUES (1, 'main', '1.2', '1.3', '1.4', 0, '', 1, 'DELIVERED', '', 0, false, '', ''),
              (2, 'main', '1.2', '1.3', '1.5', 0, '', 1, 'DELIVERED', '', 0, false, '', '')""",
    """INSERT INTO events (at, who, what, why, case_id, photograph_id)
       VALUES ('2026-01-01 00:00:00', 'fundusd', 'listed', '', 1, 1),
              ('2026-01-01 00:00:00', 'fundusd', 'pushed', '', 1, 2)""",
)


@pytest.fixture
def old_engine(tmp_path, database_url):
    """A database at FIRST_REVISION, with one patient."""
    engine = create_engine(database_url or f"sqlite:///{tmp_path / SQLITE_FILE_NAME}")
    with engine.begin() as connection:
        upgrade_schema(connection, FIRST_REVISION)
        connection.execute(text("INSERT INTO patients (issuer, identifier, name, birth_date) VALUES ('', '7', '', '')"))
    yield engine
    engine.dispose()


def read_revision_and_patient_id(connection):
    return get_current_revision(connection), connection.scalar(text("SELECT identifier FROM patients"))


def test_database_at_old_revision_is_copied_once_and_upgraded(old_engine, tmp_path, database_url):
    for _ in range(2):
        with closing(Database(tmp_path, database_url)) as database, database.open_read_session() as session:
            assert read_revision_and_patient_id(session.connection()) == (get_head_revision(), "7")
            assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
    [snapshot_path] = (tmp_path / "old-ledgers").iterdir()
    assert snapshot_path.stat().st_mode & 0o777 == 0o600
    with open_snapshot(snapshot_path) as connection:
        assert read_revision_and_patient_id(connection) == (FIRST_REVISION, "7")


def test_revision_0003_with_pushed_event_sets_origin(old_engine, tmp_path, database_url):
    with old_engine.begin() as connection:
        upgrade_schema(connection, "0002")
        for statement in REVISION_0002_ROWS:
            connection.execute(text(statement))
    with closing(Database(tmp_path, database_url)) as database, database.open_read_session() as session:
        origins = session.scalars(select(Photograph.origin).order_by(Photograph.id)).all()
    assert origins == [PhotographOrigin.LISTED, PhotographOrigin.PUSHED]


def test_database_when_snapshot_fails_is_not_upgraded(old_engine, tmp_path, database_url):
    (tmp_path / "old-ledgers").touch()
    with pytest.raises(OSError, match="old-ledgers"):
        Database(tmp_path, database_url)
    with old_engine.connect() as connection:
        assert read_revision_and_patient_id(connection) == (FIRST_REVISION, "7")


def test_database_when_migration_fails_is_rolled_back(old_engine, tmp_path, database_url):
    with old_engine.begin() as connection:
        connection.execute(text("CREATE TABLE reviews (id INTEGER)"))
    expected_tables = inspect(old_engine).get_table_names()
    with pytest.raises(StorageError, match="already exists"):
        Database(tmp_path, database_url)
    assert inspect(old_engine).get_table_names() == expected_tables


def test_database_at_unknown_revision_is_refused(old_engine, tmp_path, database_url):
    with old_engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StorageError, match="newer fundusd"):
        Database(tmp_path, database_url)


def test_database_with_malformed_url_omits_password_from_error(tmp_path):
    with pytest.raises(StorageError, match="is not a URL") as error_info:
        Database(tmp_path, "postgresql//fundusd:sesame@localhost/fundusd")
    assert "sesame" not in str(error_info.value)


def test_list_revisions_from_file_names_matches_alembic():
    assert list_revisions() == [script.revision for script in ScriptDirectory(MIGRATIONS_DIRECTORY).walk_revisions()]
