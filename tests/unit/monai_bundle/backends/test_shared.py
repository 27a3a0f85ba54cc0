import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import wait

import numpy as np
import pytest

from monai_bundle.backends import shared
from monai_bundle.backends.base import Backend, BranchOutput
from monai_bundle.backends.shared import BackendClient, serve_backend
from monai_bundle.errors import DeviceOutOfMemoryError


class ArithmeticBackend(Backend):
    def __init__(self):
        self.batch_sizes = []

    def run_batch(self, requests):
        self.batch_sizes.append(len(requests))
        return super().run_batch(requests)

    def run_branch(self, branch_name, image):
        if branch_name == "invalid":
            raise KeyError(branch_name)
        levels = image.transpose(2, 0, 1).astype(np.uint8)
        return BranchOutput(levels, levels + 1, levels + 2, image.mean((0, 1)))

    def run_classifier(self, classifier_name, image):
        return image.sum((0, 1))


@contextmanager
def run_server(create_backend, client_count):
    client_ends, server_ends = zip(*(multiprocessing.Pipe() for _ in range(client_count)), strict=True)
    server = threading.Thread(target=serve_backend, args=(create_backend, server_ends), daemon=True)
    server.start()
    try:
        yield [BackendClient(connection) for connection in client_ends]
    finally:
        for connection in client_ends:
            connection.close()
        server.join()


def test_backend_client_among_concurrent_clients_gets_the_outputs_of_its_own_images():
    def check_client(seed, client):
        rng = np.random.default_rng(seed)
        images = [rng.uniform(0, 200, (*rng.integers(1, 90, 2), 3)).astype(np.float32) for _ in range(10)]
        outputs = [(client.run_branch("disc", image), client.run_classifier("disc", image)) for image in images]
        backend = ArithmeticBackend()
        for image, output in zip(images, outputs, strict=True):
            np.testing.assert_equal(output, (backend.run_branch("disc", image), backend.run_classifier("disc", image)))

    with run_server(ArithmeticBackend, 4) as clients, ThreadPoolExecutor(4) as executor:
        list(executor.map(check_client, range(4), clients))


def test_serve_backend_with_waiting_requests_runs_them_as_one_batch(monkeypatch):
    backend = ArithmeticBackend()
    image = np.ones((2, 2, 3), np.float32)
    are_clients_connected = threading.Event()

    def wait_for_every_client(connections):
        ready_connections = wait(connections)
        if not are_clients_connected.is_set():
            return ready_connections
        return [wait([connection], timeout=120)[0] for connection in connections]

    monkeypatch.setattr(shared, "wait", wait_for_every_client)
    with run_server(lambda: backend, 3) as clients, ThreadPoolExecutor(3) as executor:
        are_clients_connected.set()
        list(executor.map(lambda client: client.run_classifier("a", image), clients))

    assert backend.batch_sizes == [3]


def test_backend_client_after_model_error_raises_it_and_can_continue():
    image = np.ones((2, 2, 3), np.float32)
    with run_server(ArithmeticBackend, 1) as (client,):
        with pytest.raises(RuntimeError, match="KeyError: 'invalid'"):
            client.run_branch("invalid", image)
        assert client.run_classifier("a", image).tolist() == [4, 4, 4]


def test_backend_client_with_backend_that_cannot_load_raises_its_bundle_error():
    def create_backend():
        raise DeviceOutOfMemoryError("out of memory")

    with run_server(create_backend, 1) as (client,), pytest.raises(DeviceOutOfMemoryError):
        client.run_classifier("a", np.ones((2, 2, 3), np.float32))
