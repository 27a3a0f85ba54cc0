"""The checks of `fundusd check`: each dependency of a batch run, with a remedy for each failure."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from functools import partial

import numpy as np

from daemon.compute.worker_pool import WorkerPool
from daemon.context import open_bundle, open_site, open_site_exclusively
from daemon.errors import EXPECTED_ERRORS, SettingsError, UnreadableError
from daemon.ingest.validation import PHOTOGRAPH_SOP_CLASSES
from daemon.monitoring.notifications import check_mail_server, check_webhook_server
from daemon.pacs import PacsClient, create_pacs_client
from daemon.pacs.storage_scp import ListenerBindError, run_storage_scp
from daemon.record_system.sender import create_receiver_clients
from daemon.review.server import ReviewBindError, check_review_server
from daemon.settings import Settings
from daemon.settings.pacs import PacsSettings
from monai_bundle.backends.factory import create_backend, has_cuda
from monai_bundle.inference.segmenter import Segmenter
from storage.clock import get_utc_now
from storage.domain.dicom_entities import StudyQuery
from storage.domain.study_report import Channel
from storage.errors import DatabaseLockedError, StorageError
from storage.repositories.statistics import count_waiting_cases

MIN_FREE_BYTES = 10**9
RECOMMENDED_FREE_BYTES = 20 * 10**9


class CheckStatus(StrEnum):
    OK = "ok"
    NOTE = "note"
    FAIL = "FAIL"


@dataclass(frozen=True)
class CheckResult:
    status: CheckStatus
    subject: str
    message: str


type CheckMessage = tuple[CheckStatus, str]


def run_checks(settings: Settings) -> Iterator[CheckResult]:
    """Run every check. An expected error fails its own check, and the others still run."""
    checks: dict[str, Callable[[Settings], Iterator[CheckMessage]]] = {
        "settings": _check_settings,
        "database": _check_database,
        "disk": _check_disk,
        "model": _check_model,
        "Dask cluster": _check_dask_cluster,
        "listener": _check_listener,
        "review site": _check_review_site,
        "LDAP": _check_ldap,
        "mail": _check_mail,
        "webhook": _check_webhook,
        **{f"PACS {pacs_settings.name}": partial(_check_pacs, pacs_settings) for pacs_settings in settings.pacs},
        **{channel.name: partial(_check_receiver, channel) for channel in settings.channels},
    }
    for subject, check in checks.items():
        try:
            for status, message in check(settings):
                yield CheckResult(status, subject, message)
        except EXPECTED_ERRORS as error:
            yield CheckResult(CheckStatus.FAIL, subject, str(error))


def _check_settings(settings: Settings) -> Iterator[CheckMessage]:
    fire_time = settings.schedule.get_next_fire_time(get_utc_now()).astimezone(settings.schedule.effective_timezone)
    yield CheckStatus.OK, f"The next batch is due on {fire_time:%A %Y-%m-%d at %H:%M %Z}."
    if not settings.send:
        yield CheckStatus.NOTE, "Sending is disabled (send = false), so no result reaches a PACS."


def _check_receiver(channel: Channel, settings: Settings) -> Iterator[CheckMessage]:
    create_receiver_clients(settings)[channel].check_connection()
    yield CheckStatus.OK, "It accepts connections. No report was sent."


def _check_database(settings: Settings) -> Iterator[CheckMessage]:
    # A write transaction also checks that the database is writable.
    with open_site(settings) as context, context.store.begin_write() as unit:
        message = f"{context.database.dialect_name}, with {count_waiting_cases(unit)} cases in the queue."
    yield CheckStatus.OK, message


def _check_disk(settings: Settings) -> Iterator[CheckMessage]:
    archive_directory = settings.archive.path
    try:
        tempfile.TemporaryFile(dir=archive_directory).close()
    except OSError as error:
        raise StorageError(
            f"{archive_directory} cannot be written: {error.strerror}. Make the user that runs fundusd its owner."
        ) from error
    free_bytes = shutil.disk_usage(archive_directory).free
    message = f"{free_bytes / 10**9:.1f} GB are free in {archive_directory}."
    if free_bytes >= RECOMMENDED_FREE_BYTES:
        yield CheckStatus.OK, message
    else:
        status = CheckStatus.FAIL if free_bytes < MIN_FREE_BYTES else CheckStatus.NOTE
        yield status, f"{message} At least {RECOMMENDED_FREE_BYTES // 10**9} GB are recommended."


def _check_model(settings: Settings) -> Iterator[CheckMessage]:
    bundle = open_bundle(settings.compute)
    device = settings.compute.device
    Segmenter(bundle, create_backend(bundle, device)).segment_image(np.full((256, 256, 3), (160, 80, 40), np.uint8))
    yield CheckStatus.OK, f"Bundle {bundle.version} runs on the {'GPU' if device != 'cpu' and has_cuda() else 'CPU'}."
    if device == "auto" and not has_cuda():
        yield CheckStatus.NOTE, 'No GPU was found. If there is one, check `nvidia-smi` and install the extra "cuda".'


def _check_dask_cluster(settings: Settings) -> Iterator[CheckMessage]:
    if settings.compute.scheduler:
        with WorkerPool(settings.compute, photograph_count=1) as pool:
            pool.start_executor()
            yield CheckStatus.OK, f"Workers that have the bundle: {pool.worker_count}."


def _check_review_site(settings: Settings) -> Iterator[CheckMessage]:
    try:
        check_review_server(settings.review)
    except ReviewBindError as error:
        if _is_service_running(settings):
            yield CheckStatus.OK, f"The running service holds {settings.review.url}."
        else:
            # `run-once` does not need the port.
            yield CheckStatus.NOTE, f"`fundusd serve` would not start. {error}"
    else:
        yield CheckStatus.OK, f"{settings.review.url} is available."


def _check_ldap(settings: Settings) -> Iterator[CheckMessage]:
    if ldap_settings := settings.review.ldap:
        try:
            from daemon.review.auth.ldap import check_ldap_directory
        except ImportError as error:
            raise SettingsError("review.ldap is set, but ldap3 is not installed. Install the `ldap` extra.") from error
        check_ldap_directory(ldap_settings)
        yield CheckStatus.OK, f"{ldap_settings.url} has the base and each group."


def _check_mail(settings: Settings) -> Iterator[CheckMessage]:
    if mail_settings := settings.monitoring.mail:
        check_mail_server(mail_settings)
        yield CheckStatus.OK, f"{mail_settings.host} accepts the sender and each recipient. No message was sent."


def _check_webhook(settings: Settings) -> Iterator[CheckMessage]:
    if webhook_settings := settings.monitoring.webhook:
        check_webhook_server(webhook_settings)
        yield CheckStatus.OK, "It accepts connections. `fundusd summary --send` also tests its path and token."


def _check_listener(settings: Settings) -> Iterator[CheckMessage]:
    if not settings.needs_listener:
        return
    try:
        with run_storage_scp(settings):
            yield CheckStatus.OK, f"Port {settings.listener.port} is available."
    except ListenerBindError:
        if not _is_service_running(settings):
            raise
        yield CheckStatus.NOTE, "The running service holds the port, so C-MOVE is not tested."


def _check_pacs(pacs_settings: PacsSettings, settings: Settings) -> Iterator[CheckMessage]:
    is_destination = settings.send and bool(settings.list_source_names(pacs_settings))
    with create_pacs_client(pacs_settings, settings) as pacs_client:
        warnings = pacs_client.check_connection(is_destination=is_destination)
        yield CheckStatus.OK, f"{pacs_settings} answers."
        yield from ((CheckStatus.NOTE, warning) for warning in warnings)
        if pacs_settings.search:
            yield _check_retrieval(pacs_client, settings)


def _check_retrieval(pacs_client: PacsClient, settings: Settings) -> CheckMessage:
    day_count = settings.schedule.look_back_days
    query = StudyQuery(settings.schedule.get_local_date(get_utc_now()) - timedelta(day_count))
    photographs = (
        instance
        for study in pacs_client.find_studies(query)
        for instance in pacs_client.find_instances(study)
        if instance.sop_class in ("", *PHOTOGRAPH_SOP_CLASSES)
    )
    if (photograph := next(photographs, None)) is None:
        return CheckStatus.NOTE, f"It lists no photograph from the last {day_count} days, so retrieval is not tested."
    try:
        content = pacs_client.retrieve_instance(photograph)
    except (ListenerBindError, UnreadableError) as error:
        return CheckStatus.NOTE, f"Retrieval could not be tested. {error}"
    return CheckStatus.OK, f"Retrieved a photograph of {len(content) / 10**6:.1f} MB."


def _is_service_running(settings: Settings) -> bool:
    try:
        with open_site_exclusively(settings):
            return False
    except DatabaseLockedError:
        return True
