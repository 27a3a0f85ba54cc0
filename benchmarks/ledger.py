"""Times `status`, a queue page and the planning of a batch run on a large database. From the repository root:

python -m benchmarks.ledger [--photographs 1000000]
"""

import argparse
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import MetaData, UniqueConstraint, text
from sqlalchemy.schema import AddConstraint, DropConstraint

from daemon.batch.discovery import MAX_RECHECKED_STUDIES
from daemon.commands.status_report import build_status_report
from daemon.context import create_site_context
from daemon.settings import read_settings
from storage.database.engine import Database
from storage.domain.dicom_entities import InstanceReference, PatientIdentity, Study
from storage.domain.review import QueueFilter
from storage.domain.states import DeliveryState
from storage.repositories.cases import list_queued_study_uids
from storage.repositories.deliveries import list_photograph_ids_to_deliver
from storage.repositories.photograph_queries import list_pending_photographs
from storage.repositories.photographs import filter_new_instances
from storage.repositories.review.queue import count_waiting_entries, list_next_case_ids, list_waiting_entries
from storage.repositories.search_cursors import find_last_search_date
from tests.support.postgres import PostgresServer
from tests.support.site import write_settings

REPETITION_COUNT = 5
SEQUENCE_CTE = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {row_count}) "
INSERT_PATIENTS = """INSERT INTO patients (id, issuer, identifier, name, birth_date)
    SELECT n, 'main', 'P' || n, 'N', ''"""
INSERT_CASES = """INSERT INTO cases
    (id, study_uid, patient_id, accession, description, concerns, urgency, corrected, reassigned)
    SELECT n, '1.' || n, n, 'A' || n, '', '[]',
    CASE WHEN n > {row_count} - 2000 THEN n % 1000 END, false, false"""
INSERT_PHOTOGRAPHS = """INSERT INTO photographs (id, pacs, study_uid, series_uid, sop_uid, variant, sop_class, case_id,
    state, message, attempts, stale, digest, camera)
    SELECT n, 'main', '1.' || (n + 3) / 4, '2.' || n, '3.' || n, 0, '', (n + 3) / 4,
    CASE WHEN n > {row_count} - 1000 THEN 'UNANALYSED' WHEN n % 10 = 0 THEN 'SKIPPED' WHEN n % 200 = 1 THEN 'FAILED'
        ELSE 'DELIVERED' END,
    CASE WHEN n % 10 = 0 OR n % 200 = 1 THEN 'The image is grey, or another reason: ' || n % 7 ELSE '' END,
    0, false, '', ''"""
INSERT_FILES = """INSERT INTO files (id, photograph_id, name, path, sha256, size, sop_uid, sending, refusals, drops)
    SELECT n, n, 'report.dcm', '', '', 0, '4.' || n,
    CASE WHEN n > {row_count} - 3000 THEN 'UNCONFIRMED' ELSE 'DONE' END, 0, 0"""


@contextmanager
def defer_indexes(connection):
    """Build indexes after the block, which is several times faster. SQLite cannot drop unique constraints."""
    metadata = MetaData()
    metadata.reflect(connection, only=("patients", "cases", "photographs", "files"))
    indexes = [index for table in metadata.tables.values() for index in table.indexes]
    unique_constraints = [
        constraint
        for table in metadata.tables.values()
        for constraint in table.constraints
        if isinstance(constraint, UniqueConstraint) and connection.dialect.name != "sqlite"
    ]
    for index in indexes:
        index.drop(connection)
    for constraint in unique_constraints:
        connection.execute(DropConstraint(constraint))
    yield
    for index in indexes:
        index.create(connection)
    for constraint in unique_constraints:
        connection.execute(AddConstraint(constraint))


