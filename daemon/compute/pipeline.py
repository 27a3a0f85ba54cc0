"""The analysis pipeline: source images in, result files out.

Workers, which may be remote, receive only the images. Building the result files needs the DICOM header with the
patient's identity, so that stage always runs on the daemon's host.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass, field
from typing import Self

from pydicom import Dataset

from daemon.analysis.analyzer import EncodedMaps, PhotographAnalysis
from daemon.compute.worker_pool import PhotographError, WorkerPool, create_process_pool
from daemon.errors import FundusdError, SkippedPhotographError, UnreadableError
from daemon.ingest.decoding import EncodedImage
from daemon.ingest.header import get_camera_name
from daemon.results.builder import PhotographResult, build_result
from daemon.settings.compute import ComputeSettings
from daemon.settings.triage import TriageSettings
from daemon.triage.thresholds import SiteThresholds, resolve_site_thresholds
from monai_bundle.manifest import resolve_bundle
from storage.dicom.segmentation import preload_highdicom
from storage.domain.result_summary import AnalysisStatus
from storage.domain.states import SkipReason

MAX_WORKERS_FOR_INLINE_BUILD = 4
"""The calling thread can build the results of this many workers. With more, a second process pool builds them."""


@dataclass(frozen=True)
class AnalysisJob[Key]:
    key: Key
    """The caller's identifier, which is returned in the outcome. It must be picklable."""
    header: Dataset
    image: EncodedImage


@dataclass(frozen=True)
class PhotographOutcome[Key]:
    key: Key
    status: AnalysisStatus
    result: PhotographResult | None = None
    """Set if and only if `status` is ANALYSED."""
    message: str = ""
    """The reason for SKIPPED or FAILED."""
    stage_seconds: dict[str, float] = field(default_factory=dict)
    skip_reason: SkipReason = SkipReason.UNSUPPORTED
    """Meaningful only if `status` is SKIPPED."""

    @classmethod
    def from_error(cls, key: Key, error: PhotographError) -> PhotographOutcome[Key]:
        if isinstance(error, SkippedPhotographError):
            return cls(key, AnalysisStatus.SKIPPED, message=str(error), skip_reason=error.skip_reason)
        return cls(key, AnalysisStatus.FAILED, message=str(error))


class AnalysisPipeline:
    """A context manager that owns `worker_pool` and the process pool that builds results."""

    def __init__(self, worker_pool: WorkerPool, thresholds: SiteThresholds) -> None:
        self._worker_pool = worker_pool
        self._thresholds = thresholds
        self._builder_pool: Executor | None = None

    @property
    def device_error(self) -> str:
        """The reason why the CPU replaced the GPU, or an empty string."""
        return self._worker_pool.device_error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._builder_pool:
            self._builder_pool.shutdown(cancel_futures=True)
            self._builder_pool = None
        self._worker_pool.close()

    def process_jobs[Key](self, jobs: Iterable[AnalysisJob[Key]]) -> Iterator[PhotographOutcome[Key]]:
        """Yield one outcome for each job, in input order. `jobs` is read lazily, slightly ahead of the workers.

        Raises:
            BundleError: The bundle cannot run.
            FundusdError: The Dask cluster is unavailable, or a process that builds results was killed.
        """
        futures: deque[Future[PhotographOutcome[Key]]] = deque()
        try:
            for job, analysis in self._worker_pool.analyze_images(self._iterate_images(jobs)):
                # The worker count can change: it is reduced when the CPU replaces the GPU, and Dask sets its own.
                worker_count = self._worker_pool.worker_count
                if self._builder_pool is None and worker_count <= MAX_WORKERS_FOR_INLINE_BUILD:
                    yield build_outcome(job.key, job.header, analysis, self._thresholds)
                    continue
                # With a GPU, building the results is a quarter of the total work.
                builder_count = min(worker_count // 2, self._worker_pool.cpu_count)
                self._builder_pool = self._builder_pool or create_process_pool(builder_count)
                future = self._builder_pool.submit(build_outcome, job.key, job.header, analysis, self._thresholds)
                futures.append(future)
                while futures and (futures[0].done() or len(futures) > 2 * builder_count):
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        except BrokenExecutor as error:
            raise FundusdError(
                "A process that builds results was killed. The remaining photographs were not analysed."
            ) from error

    def _iterate_images[Key](self, jobs: Iterable[AnalysisJob[Key]]) -> Iterator[tuple[AnalysisJob[Key], EncodedImage]]:
        """Yield each job with its image. Load highdicom once every worker is busy, when this thread would be idle."""
        worker_count = self._worker_pool.worker_count
        for job_count, job in enumerate(jobs, 1):
            yield job, job.image
            if job_count == worker_count <= MAX_WORKERS_FOR_INLINE_BUILD:
                preload_highdicom()


def create_pipeline(
    compute_settings: ComputeSettings,
    triage_settings: TriageSettings,
    photograph_count: int,
    *,
    maps: EncodedMaps = EncodedMaps.DEFAULT,
) -> AnalysisPipeline:
    """Create a pipeline with at most `photograph_count` local workers. No process starts before the first job."""
    thresholds = resolve_site_thresholds(resolve_bundle(compute_settings.bundle), triage_settings)
    worker_pool = WorkerPool(compute_settings, photograph_count, maps=maps)
    return AnalysisPipeline(worker_pool, thresholds)


def build_outcome[Key](
    key: Key, header: Dataset, analysis: PhotographAnalysis | PhotographError, thresholds: SiteThresholds
) -> PhotographOutcome[Key]:
    """Build the result files of `analysis`. An error, from the worker or from this stage, becomes the status."""
    if not isinstance(analysis, PhotographAnalysis):
        return PhotographOutcome.from_error(key, analysis)
    start_time = time.perf_counter()
    try:
        result = build_result(header, analysis, thresholds.get_for_camera(get_camera_name(header)))
    except ImportError as error:
        raise FundusdError(f"The installation is damaged, so the photographs stay pending: {error}") from error
    except Exception as error:
        # One invalid header must not stop the batch. The error's message is omitted, because it may quote the header.
        message = f"No result can be built from its header ({type(error).__name__})."
        return PhotographOutcome.from_error(key, UnreadableError(message))
    stage_seconds = analysis.stage_seconds | {"write": time.perf_counter() - start_time}
    return PhotographOutcome(key, AnalysisStatus.ANALYSED, result, stage_seconds=stage_seconds)
