"""Lets several processes use one backend. Arrays pass through shared memory, and a pipe carries their layout.

This module does not import torch, so a process that only submits images needs neither it nor a CUDA context.
"""

import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

import numpy as np

from monai_bundle.array_types import Float32Array
from monai_bundle.backends.base import Backend, BranchOutput, InferenceRequest
from monai_bundle.errors import BundleError

SHARED_MEMORY_DIRECTORY = "/dev/shm"
BUFFER_BYTES = 2**30
"""The address space for one client's arrays. Only the pages that are written take memory."""


class _ArrayLayout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: str


class BackendClient(Backend):
    """Runs each model in the process that calls `serve_backend` with the other end of `connection`.

    If that process has ended, each call raises EOFError or OSError.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # A container's /dev/shm may have only 64 MB. The file has no name, so SIGKILL leaves nothing behind.
        has_space = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free >= BUFFER_BYTES
        with tempfile.TemporaryFile(dir=SHARED_MEMORY_DIRECTORY if has_space else None) as file:
            file.truncate(BUFFER_BYTES)
            self._buffer = mmap.mmap(file.fileno(), BUFFER_BYTES)
            send_handle(connection, file.fileno(), None)

    def run_branch(self, branch_name: str, image: Float32Array) -> BranchOutput:
        return BranchOutput(*self._run_model(branch_name, image, is_classifier=False))

    def run_classifier(self, classifier_name: str, image: Float32Array) -> Float32Array:
        return self._run_model(classifier_name, image, is_classifier=True)[0]

    def _run_model(self, model_name: str, image: Float32Array, *, is_classifier: bool) -> list[np.ndarray]:
        self._connection.send((model_name, is_classifier, *_write_arrays(self._buffer, [image])))
        response = self._connection.recv()
        if isinstance(response, Exception):
            raise response
        return [_view_array(self._buffer, layout).copy() for layout in response]


def serve_backend(create_backend: Callable[[], Backend], connections: Iterable[Connection]) -> None:
    """Answer a BackendClient on each connection until all are closed. The requests that wait together form a batch."""
    get_backend = cache(create_backend)
    buffers: dict[Connection, mmap.mmap | None] = dict.fromkeys(connections)
    with suppress(Exception):
        get_backend()  # It loads while the clients start. An error recurs with the first batch, which reports it.
    while buffers:
        batch = {}
        for connection in wait(buffers):
            assert isinstance(connection, Connection)
            try:
                if (buffer := buffers[connection]) is None:
                    with open(recv_handle(connection), "r+b") as file:
                        buffers[connection] = mmap.mmap(file.fileno(), BUFFER_BYTES)
                else:
                    model_name, is_classifier, layout = connection.recv()
                    batch[connection, buffer] = InferenceRequest(model_name, is_classifier, _view_array(buffer, layout))
            except EOFError, OSError:
                del buffers[connection]
        responses = _run_batch(get_backend, list(batch.values())) if batch else []
        for (connection, buffer), outputs in zip(batch, responses, strict=True):
            with suppress(OSError):  # The next `wait` finds that the client has ended.
                connection.send(outputs if isinstance(outputs, Exception) else _write_arrays(buffer, outputs))


def _run_batch(
    get_backend: Callable[[], Backend], requests: Sequence[InferenceRequest]
) -> Sequence[Sequence[np.ndarray] | Exception]:
    try:
        return get_backend().run_batch(requests)
    except BundleError as error:
        return [error] * len(requests)
    except Exception as error:
        # Unpickling one of torch's exceptions would import torch in the client.
        return [RuntimeError(f"{type(error).__name__}: {error}")] * len(requests)


def _view_array(buffer: mmap.mmap, layout: _ArrayLayout) -> np.ndarray:
    return np.ndarray(layout.shape, layout.dtype, buffer, layout.offset)


def _write_arrays(buffer: mmap.mmap, arrays: Iterable[np.ndarray]) -> list[_ArrayLayout]:
    layouts = []
    offset = 0
    for array in arrays:
        layouts.append(_ArrayLayout(offset, array.shape, array.dtype.str))
        _view_array(buffer, layouts[-1])[...] = array
        offset += math.ceil(array.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    return layouts
