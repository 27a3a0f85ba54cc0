"""Runs analyses in worker processes, with a bounded number of pending tasks."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import cv2

from daemon.analysis.analyzer import EncodedMaps, PhotographAnalysis
from daemon.compute import worker_process
from daemon.compute.control_image import create_control_image
from daemon.compute.gpu_pool import GpuProcessPool
from daemon.errors import FundusdError, SkippedPhotographError, UnreadableError
from daemon.ingest.decoding import EncodedImage
from daemon.settings.compute import ComputeSettings
from monai_bundle.backends.factory import count_gpus
from monai_bundle.errors import BundleError, DeviceOutOfMemoryError
from monai_bundle.manifest import resolve_bundle

# Limits on the default of `compute.workers`. With a GPU, decoding and encoding on the CPU are the bottleneck.
MAX_CPU_WORKERS = 4
MAX_WORKERS_PER_GPU = 16

type PhotographError = SkippedPhotographError | UnreadableError
"""An error that concerns one photograph, and does not stop the batch."""

log = logging.getLogger(__name__)


@dataclass
class _Task[Key]:
    key: Key
    image: EncodedImage
    future: Future[PhotographAnalysis]


def create_process_pool(process_count: int) -> Executor:
    return ProcessPoolExecutor(process_count, initializer=worker_process.initialize_worker)


class WorkerPool:
    """A context manager. The processes start with the first image, and stop when the pool is closed."""

    def __init__(
        self, compute_settings: ComputeSettings, photograph_count: int, *, maps: EncodedMaps = EncodedMaps.DEFAULT
    ) -> None:
        self.cpu_count = cv2.getNumberOfCPUs()
        uses_local_gpus = compute_settings.device != "cpu" and not compute_settings.scheduler
        self._gpu_indices = list(range(count_gpus() if uses_local_gpus else 0))
        # Much of an analysis is single-threaded, so several workers are faster than one worker with several threads.
        max_workers = MAX_WORKERS_PER_GPU * len(self._gpu_indices) or MAX_CPU_WORKERS
        self.worker_count = max(min(compute_settings.workers or min(self.cpu_count, max_workers), photograph_count), 1)
        self._scheduler_address = compute_settings.scheduler
        self._worker_config = worker_process.WorkerConfig(
            bundle_directory=compute_settings.bundle,
            bundle_version=resolve_bundle(compute_settings.bundle).version,
            device=compute_settings.device,
            thread_count=0 if self._scheduler_address else max(self.cpu_count // self.worker_count, 1),
            maps=maps,
        )
        self._executor: Executor | None = None
        self.device_error = ""
        """The message for the operator, once the pool has switched from a failing GPU to the CPU."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the queued tasks and stop the workers. A later submission starts new ones."""
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None

    def analyze_images[Key](
        self, jobs: Iterable[tuple[Key, EncodedImage]]
    ) -> Iterator[tuple[Key, PhotographAnalysis | PhotographError]]:
        """Yield results in input order. `jobs` is read about two images for each worker ahead of the results.

        Raises:
            BundleError: The bundle cannot run, or no GPU has enough free memory.
            FundusdError: The Dask cluster is unavailable, or the workers can analyse no image.
        """
        tasks: deque[_Task[Key]] = deque()
        for key, image in jobs:
            tasks.append(_Task(key, image, self._submit_image(image)))
            if len(tasks) > 2 * self.worker_count:
                yield from self._collect_results(tasks)
        while tasks:
            yield from self._collect_results(tasks)

    def _collect_results[Key](
        self, tasks: deque[_Task[Key]]
    ) -> Iterator[tuple[Key, PhotographAnalysis | PhotographError]]:
        """Yield the oldest result. After an unexpected failure, rerun each unfinished task alone."""
        while (
            isinstance(error := tasks[0].future.exception(), DeviceOutOfMemoryError)
            and error.gpu_index is not None
            and len(self._gpu_indices) > 1
        ):
            self._exclude_gpu(error.gpu_index, tasks)
        if not _is_unexpected_failure(tasks[0].future):
            task = tasks.popleft()
            yield task.key, _get_result(task.future)
            return
        # A CUDA error persists in its process, so the workers are replaced.
        self.close()
        while tasks:
            task = tasks.popleft()
            if _is_unexpected_failure(task.future) or (self._scheduler_address and task.future.exception()):
                task.future = self._rerun_image(task.image)
            yield task.key, _get_result(task.future)

    def _rerun_image(self, image: EncodedImage) -> Future[PhotographAnalysis]:
        """Analyse `image` alone. If that fails, a control image shows whether the cause is the image or the machine.

        Raises:
            FundusdError: The control image fails too, and there is no other device to use.
        """
        future = self._submit_image(image)
        if not _is_unexpected_failure(future):
            return future
        self.close()
        control_future = self._submit_image(create_control_image())
        if not _is_unexpected_failure(control_future):
            _get_result(control_future)  # Raises the errors that stop the batch.
            return future
        self.close()
        error = control_future.exception()
        cause = f"{type(error).__name__}: {error}"
        if self._worker_config.device != "auto" or not self._gpu_indices:
            raise FundusdError(
                f"The workers cannot analyse any image, so the photographs stay pending. Run `fundusd check`. {cause}"
            )
        self.device_error = f"The GPU cannot analyse any image, so the CPU was used. Check `nvidia-smi`. {cause}"
        log.warning("%s", self.device_error)
        self._gpu_indices = []
        self.worker_count = min(self.worker_count, MAX_CPU_WORKERS)
        thread_count = max(self.cpu_count // self.worker_count, 1)
        self._worker_config = replace(self._worker_config, device="cpu", thread_count=thread_count)
        return self._rerun_image(image)

    def _exclude_gpu[Key](self, gpu_index: int, tasks: Iterable[_Task[Key]]) -> None:
        """Restart without a GPU whose memory is in use, and resubmit the tasks that have no result."""
        self.close()
        self._gpu_indices.remove(gpu_index)
        log.warning("GPU %d ran out of memory. Continuing on GPUs %s.", gpu_index, self._gpu_indices)
        for task in tasks:
            if task.future.cancelled() or task.future.exception():
                task.future = self._submit_image(task.image)

    def _submit_image(self, image: EncodedImage) -> Future[PhotographAnalysis]:
        if self._executor is None:
            self._executor = self._create_executor()
        try:
            return self._executor.submit(worker_process.analyze_image, self._worker_config, image)
        except BrokenExecutor:
            self.close()
            return self._submit_image(image)

    def start_executor(self) -> None:
        """Connect to the Dask cluster, if there is one, and set `worker_count`. Otherwise the first image does so."""
        self._executor = self._executor or self._create_executor()

    def _create_executor(self) -> Executor:
        if self._gpu_indices:
            create_backend = partial(worker_process.create_gpu_backend, self._worker_config)
            return GpuProcessPool(self.worker_count, self._gpu_indices, create_backend)
        if not self._scheduler_address:
            return create_process_pool(self.worker_count)
        from daemon.compute.dask_executor import DaskExecutor

        executor = DaskExecutor(self._scheduler_address, self._worker_config)
        self.worker_count = len(executor.worker_addresses)
        return executor


def _is_unexpected_failure(future: Future[PhotographAnalysis]) -> bool:
    """Wait for `future`, and return whether it was cancelled, crashed or raised an error that names no cause."""
    return future.cancelled() or not isinstance(future.exception(), BundleError | FundusdError | None)


def _get_result(future: Future[PhotographAnalysis]) -> PhotographAnalysis | PhotographError:
    try:
        return future.result()
    except (SkippedPhotographError, UnreadableError) as error:
        return error
    except BundleError, FundusdError:
        raise
    except BrokenExecutor:
        return UnreadableError("The worker crashed or hung twice on this photograph, or ran out of memory.")
    except Exception as error:
        # One photograph must not stop the batch. The message is safe to store: a worker has no patient identifier.
        return UnreadableError(f"The analysis failed: {type(error).__name__}: {error}")
