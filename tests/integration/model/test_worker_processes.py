"""The worker pool with real local processes and a real Dask cluster."""

import multiprocessing
import signal
import subprocess
import sys

import pytest
from distributed import Client

from daemon.analysis.analyzer import PhotographAnalysis
from daemon.compute import worker_process
from daemon.compute.worker_pool import WorkerPool
from daemon.errors import FundusdError, UnreadableError
from daemon.settings.compute import ComputeSettings
from tests.support.gpu import create_backend_with_first_gpu_full
from tests.support.kills import CrashOnUnpickle
from tests.support.orthanc import find_free_port
from tests.support.site import BIN_DIRECTORY


def test_worker_pool_after_crash_fails_only_causing_photograph(quick_bundle, small_jpegs):
    jobs = enumerate([small_jpegs["R"], CrashOnUnpickle(), small_jpegs["L"]])
    with WorkerPool(ComputeSettings(bundle=quick_bundle, workers=1), 3) as pool:
        result_types = {key: type(result) for key, result in pool.analyze_images(jobs)}
    assert result_types == {0: PhotographAnalysis, 1: UnreadableError, 2: PhotographAnalysis}


def test_worker_pool_with_gpu_servers_that_fill_or_die_matches_local_results(quick_bundle, small_jpegs, monkeypatch):
    jobs = list(enumerate([small_jpegs["R"]]))
    settings = ComputeSettings(bundle=quick_bundle, workers=1)
    with WorkerPool(settings, 1) as pool:
        ((_, expected),) = pool.analyze_images(jobs)
    other_processes = set(multiprocessing.active_children())
    monkeypatch.setattr("daemon.compute.worker_pool.count_gpus", lambda: 2)
    monkeypatch.setattr(worker_process, "create_gpu_backend", create_backend_with_first_gpu_full)

    with WorkerPool(settings, 1) as pool:
        ((_, on_second_gpu),) = pool.analyze_images(jobs)
        (server,) = (process for process in set(multiprocessing.active_children()) - other_processes if process.daemon)
        server.kill()
        ((_, after_restart),) = pool.analyze_images(jobs)

    for analysis in (on_second_gpu, after_restart):
        assert (analysis.findings, analysis.mask_frames) == (expected.findings, expected.mask_frames)
    assert pool.device_error == ""
    assert set(multiprocessing.active_children()) == other_processes


def test_worker_process_past_timeout_is_terminated():
    script = """
import signal
from daemon.compute import worker_process
worker_process._load_analyzer = lambda config: signal.pause()
worker_process.analyze_image(worker_process.WorkerConfig(None, "", "cpu", 1, timeout_seconds=1), b"")
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == -signal.SIGALRM


def test_worker_process_on_cpu_imports_neither_torch_nor_telemetry():
    script = """
import sys, daemon.compute.worker_process, monai_bundle.backends.openvino_cpu
print(*filter(sys.modules.get, sys.modules))
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "openvino" in modules
    assert [name for name in modules if name.startswith(("torch", "openvino_telemetry"))] == []


@pytest.fixture
def dask_cluster(tmp_path, quick_bundle, request):
    """Start a scheduler and three workers. The first two have a `bundle` in their working directory."""
    scheduler_address = f"tcp://127.0.0.1:{find_free_port()}"

    def start_dask_process(working_directory, *arguments):
        working_directory.mkdir()
        command = [BIN_DIRECTORY / "dask", *arguments, "--no-dashboard"]
        process = subprocess.Popen(command, cwd=working_directory, stderr=subprocess.DEVNULL)
        request.addfinalizer(lambda: (process.kill(), process.wait()))
        return process

    scheduler_options = ("--host", scheduler_address, "--dashboard-address", "127.0.0.1:0")
    start_dask_process(tmp_path / "scheduler", "scheduler", *scheduler_options)
    worker_options = ("--no-nanny", "--nthreads", "1", "--host", "127.0.0.1")
    worker_processes = [
        start_dask_process(tmp_path / name, "worker", scheduler_address, *worker_options)
        for name in ("first", "second", "without_bundle")
    ]
    for directory in (tmp_path, tmp_path / "first", tmp_path / "second"):
        (directory / "bundle").symlink_to(quick_bundle)
    with Client(scheduler_address, timeout=120) as client:
        client.wait_for_workers(3, timeout=120)
    return scheduler_address, worker_processes


def test_worker_pool_on_dask_with_killed_worker_matches_local_results(
    dask_cluster, small_jpegs, tmp_path, monkeypatch, caplog
):
    scheduler_address, worker_processes = dask_cluster
    monkeypatch.chdir(tmp_path)
    jobs = list(enumerate([*small_jpegs.values()] * 4))
    with WorkerPool(ComputeSettings(bundle="bundle", workers=1), 2) as pool:
        local_results = [(analysis.findings, analysis.mask_frames) for _, analysis in pool.analyze_images(jobs[:2])]

    dask_settings = ComputeSettings(bundle="bundle", scheduler=scheduler_address)
    dask_results = []
    with WorkerPool(dask_settings, len(jobs)) as pool:
        for _, analysis in pool.analyze_images(jobs):
            worker_processes[0].kill()
            dask_results.append((analysis.findings, analysis.mask_frames))

    assert dask_results == local_results * 4
    assert caplog.text.count("is refused") == 1
    worker_processes[1].kill()
    with pytest.raises(FundusdError, match="No worker"), WorkerPool(dask_settings, 1) as pool:
        list(pool.analyze_images(jobs))
