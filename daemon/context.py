"""The site context: the settings, database and archive that commands, batches and the review site share."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from daemon.settings import Settings
from daemon.settings.compute import ComputeSettings
from daemon.triage.case_rules import triage_case
from storage.archive import Archive
from storage.clock import Clock, get_utc_now
from storage.database.engine import Database
from storage.database.locks import acquire_daemon_lock
from storage.repositories.unit_of_work import DataStore

if TYPE_CHECKING:
    from monai_bundle.manifest import Bundle


@dataclass(frozen=True)
class SiteContext:
    settings: Settings
    store: DataStore
    archive: Archive

    @property
    def database(self) -> Database:
        return self.store.database

    @property
    def clock(self) -> Clock:
        return self.store.clock


def create_site_context(settings: Settings, database: Database, clock: Clock = get_utc_now) -> SiteContext:
    """Create a context for an open `database`, which the caller closes."""
    return SiteContext(settings, DataStore(database, triage_case, clock), Archive(settings.archive.path))


@contextmanager
def open_site(settings: Settings, *, allow_degraded: bool = True) -> Iterator[SiteContext]:
    """Open the site's database for the duration of the `with` block. `Database` describes `allow_degraded`."""
    with closing(Database(settings.archive.path, settings.archive.database, allow_degraded=allow_degraded)) as database:
        yield create_site_context(settings, database)


@contextmanager
def open_site_exclusively(settings: Settings) -> Iterator[SiteContext]:
    """Open the site and hold the daemon lock, which a process needs to run batches.

    Raises:
        DatabaseLockedError: Another process holds the lock.
    """
    with open_site(settings, allow_degraded=False) as context, acquire_daemon_lock(context.database):
        yield context


def open_bundle(compute_settings: ComputeSettings) -> Bundle:
    """Open the configured bundle, or the shipped one if `compute.bundle` is unset."""
    from monai_bundle.manifest import resolve_bundle  # Imports OpenCV, which `fundusd status` does not need.

    return resolve_bundle(compute_settings.bundle)
