"""Device selection on a host that has an NVIDIA driver and no usable torch."""

import sys
from pathlib import Path

import pytest

from daemon.compute.worker_pool import MAX_CPU_WORKERS, WorkerPool
from daemon.settings.compute import ComputeSettings
from monai_bundle.backends.factory import create_backend, has_cuda
from monai_bundle.backends.openvino_cpu import OpenVinoBackend
from monai_bundle.errors import BundleError
from monai_bundle.manifest import Bundle


@pytest.fixture(params=[None, "ImportError", "OSError"], ids=["not_installed", "import_error", "os_error"])
def torch_import_error(request, monkeypatch, tmp_path):
    """Simulate the driver's device file, and a torch that is absent (None) or raises the named exception on import."""
    path_exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: path == Path("/dev/nvidiactl") or path_exists(path))
    monkeypatch.setitem(sys.modules, "torch", None)
    if request.param:
        del sys.modules["torch"]
        (tmp_path / "torch.py").write_text(f"raise {request.param}('libcudart.so: cannot open shared object file')")
        monkeypatch.syspath_prepend(tmp_path)
    return request.param


def test_has_cuda_without_usable_torch_is_false_and_logs_a_broken_installation(torch_import_error, caplog):
    assert not has_cuda()
    assert ("libcudart.so" in caplog.text) == bool(torch_import_error)


def test_backend_for_auto_device_without_usable_torch_is_openvino(torch_import_error):
    assert isinstance(create_backend(Bundle(), "auto", 1), OpenVinoBackend)


def test_backend_for_cuda_device_without_usable_torch_raises_an_error_naming_the_extra(torch_import_error):
    with pytest.raises(BundleError, match='extra "cuda"'):
        create_backend(Bundle(), "cuda")


def test_worker_pool_without_usable_torch_uses_the_cpu_worker_limit(torch_import_error, monkeypatch):
    monkeypatch.setattr("cv2.getNumberOfCPUs", lambda: 64)
    assert WorkerPool(ComputeSettings(), 100).worker_count == MAX_CPU_WORKERS
