"""The caches and background threads that the review site's routes share."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Self

from daemon.context import SiteContext
from daemon.delivery.verdict_reports import VerdictReportWriter
from daemon.errors import NotAFundusError, UnreadableError
from daemon.review.imaging.cache import ImageCache
from daemon.review.imaging.prior_studies import PriorStudyLoader
from daemon.review.session_cache import SessionCache
from storage.domain.artifacts import ArtifactName
from storage.domain.search import AuditFilter
from storage.errors import StorageError
from storage.models.screening import Case
from storage.repositories.auth.login_sessions import MAX_SESSION_AGE
from storage.repositories.review.queue import find_entry

CONFIRMATION_LIFETIME = timedelta(minutes=10)
"""How long the result of an account change, which may contain a new API token, survives a reload."""


class ReviewContext:
    """Entering the context starts the verdict report writer. Leaving it stops all background work."""

    def __init__(self, site: SiteContext) -> None:
        self.site = site
        self.settings = site.settings
        self.store = site.store
        self.claim_duration = timedelta(minutes=site.settings.review.claim_minutes)
        self.image_cache = ImageCache(site.archive)
        self.prior_studies = PriorStudyLoader(site)
        self.report_writer = VerdictReportWriter(site)
        self.search_terms = SessionCache[str](MAX_SESSION_AGE)
        self.audit_filters = SessionCache[AuditFilter](MAX_SESSION_AGE)
        self.confirmations = SessionCache[str](CONFIRMATION_LIFETIME)
        self._prefetch_executor = ThreadPoolExecutor(1, "case-prefetch")

    def __enter__(self) -> Self:
        self.report_writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._prefetch_executor.shutdown(cancel_futures=True)
        self.prior_studies.close()
        self.report_writer.stop()

    def list_viewable_photograph_ids(self, case: Case) -> list[int]:
        """Return the photographs that the viewer can display. Call this outside a write transaction: it decodes."""
        photograph_ids = []
        for photograph in case.accepted_photographs:
            if source := photograph.current_files.get(ArtifactName.SOURCE):
                with suppress(UnreadableError, NotAFundusError, StorageError):
                    self.image_cache.get_photograph(source)
                    photograph_ids.append(photograph.id)
        return photograph_ids

    def prefetch_cases(self, case_ids: Iterable[int]) -> None:
        """Warm the caches in the background. An error is not reported here: it recurs when the case is opened."""
        for case_id in case_ids:
            self._prefetch_executor.submit(self._prefetch_case, case_id)

    def _prefetch_case(self, case_id: int) -> None:
        with self.store.begin_read() as unit:
            entry = find_entry(unit, case_id)
            files = [photograph.current_files for photograph in entry.case.accepted_photographs] if entry else []
        self.prior_studies.load_async(case_id)
        self.image_cache.prefetch_images(files)
