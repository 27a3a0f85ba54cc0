"""Stands in for a GPU server's backend. A spawned process imports this module by name."""

from monai_bundle.backends.factory import create_backend
from monai_bundle.errors import DeviceOutOfMemoryError
from monai_bundle.manifest import resolve_bundle


def create_backend_with_first_gpu_full(config, gpu_index):
    if gpu_index == 0:
        raise DeviceOutOfMemoryError("out of memory")
    return create_backend(resolve_bundle(config.bundle_directory), "cpu", config.thread_count)
