"""A temporary PostgreSQL server from Debian's package, for tests and benchmarks."""

import os
import shutil
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg
import pytest

POSTGRES_BIN_DIRECTORY = max((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


class PostgresServer:
    """Listens only on a Unix socket in its own directory. Root must run it as the user `postgres`."""

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="fundusd-pg-"))
        self._database_indexes = count()
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_program("initdb", "--no-sync", "--auth=trust", "--username=fundusd", "--encoding=UTF8", "--no-locale")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-c listen_addresses='' -c unix_socket_directories={self.directory} -c fsync=off"
        self._run_program("pg_ctl", "start", "--wait", "--log", self.directory / "log", "--options", options)

    def stop(self):
        """Simulate a crash: connections are dropped, and the next start recovers from the write-ahead log."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"database{next(self._database_indexes)}"
        host = str(self.directory)
        with psycopg.connect(host=host, user="fundusd", dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://fundusd@/{name}?host={host}"

    def _run_program(self, program, *arguments):
        command = [POSTGRES_BIN_DIRECTORY / program, "--pgdata", self.directory / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.directory, stdout=subprocess.DEVNULL, check=True)


@pytest.fixture(scope="session")
def postgres():
    if not POSTGRES_BIN_DIRECTORY:
        pytest.skip("PostgreSQL is not installed (Debian: postgresql)")
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    """Run a test on both database dialects. None selects SQLite, as in the settings."""
    return request.getfixturevalue("postgres").create_database() if request.param == "postgresql" else None
