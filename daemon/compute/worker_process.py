"""The functions that run in a worker process. Dask workers import them by this module's name."""

import atexit
import gc
import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from functools import cache
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import cv2

from daemon.analysis.analyzer import EncodedMaps, PhotographAnalysis, PhotographAnalyzer
from daemon.ingest.decoding import EncodedImage
from daemon.logging_config import configure_logging
from monai_bundle.backends.base import Backend, Device
from monai_bundle.backends.factory import create_backend
from monai_bundle.backends.shared import BackendClient
from monai_bundle.errors import BundleError, DeviceOutOfMemoryError
from monai_bundle.manifest import Bundle, resolve_bundle
from monai_bundle.runtime.allocator import release_freed_memory, retain_freed_memory

PHOTOGRAPHS_PER_MEMORY_RELEASE = 4
"""Releasing the free heap bounds its fragmentation, and costs the next photograph 80 ms of page faults."""

_photograph_numbers = count(1)
_ANALYSIS_LOCK = threading.Lock()
"""A Dask worker may have several threads, and a backend has buffers for only one photograph."""


@dataclass(frozen=True)
class WorkerConfig:
    bundle_directory: Path | None
    """None selects the bundle that is installed with the worker."""
    bundle_version: str
    """The version that the worker's bundle must have."""
    device: Device
    thread_count: int
    """0 uses every core."""
    maps: EncodedMaps = EncodedMaps.DEFAULT
    timeout_seconds: int = 240
    """The limit for one photograph."""


class GpuServerLink(NamedTuple):
    gpu_index: int
    connection: Connection


_gpu_server: GpuServerLink | None = None


def initialize_child_process() -> None:
    """Configure a new local process."""
    # The daemon stops its children itself, also when SIGINT is sent to the whole process group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_logging()
    # Skip the final garbage collection, which only delays the exit.
    atexit.register(gc.freeze)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def initialize_worker(gpu_server: GpuServerLink | None = None) -> None:
    """Configure a new worker. With `gpu_server`, it runs no network itself."""
    global _gpu_server
    _gpu_server = gpu_server
    initialize_child_process()
    # The review site and the GPU servers have priority over a worker.
    os.nice(10)
    configure_allocator()


def configure_allocator() -> None:
    # These limits cover one photograph's maps. Retaining the models' buffers too takes a worker above 2 GB.
    retain_freed_memory(max_block_bytes=32 * 2**20, max_total_bytes=192 * 2**20)


def create_gpu_backend(config: WorkerConfig, gpu_index: int) -> Backend:
    return create_backend(_open_bundle(config), "cuda", gpu_index=gpu_index)


def analyze_image(config: WorkerConfig, image: EncodedImage) -> PhotographAnalysis:
    """Analyse one image. The process is terminated if that exceeds `config.timeout_seconds`."""
    with _ANALYSIS_LOCK:
        # SIGALRM terminates the process even inside a native decoder, and the pool handles it like any other crash.
        signal.alarm(config.timeout_seconds)
        try:
            return _load_analyzer(config).analyze_image(image, config.maps)
        except DeviceOutOfMemoryError as error:
            error.gpu_index = _gpu_server.gpu_index if _gpu_server else None
            raise
        finally:
            signal.alarm(0)
            if next(_photograph_numbers) % PHOTOGRAPHS_PER_MEMORY_RELEASE == 0:
                release_freed_memory()


def has_bundle(config: WorkerConfig) -> bool:
    """Return whether this worker can read a bundle with `config.bundle_version`."""
    try:
        return resolve_bundle(config.bundle_directory).version == config.bundle_version
    except BundleError:
        return False


@cache
def _load_analyzer(config: WorkerConfig) -> PhotographAnalyzer:
    cv2.setNumThreads(config.thread_count or -1)
    bundle = _open_bundle(config)
    if _gpu_server:
        return PhotographAnalyzer.from_backend(bundle, _connect_to_server(_gpu_server.connection))
    return PhotographAnalyzer.from_bundle(bundle, config.device, config.thread_count)


_connect_to_server = cache(BackendClient)
"""A connection has one client, even if loading the analyser fails and is repeated."""


def _open_bundle(config: WorkerConfig) -> Bundle:
    bundle = resolve_bundle(config.bundle_directory)
    if bundle.version != config.bundle_version:
        raise BundleError(f"A worker has bundle {bundle.version}, but the batch began with {config.bundle_version}.")
    return bundle


def _exit_with_parent() -> None:
    """Block until the parent process ends, then exit, so that SIGKILL to the daemon leaves no orphaned worker."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
