from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from daemon.compute import worker_process
from daemon.compute.worker_pool import WorkerPool
from daemon.errors import FundusdError, UnreadableError
from daemon.settings.compute import ComputeSettings
from monai_bundle.errors import DeviceOutOfMemoryError


@pytest.mark.parametrize(("full_gpus", "result_count"), [({0, 2}, 40), ({0, 1, 2}, 3)])
def test_worker_pool_out_of_gpu_memory_uses_other_gpus_and_fails_no_photograph(monkeypatch, full_gpus, result_count):
    gpus_by_pool = []

    def create_gpu_pool(worker_count, gpu_indices, _create_backend):
        gpus_by_pool.append(list(gpu_indices))
        return ThreadPoolExecutor(worker_count)

    def analyze_image(config, image):
        gpu_index = gpus_by_pool[-1][image % len(gpus_by_pool[-1])]
        if gpu_index in full_gpus and image >= 3:
            error = DeviceOutOfMemoryError("out of memory")
            error.gpu_index = gpu_index
            raise error
        return image

    monkeypatch.setattr(worker_process, "analyze_image", analyze_image)
    monkeypatch.setattr("daemon.compute.worker_pool.GpuProcessPool", create_gpu_pool)
    monkeypatch.setattr("daemon.compute.worker_pool.count_gpus", lambda: 3)
    expectation = nullcontext() if result_count == 40 else pytest.raises(DeviceOutOfMemoryError)
    results = []
    with WorkerPool(ComputeSettings(workers=8), 40) as pool, expectation:
        for result in pool.analyze_images((index, index) for index in range(40)):
            results.append(result)
    assert results == [(index, index) for index in range(result_count)]
    assert gpus_by_pool == [[0, 1, 2], [1, 2], [1]]


def analyze_with_fault(monkeypatch, has_fault, device="auto", *, has_cuda=False):
    """Analyse the images 0 to 5. `has_fault(device, image, pool_count)` decides whether an analysis raises."""
    executors = []

    def analyze_image(config, image):
        if has_fault(config.device, image, len(executors)):
            raise RuntimeError("CUDA error: unspecified launch failure")
        return image

    def create_executor(_pool):
        executors.append(ThreadPoolExecutor(1))
        return executors[-1]

    monkeypatch.setattr(worker_process, "analyze_image", analyze_image)
    monkeypatch.setattr(WorkerPool, "_create_executor", create_executor)
    monkeypatch.setattr("daemon.compute.worker_pool.count_gpus", lambda: int(has_cuda))
    with WorkerPool(ComputeSettings(workers=2, device=device), 6) as pool:
        return [result for _, result in pool.analyze_images((index, index) for index in range(6))], pool.device_error


@pytest.mark.parametrize(("device", "has_cuda"), [("auto", False), ("cuda", True)])
def test_worker_pool_every_image_fails_raises_and_fails_no_photograph(monkeypatch, device, has_cuda):
    with pytest.raises(FundusdError, match=r"cannot analyse any image.*CUDA error"):
        analyze_with_fault(monkeypatch, lambda *_: True, device, has_cuda=has_cuda)


def test_worker_pool_broken_gpu_continues_on_cpu_and_reports_it(monkeypatch):
    results, device_error = analyze_with_fault(monkeypatch, lambda device, *_: device != "cpu", has_cuda=True)

    assert results == list(range(6))
    assert "the CPU was used" in device_error


def test_worker_pool_error_persists_in_process_restarts_workers(monkeypatch):
    assert analyze_with_fault(monkeypatch, lambda _, __, pool_count: pool_count == 1) == (list(range(6)), "")


def test_worker_pool_error_on_one_image_fails_only_that_image(monkeypatch):
    results, _ = analyze_with_fault(monkeypatch, lambda _, image, __: image == 2)

    assert isinstance(results.pop(2), UnreadableError)
    assert results == [0, 1, 3, 4, 5]
