"""A process pool whose workers run their networks in one server process for each GPU."""

import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from typing import override

from daemon.compute import worker_process
from daemon.compute.worker_process import GpuServerLink
from monai_bundle.backends.base import Backend
from monai_bundle.backends.shared import serve_backend

SERVER_EXIT_TIMEOUT_SECONDS = 10


class GpuProcessPool(ProcessPoolExecutor):
    """The workers are divided evenly among the servers. After any process dies, the whole pool must be replaced."""

    def __init__(self, worker_count: int, gpu_indices: Sequence[int], create_backend: Callable[[int], Backend]) -> None:
        """Start a server for each of `gpu_indices` that gets a worker.

        Args:
            create_backend: Takes a GPU index. It is pickled, and called in the server.
        """
        context = multiprocessing.get_context()
        self._links: list[GpuServerLink] = []
        server_connections = defaultdict(list)
        for gpu_index in islice(cycle(gpu_indices), worker_count):
            worker_connection, server_connection = context.Pipe()
            self._links.append(GpuServerLink(gpu_index, worker_connection))
            server_connections[gpu_index].append(server_connection)
        self._servers = []
        for gpu_index, connections in server_connections.items():
            server = context.Process(target=_run_server, args=(partial(create_backend, gpu_index), connections))
            server.daemon = True
            server.start()
            self._servers.append(server)
            # A worker sees that its server has died only if no other process holds the server's end.
            for connection in connections:
                connection.close()
        super().__init__(worker_count, context, _initialize_worker, (self._links, context.Value("i", 0)))

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        # A server has no state to save, and may be blocked in the driver.
        for server in self._servers:
            server.kill()
            server.join(SERVER_EXIT_TIMEOUT_SECONDS)
        for link in self._links:
            link.connection.close()


def _run_server(create_backend: Callable[[], Backend], connections: Sequence[Connection]) -> None:
    worker_process.initialize_child_process()
    serve_backend(create_backend, connections)


def _initialize_worker(links: Sequence[GpuServerLink], started_count: Synchronized[int]) -> None:
    with started_count.get_lock():
        link = links[started_count.value]
        started_count.value += 1
    worker_process.initialize_worker(link)
