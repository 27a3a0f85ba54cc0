"""Selects the fastest backend for this host. Each runtime is imported only when it is selected."""

import logging
from importlib.util import find_spec
from pathlib import Path

from monai_bundle.backends.base import Backend, Device
from monai_bundle.errors import BundleError
from monai_bundle.manifest import Bundle

GPU_DEVICE_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
"""Created by the NVIDIA driver and by WSL."""

log = logging.getLogger(__name__)


def has_cuda() -> bool:
    """Return whether torch can use an NVIDIA GPU. A host may have the driver without the optional torch package."""
    # Importing torch takes seconds, so check for the driver first.
    if not any(path.exists() for path in GPU_DEVICE_FILES) or not find_spec("torch"):
        return False
    try:
        import torch
    except (ImportError, OSError) as error:  # OSError: one of its shared libraries cannot be loaded.
        log.warning('The GPU is not used, because torch cannot be imported: %s. Reinstall the extra "cuda".', error)
        return False
    return torch.cuda.is_available()


def count_gpus() -> int:
    """Return the number of usable GPUs, which CUDA_VISIBLE_DEVICES can limit."""
    if not has_cuda():
        return 0
    import torch

    return torch.cuda.device_count()


def create_backend(
    bundle: Bundle, device: Device = "auto", thread_count: int = 0, gpu_index: int | None = None
) -> Backend:
    """Create the CUDA backend if `device` allows it and a GPU is available, and otherwise the OpenVINO backend.

    Args:
        thread_count: The maximum number of inference threads on the CPU. 0 uses every core.
        gpu_index: The GPU to use, instead of the current one.

    Raises:
        BundleError: `device` is "cuda" and no GPU is available, or the weights are damaged.
    """
    if device != "cpu" and has_cuda():
        from monai_bundle.backends.cuda_graph import CudaGraphBackend

        return CudaGraphBackend(bundle, gpu_index)
    if device == "cuda":
        raise BundleError(
            'compute.device is "cuda", but no GPU is available. '
            'Check `nvidia-smi` and install the extra "cuda", or set the device to "auto".'
        )
    from monai_bundle.backends.openvino_cpu import OpenVinoBackend

    return OpenVinoBackend(bundle, thread_count)