def populate_database(database, photograph_count):
    """Insert photographs with one file each: 10% skipped, 0.5% failed and 1,000 pending. 2,000 cases are queued."""
    row_count_by_statement = {
        INSERT_PATIENTS: photograph_count // 4,
        INSERT_CASES: photograph_count // 4,
        INSERT_PHOTOGRAPHS: photograph_count,
        INSERT_FILES: photograph_count,
    }
    with database.begin_transaction() as session, defer_indexes(session.connection()):
        if database.dialect_name == "sqlite":
            session.execute(text("PRAGMA cache_size = -500000"))
        else:
            session.execute(text("SET LOCAL session_replication_role = replica; SET LOCAL work_mem = '256MB'"))
        for statement, row_count in row_count_by_statement.items():
            session.execute(text(f"{SEQUENCE_CTE}{statement} FROM numbers".format(row_count=row_count)))
    if database.dialect_name == "postgresql":
        with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))
    database.engine.dispose()


def query_queue_page(context):
    """Run the queries behind the first page of the review queue."""
    with context.store.begin_read() as unit:
        assert len(list_waiting_entries(unit, QueueFilter(), limit=50)) == 50
        assert count_waiting_entries(unit, QueueFilter()) == 2000
        assert list_next_case_ids(unit, "reviewer", QueueFilter())


def query_batch_plan(context):
    """Run the queries that a batch run makes before its first retrieval, with one listed study."""
    instances = [InstanceReference("1.1", f"2.{index}", f"3.{index}", "") for index in range(1, 5)]
    with context.store.begin_read() as unit:
        find_last_search_date(unit, "main")
        filter_new_instances(unit, "main", Study("1.1", PatientIdentity("main", "1", "", ""), None, "", ""), instances)
        list_queued_study_uids(unit, "main", MAX_RECHECKED_STUDIES)
        list_photograph_ids_to_deliver(unit, ["main"], DeliveryState.UNCONFIRMED)
        list_photograph_ids_to_deliver(unit, ["main"])
        assert len(list_pending_photographs(unit, ["main"])) == 1000


def read_cpu_seconds(database):
    """Return the CPU time of this process and its PostgreSQL backend, which barely depends on the machine's load."""
    if database.dialect_name == "sqlite":
        return time.process_time()
    with database.open_read_session() as session:
        backend_process_id = session.scalar(text("SELECT pg_backend_pid()"))
    return time.process_time() + int(Path(f"/proc/{backend_process_id}/schedstat").read_text().split()[0]) / 1e9


def measure_min_milliseconds(workload, context):
    """Return the minimum wall-clock time and the minimum CPU time over REPETITION_COUNT calls."""
    durations = []
    for _ in range(REPETITION_COUNT):
        start_cpu_seconds = read_cpu_seconds(context.database)
        start_time = time.perf_counter()
        workload(context)
        durations.append((time.perf_counter() - start_time, read_cpu_seconds(context.database) - start_cpu_seconds))
    return [1000 * min(column) for column in zip(*durations, strict=True)]


def main(photograph_count, scratch_directory):
    settings = read_settings(write_settings(scratch_directory, 1, "UNUSED"))
    workloads = {"status": build_status_report, "queue": query_queue_page, "planning": query_batch_plan}
    with PostgresServer() as postgres:
        # Without parallel workers, the one measured backend process does all the work.
        postgres_url = f"{postgres.create_database()}&options=-cmax_parallel_workers_per_gather%3D0"
        for dialect, url in (("SQLite", None), ("PostgreSQL", postgres_url)):
            with closing(Database(scratch_directory / dialect, url)) as database:
                populate_database(database, photograph_count)
                context = create_site_context(settings, database)
                for title, workload in workloads.items():
                    wall_ms, cpu_ms = measure_min_milliseconds(workload, context)
                    print(f"{dialect:<11}{title:<9}{wall_ms:>6.0f} ms wall-clock{cpu_ms:>6.0f} ms CPU", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photographs", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as directory_name:
        main(parser.parse_args().photographs, Path(directory_name))
