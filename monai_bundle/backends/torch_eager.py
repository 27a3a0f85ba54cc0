"""The eager torch backend. By default it runs in fp32 on the CPU, and is the reference for the other backends."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Self

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from monai_bundle.array_types import Float32Array
from monai_bundle.backends.base import Backend, BranchOutput
from monai_bundle.errors import DeviceOutOfMemoryError
from monai_bundle.manifest import Bundle
from monai_bundle.networks.backbones.densenet import DenseLayer, DenseNetEncoder
from monai_bundle.networks.classifier_encoder import ClassifierEncoder
from monai_bundle.networks.ensemble import PosteriorEnsemble

OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|_ALLOC")
"""Only torch's allocator has an exception class for this. The driver, cuBLAS and cuDNN raise a plain RuntimeError."""


class TorchBackend(nn.Module, Backend):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.bundle = bundle
        self.ensembles = nn.ModuleDict({name: PosteriorEnsemble.from_bundle(bundle, name) for name in bundle.branches})
        self.encoders = nn.ModuleDict(
            {name: ClassifierEncoder.from_bundle(bundle, name) for name in bundle.classifiers}
        )
        self.memory_format = torch.contiguous_format

    def fold_batch_norms(self) -> Self:
        """Merge each batch norm that directly follows a convolution of a branch into it, which saves a GPU kernel."""
        for module in list(self.ensembles.modules()):
            if isinstance(module, DenseLayer):
                name_pairs = [("conv1", "norm2")]
            elif isinstance(module, DenseNetEncoder):
                name_pairs = [("conv0", "norm0")]
            else:
                name_pairs = list(pairwise(dict(module.named_children()))) if isinstance(module, nn.Sequential) else []
            for convolution_name, norm_name in name_pairs:
                convolution, norm = module.get_submodule(convolution_name), module.get_submodule(norm_name)
                if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    module.set_submodule(convolution_name, fuse_conv_bn_eval(convolution, norm))
                    module.set_submodule(norm_name, nn.Identity())
        return self

    def optimize_for_device(self, device: str, dtype: torch.dtype = torch.float16) -> Self:
        """Move the weights to `device`, converted to `dtype` and to the channels-last layout."""
        self.memory_format = torch.channels_last
        with translate_oom_error():
            self.to(device, dtype, memory_format=self.memory_format)  # type: ignore[call-overload]
        return self

    @torch.inference_mode()
    def run_branch(self, branch_name: str, image: Float32Array) -> BranchOutput:
        parameter = next(self.parameters())
        with translate_oom_error():
            batch = torch.from_numpy(image).to(parameter).permute(2, 0, 1)[None]
            calibration = torch.from_numpy(self.bundle.branches[branch_name].build_calibration_table())
            outputs = self.ensembles[branch_name](
                batch.contiguous(memory_format=self.memory_format), calibration.to(parameter.device)
            )
            return BranchOutput(*(output[0].cpu().numpy() for output in outputs))

    @torch.inference_mode()
    def run_classifier(self, classifier_name: str, image: Float32Array) -> Float32Array:
        with translate_oom_error():
            batch = torch.from_numpy(image).to(next(self.parameters())).permute(2, 0, 1)[None]
            features: torch.Tensor = self.encoders[classifier_name](batch)
            return features[0].cpu().numpy()


@contextmanager
def translate_oom_error() -> Iterator[None]:
    """Convert a GPU allocation failure to DeviceOutOfMemoryError."""
    try:
        yield
    except RuntimeError as error:
        if not OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        raise DeviceOutOfMemoryError(
            'The GPU is out of memory. Stop the other processes that use it, or set compute.device to "cpu".'
        ) from error
