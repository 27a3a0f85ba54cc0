"""The CUDA backend: fp16, with each forward pass captured once as a CUDA graph and then replayed."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_bundle.array_types import Float32Array
from monai_bundle.backends.base import Backend, BranchOutput, InferenceRequest
from monai_bundle.backends.torch_eager import TorchBackend, translate_oom_error
from monai_bundle.manifest import Bundle

MAX_CAPTURED_GRAPHS = 24

type ForwardPass = Callable[[Tensor], Sequence[Tensor]]


class CapturedGraph(NamedTuple):
    """A graph and the static tensors that it reads and writes, which must stay allocated while it exists."""

    graph: torch.cuda.CUDAGraph
    image: Tensor
    forward_pass: ForwardPass
    """It holds the calibration table."""
    outputs: list[Tensor]


class CudaGraphBackend(Backend):
    def __init__(self, bundle: Bundle, gpu_index: int | None = None) -> None:
        """Load the bundle on the current GPU, or make `gpu_index` the current one."""
        if gpu_index is not None:
            with translate_oom_error():
                torch.cuda.set_device(gpu_index)
        # The host only copies tensors, and waking more threads for a copy takes as long as the forward passes.
        torch.set_num_threads(1)
        self._eager_backend = TorchBackend(bundle).fold_batch_norms().optimize_for_device("cuda")
        # Graphs run one at a time and their outputs are copied immediately, so they can share one memory pool.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._get_graph = lru_cache(MAX_CAPTURED_GRAPHS)(self._capture_graph)

    def run_branch(self, branch_name: str, image: Float32Array) -> BranchOutput:
        return BranchOutput(*self.run_batch([InferenceRequest(branch_name, False, image)])[0])

    def run_classifier(self, classifier_name: str, image: Float32Array) -> Float32Array:
        return self.run_batch([InferenceRequest(classifier_name, True, image)])[0][0]

    @torch.inference_mode()
    def run_batch(self, requests: Sequence[InferenceRequest]) -> list[Sequence[np.ndarray]]:
        """Enqueue every request before waiting once, so that the host stages an image while the GPU runs another.

        Images are not stacked: cuDNN selects kernels by batch size, so a result would depend on the other requests.
        """
        with translate_oom_error(), torch.cuda.stream(self._stream):
            host_outputs = [self._enqueue_request(request) for request in requests]
            # Every other form of synchronisation busy-waits, on a core that a worker needs.
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return [[output.numpy() for output in outputs] for outputs in host_outputs]

    def _create_branch_pass(self, branch_name: str) -> ForwardPass:
        calibration = torch.from_numpy(self._eager_backend.bundle.branches[branch_name].build_calibration_table())
        return partial(self._eager_backend.ensembles[branch_name], calibration=calibration.cuda(), dense=True)

    def _create_classifier_pass(self, classifier_name: str) -> ForwardPass:
        return lambda batch: [self._eager_backend.encoders[classifier_name](batch)]

    def _enqueue_request(self, request: InferenceRequest) -> list[Tensor]:
        """Return host tensors that hold the outputs once the stream has been synchronised."""
        create_pass = self._create_classifier_pass if request.is_classifier else self._create_branch_pass
        captured = self._get_graph(create_pass, request.model_name, request.image.shape)
        captured.image.copy_(torch.from_numpy(request.image).pin_memory(), non_blocking=True)
        captured.graph.replay()
        return [output[0].to("cpu", non_blocking=True) for output in captured.outputs]

    def _capture_graph(
        self, create_pass: Callable[[str], ForwardPass], name: str, image_shape: tuple[int, ...]
    ) -> CapturedGraph:
        image = torch.zeros(image_shape, device="cuda")
        graph = torch.cuda.CUDAGraph()
        forward_pass = create_pass(name)

        def run_forward_pass() -> list[Tensor]:
            return [output.contiguous() for output in forward_pass(image[None].half().permute(0, 3, 1, 2))]

        run_forward_pass()  # Warm-up: cuDNN cannot select its kernels during capture.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            outputs = run_forward_pass()
        return CapturedGraph(graph, image, forward_pass, outputs)
