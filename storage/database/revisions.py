"""Schema revisions. Alembic takes 0.25 s to import, so it is imported only to upgrade."""

from functools import cache
from pathlib import Path

from sqlalchemy import Connection, Table, event, inspect, text

from storage.errors import StorageError

MIGRATIONS_DIRECTORY = Path(__file__).parents[1] / "migrations"


@cache
def list_revisions() -> list[str]:
    """Return the known revisions, newest first. A migration's file name starts with its four-digit revision."""
    return sorted((path.name[:4] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")), reverse=True)


def get_head_revision() -> str:
    return list_revisions()[0]


def get_current_revision(connection: Connection) -> str | None:
    """Return the database's revision, or None if it has no schema.

    Raises:
        StorageError: The revision is unknown to this release.
    """
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision and revision not in list_revisions():
        raise StorageError(
            f"The database was written by a newer fundusd: its schema revision is {revision}, "
            f"and this release supports up to {get_head_revision()}. Reinstall the newer release."
        )
    return revision


def upgrade_schema(connection: Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(config, revision)


@event.listens_for(Table, "before_create")
def _enable_sqlite_autoincrement(table: Table, *_: object, **__: object) -> None:
    # Otherwise SQLite would reuse an erased case's ID, which a browser may still hold, for the next patient.
    table.dialect_options["sqlite"]["autoincrement"] = True
