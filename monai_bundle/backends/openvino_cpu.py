"""The OpenVINO backend for CPUs. This module does not import torch."""

import hashlib
import io
import platform
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
from safetensors.numpy import load_file

from monai_bundle.array_types import Float32Array, Uint8Map
from monai_bundle.backends import openvino_graph
from monai_bundle.backends.base import Backend, BranchOutput
from monai_bundle.backends.model_cache import read_cached_model, write_cached_model
from monai_bundle.backends.openvino_graph import CALIBRATION_KEY, GraphSource, build_graph, openvino
from monai_bundle.manifest import Bundle

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
MAX_COMPILED_MODELS = 18
"""Enough for four classifiers, and for every padded input shape that landscape photographs give the branches."""
MAX_SMALL_MODEL_SIDE = 512
SMALL_MODEL_PROPERTIES = {"SNIPPETS_MODE": "DISABLE"}
"""Generating fused kernels doubles the time to load a model, and speeds up only inputs that exceed the CPU cache."""
_BACKEND_SOURCE_CODE = Path(__file__).read_bytes() + Path(openvino_graph.__file__).read_bytes()


class OpenVinoBackend(Backend):
    def __init__(self, bundle: Bundle, thread_count: int, *, use_int8: bool = IS_X86) -> None:
        """Read the bundle's files. Each model is compiled, or read from the disk cache, for each shape on first use.

        Args:
            thread_count: The maximum number of inference threads. 0 uses every core.
            use_int8: Quantise the convolutions for which the bundle has activation ranges. It is faster only on x86.
        """
        core = openvino.Core()
        properties = {
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": 1,
            # Several workers share the cores, and each would pin its threads to the first ones.
            "ENABLE_CPU_PINNING": False,
            # The default is bf16 or fp16 where the CPU supports it, which loses logit precision.
            "INFERENCE_PRECISION_HINT": openvino.Type.f32,
            # By default, 5 MB of kernels are cached for every count of sampled positions.
            "CPU_RUNTIME_CACHE_CAPACITY": 400,
        }
        core.set_property("CPU", properties)
        self._branches = {name: _read_branch(bundle, name) for name in bundle.branches}
        self._classifiers = {name: _read_classifier(bundle, name) for name in bundle.classifiers}
        self._get_model = lru_cache(MAX_COMPILED_MODELS)(partial(_load_model, core, bundle, use_int8=use_int8))
        self._last_used_models: dict[GraphSource, openvino.CompiledModel] = {}
        self._compile_executor = ThreadPoolExecutor(1) if thread_count != 1 else None
        self._pending_compilations: dict[GraphSource, Future[openvino.CompiledModel]] = {}

    def precompile_branch(self, branch_name: str, image_shape: tuple[int, ...]) -> None:
        self._precompile_model(self._branches[branch_name], image_shape)

    def precompile_classifier(self, classifier_name: str, image_shape: tuple[int, ...]) -> None:
        self._precompile_model(self._classifiers[classifier_name], image_shape)

    def run_branch(self, branch_name: str, image: Float32Array) -> BranchOutput:
        *block_maps, features = self._run_model(self._branches[branch_name], image)
        probability, epistemic, aleatoric = (_unfold_blocks(blocks, len(image)) for blocks in block_maps)
        return BranchOutput(probability, epistemic, aleatoric, features)

    def run_classifier(self, classifier_name: str, image: Float32Array) -> Float32Array:
        return self._run_model(self._classifiers[classifier_name], image)[0]

    def _precompile_model(self, source: GraphSource, image_shape: tuple[int, ...]) -> None:
        """Compile on a background thread. That takes up to two seconds on one core, while the others run inference."""
        if self._compile_executor:
            self._pending_compilations[source] = self._compile_executor.submit(self._get_model, source, image_shape)

    def _run_model(self, source: GraphSource, image: Float32Array) -> list[np.ndarray]:
        if source in self._pending_compilations:
            wait([self._pending_compilations.pop(source)])
        model = self._get_model(source, image.shape)
        # Activation buffers are slow to allocate, and too large to retain for more than one shape of a model.
        if (previous_model := self._last_used_models.get(source, model)) is not model:
            previous_model.release_memory()
        self._last_used_models[source] = model
        outputs = model.create_infer_request().infer([image[None]], share_inputs=True)
        return [output[0] for output in outputs.to_tuple()]


def _read_branch(bundle: Bundle, name: str) -> GraphSource:
    tensors = bundle.read_branch_weights(name) | {CALIBRATION_KEY: bundle.branches[name].build_calibration_table()}
    with bundle.translate_load_errors(name):
        return GraphSource(name, bundle.get_model_path(name, "onnx").read_bytes(), tensors)


def _read_classifier(bundle: Bundle, name: str) -> GraphSource:
    with bundle.translate_load_errors(name):
        tensors = load_file(bundle.get_classifier_path(name, "safetensors"))
        return GraphSource(name, bundle.get_classifier_path(name, "onnx").read_bytes(), tensors)


def _load_model(
    core: openvino.Core, bundle: Bundle, source: GraphSource, image_shape: tuple[int, ...], *, use_int8: bool
) -> openvino.CompiledModel:
    """Import the model from the disk cache, or else compile and store it, which takes six times as long."""
    cache_key = _compute_cache_key(core, source, image_shape, use_int8=use_int8)
    properties = SMALL_MODEL_PROPERTIES if max(image_shape) <= MAX_SMALL_MODEL_SIDE else {}
    if content := read_cached_model(cache_key):
        with suppress(RuntimeError):
            return core.import_model(io.BytesIO(content), "CPU", properties)
    with bundle.translate_load_errors(source.name):
        graph = build_graph(core, source, image_shape, use_int8=use_int8)
    model = core.compile_model(graph, "CPU", properties)
    write_cached_model(cache_key, model.export_model().getvalue())
    return model


def _compute_cache_key(
    core: openvino.Core, source: GraphSource, image_shape: tuple[int, ...], *, use_int8: bool
) -> str:
    """Hash everything that determines a compiled model. Hosts with different CPUs may share a home directory."""
    property_names = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES", "INFERENCE_NUM_THREADS")
    properties = [core.get_property("CPU", name) for name in property_names]
    parameters = (openvino.get_version(), cv2.getCPUFeaturesLine(), properties, image_shape, use_int8)
    digest = hashlib.sha256(repr(parameters).encode() + _BACKEND_SOURCE_CODE + source.graph)
    for key in sorted(source.tensors):
        digest.update(key.encode() + source.tensors[key].tobytes())
    return digest.hexdigest()


def _unfold_blocks(blocks: Uint8Map, row_count: int) -> Uint8Map:
    """Rearrange a map from `build_graph` to shape (labels, `row_count`, columns), as `Backbone.unfold_blocks` does."""
    block_rows, block_columns, _ = blocks.shape
    block_size = row_count // block_rows
    # Each row of a block is copied as one integer.
    rows_of_blocks = blocks.view(f"u{block_size}").reshape(block_rows, block_columns, -1, block_size)
    unfolded = np.ascontiguousarray(rows_of_blocks.transpose(2, 0, 3, 1))
    return unfolded.view(np.uint8).reshape(-1, row_count, block_columns * block_size)
