"""An executor on a Dask cluster, restricted to the workers that have the daemon's bundle version."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, override

from daemon.compute.worker_process import WorkerConfig, has_bundle
from daemon.errors import FundusdError, UnreadableError

try:
    from distributed import Client, KilledWorker
    from distributed.client import FutureCancelledError
except ImportError as error:
    raise FundusdError("compute.scheduler is set, but Dask is not installed. Install the `dask` extra.") from error

CONNECT_TIMEOUT_SECONDS = 10
TASK_TIMEOUT_SECONDS = 600
"""The limit for one photograph, including its wait for a worker."""

log = logging.getLogger(__name__)


class DaskExecutor(Executor):
    """Each task is awaited on a thread, because the futures of `Client.get_executor` have no per-task timeout."""

    def __init__(self, scheduler_address: str, worker_config: WorkerConfig) -> None:
        """Connect to the scheduler and select its workers.

        Raises:
            FundusdError: The scheduler is unreachable, or no worker has `worker_config.bundle_version`.
        """
        self._scheduler_address = scheduler_address
        try:
            self._client = Client(scheduler_address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, TypeError) as error:
            raise FundusdError(f"The Dask scheduler at {scheduler_address} cannot be reached: {error}") from error
        bundle_version = worker_config.bundle_version
        responses = self._client.run(has_bundle, worker_config, on_error="return")
        self.worker_addresses = [address for address, response in responses.items() if response is True]
        for address in responses.keys() - self.worker_addresses:
            log.warning("Dask worker %s is refused: it does not have bundle %s.", address, bundle_version)
        if not self.worker_addresses:
            self._client.close()
            raise FundusdError(f"No worker of the Dask scheduler at {scheduler_address} has bundle {bundle_version}.")
        self._thread_pool = ThreadPoolExecutor(2 * len(self.worker_addresses) + 1)

    @override
    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return self._thread_pool.submit(self._run_task, function, *arguments, **keywords)

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._client.close()
        self._thread_pool.shutdown(wait, cancel_futures=cancel_futures)

    def _run_task[T](self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Run one task to completion. The scheduler reassigns the task of a worker that dies.

        Raises:
            UnreadableError: Several workers died on this task.
            FundusdError: The cluster is lost or timed out, which must not mark the photograph as failed.
        """
        unavailable_message = (
            f"The Dask cluster at {self._scheduler_address} stopped responding. "
            "The remaining photographs stay pending until the next run."
        )
        if self._client.status != "running":
            raise FundusdError(unavailable_message)
        try:
            task = self._client.submit(function, *arguments, pure=False, workers=self.worker_addresses, **keywords)
            result: T = task.result(TASK_TIMEOUT_SECONDS)
        except KilledWorker as error:
            raise UnreadableError("Several workers crashed on this photograph.") from error
        except (OSError, FutureCancelledError) as error:
            raise FundusdError(unavailable_message) from error
        return result
