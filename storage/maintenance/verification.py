"""Iterates over the files that a database references, to verify or copy them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sqlalchemy import Engine, select

from storage.archive import Archive
from storage.database.engine import Database
from storage.domain.artifacts import ArchivedFile
from storage.errors import StorageError
from storage.models.screening import File

PAGE_SIZE = 1000


@dataclass
class VerificationReport:
    file_count: int = 0
    errors: list[str] = field(default_factory=list)
    """One message for each missing or damaged file."""

    def __str__(self) -> str:
        return f"{self.file_count - len(self.errors)} of its {self.file_count} files"


def verify_archive(database: Database) -> VerificationReport:
    """Verify the checksum of every file that the database references."""
    with database.translate_errors():
        return visit_files(database.engine, Archive(database.archive_directory).read_file)


def visit_files(engine: Engine, visitor: Callable[[ArchivedFile], object]) -> VerificationReport:
    """Call `visitor` for every file. A StorageError is added to the report and does not stop the iteration."""
    report = VerificationReport()
    for archived_file in iterate_files(engine):
        report.file_count += 1
        try:
            visitor(archived_file)
        except StorageError as error:
            report.errors.append(str(error))
    return report


def iterate_files(engine: Engine) -> Iterator[ArchivedFile]:
    """Yield every file, querying in pages so that no transaction stays open while files are read."""
    statement = select(File.id, File.path, File.sha256, File.size).order_by(File.id).limit(PAGE_SIZE)
    last_id = 0
    while True:
        with engine.connect() as connection:
            rows = connection.execute(statement.where(File.id > last_id)).all()
        if not rows:
            return
        yield from (ArchivedFile(row.path, row.sha256, row.size) for row in rows)
        last_id = rows[-1].id
