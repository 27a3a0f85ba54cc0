"""Reads a bundle's ONNX graph into OpenVINO, binds its weights and rewrites it to int8."""

import sys
from dataclasses import dataclass

import numpy as np

from monai_bundle.array_types import Float32Array
from monai_bundle.manifest import ACTIVATION_RANGE_SUFFIX
from monai_bundle.transforms.normalization import MAX_NORMALIZED_VALUE

# Importing OpenVINO sends telemetry to Intel, unless its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as openvino  # noqa: E402
from openvino import opset13  # noqa: E402
from openvino.utils.node_factory import NodeFactory  # noqa: E402

CALIBRATION_KEY = "calibration"
MAX_QUANTIZED_WEIGHT = 63
"""Weights have 7 bits. AVX2 adds pairs of products in 16 bits, which 8-bit weights would overflow."""
MIN_ACTIVATION_RANGE = 1e-3
STEM_KEYS = ("trunk.encoder.conv0.weight", "trunk.detail.weight")
"""The convolutions that read a colour image, whose range needs no measurement."""
FIRST_BLOCK_KEY = "trunk.project.1.0.weight"
"""The convolution that reads the first dense block."""
QUANTIZED_BLOCK_KEYS = ("trunk.project.2.0.weight", "trunk.project.3.0.weight")
"""The convolutions that read the second and third dense blocks. In uint8, the first block adds 40% to the error."""
DENSE_LAYER_KEY = "trunk.encoder.denseblock1.denselayer1.conv1.weight"
"""It identifies the DenseNet encoder."""


@dataclass(frozen=True, eq=False)
class GraphSource:
    """The content of one model's files, which may be replaced on disk while a backend exists."""

    name: str
    graph: bytes
    tensors: dict[str, np.ndarray]
    """The weights and activation ranges, and a branch's calibration table under CALIBRATION_KEY."""


def build_graph(
    core: openvino.Core, source: GraphSource, image_shape: tuple[int, ...], *, use_int8: bool
) -> openvino.Model:
    """Read the ONNX graph and bind its weights, which are graph inputs so that the bundle stores them only once.

    Returns:
        A graph whose only input has shape (1, *image_shape). A branch's outputs are the fields of `BranchOutput`,
        with each map of shape (1, block rows, block columns, labels x pixels of a block).
    """
    graph = core.read_model(source.graph)
    tensors = source.tensors
    if CALIBRATION_KEY in tensors:
        graph = _select_branch_outputs(graph)
    parameters = {parameter.get_friendly_name(): parameter for parameter in graph.get_parameters()[1:]}
    ranges_by_key = {
        key: tensors[key + ACTIVATION_RANGE_SUFFIX].astype(np.float32)
        for key in parameters
        if use_int8 and key + ACTIVATION_RANGE_SUFFIX in tensors
    }
    has_int8_dense_blocks = DENSE_LAYER_KEY in ranges_by_key
    if has_int8_dense_blocks:
        first_block = _list_concatenations(_get_consumer(parameters[FIRST_BLOCK_KEY]).input_value(0))
        if image_shape[2] == 3:
            image_ranges = np.array([[-MAX_NORMALIZED_VALUE], [MAX_NORMALIZED_VALUE], [0]], np.float32)
            ranges_by_key |= dict.fromkeys(STEM_KEYS, image_ranges)
        for key in QUANTIZED_BLOCK_KEYS:
            _quantize_dense_block(_get_consumer(parameters[key]).input_value(0), ranges_by_key[key])
    for key, parameter in parameters.items():
        weights = tensors[key].astype(np.float32)
        if key in ranges_by_key:
            _quantize_convolution(_get_consumer(parameter), weights, ranges_by_key[key])
        else:
            parameter.output(0).replace(opset13.constant(weights).output(0))
        graph.remove_parameter(parameter)
    if has_int8_dense_blocks:
        _concatenate_after_reduction(first_block)
    processor = openvino.preprocess.PrePostProcessor(graph)
    processor.input().tensor().set_layout(openvino.Layout("NHWC"))
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    graph = processor.build()
    graph.reshape([1, *image_shape])
    return graph


def _select_branch_outputs(graph: openvino.Model) -> openvino.Model:
    """Omit the final pixel shuffle, which is slow in OpenVINO, and the sample masks that an earlier graph computes."""
    outputs = [result.input_value(0) for result in graph.get_results()]
    block_maps = [
        output.get_node().input_value(0) if output.get_node().get_type_name() == "DepthToSpace" else output
        for output in outputs[:3]
    ]
    channels_last_maps = [opset13.transpose(blocks, np.array([0, 2, 3, 1])).output(0) for blocks in block_maps]
    return openvino.Model([*channels_last_maps, outputs[-1]], graph.get_parameters())


def _get_consumer(node: openvino.Node) -> openvino.Node:
    (consumer_input,) = node.output(0).get_target_inputs()
    return consumer_input.get_node()


def _list_concatenations(block_output: openvino.Output) -> list[openvino.Output]:
    """Return a dense block's input, then the concatenation that follows each of its layers."""
    node = block_output.get_node()
    earlier_outputs = _list_concatenations(node.input_value(0)) if node.get_type_name() == "Concat" else []
    return [*earlier_outputs, block_output]


def _list_new_features(concatenations: list[openvino.Output]) -> list[openvino.Output]:
    """Return the channels that each of `concatenations` adds."""
    return [concatenations[0], *(output.get_node().input_value(1) for output in concatenations[1:])]


def _concatenate_after_reduction(concatenations: list[openvino.Output]) -> None:
    """Move a dense block's concatenations after their readers' quantisation or pooling, which gives the same result.

    They then copy a quarter as many bytes.
    """
    factory = NodeFactory("opset13")
    new_features = _list_new_features(concatenations)
    for feature_count, concatenation in enumerate(concatenations[1:], 2):
        for consumer in concatenation.get_target_inputs():
            operations = [consumer.get_node()]
            if operations[0].get_type_name() == "Concat":
                continue
            while operations[-1].get_type_name() not in ("FakeQuantize", "AvgPool"):
                operations.append(_get_consumer(operations[-1]))
            parts = []
            start = 0
            for part in new_features[:feature_count]:
                channels = slice(start, start := start + part.get_partial_shape()[1].get_length())
                for operation in operations:
                    constants = (_slice_constant(value, channels) for value in operation.input_values()[1:])
                    part = factory.create(operation.get_type_name(), [part, *constants], operation.get_attributes())
                parts.append(part)
            operations[-1].output(0).replace(opset13.concat(parts, 1).output(0))


def _slice_constant(constant: openvino.Output, channels: slice) -> openvino.Output:
    """Select `channels` of a constant of shape (channels,) or (1, channels, 1, 1). A scalar is returned unchanged."""
    values = constant.get_node().data
    if values.size == 1:
        return constant
    return opset13.constant(values[channels] if values.ndim == 1 else values[:, channels]).output(0)


def _quantize_dense_block(block_output: openvino.Output, activation_ranges: Float32Array) -> None:
    """Concatenate a dense block's features as uint8. Each layer copies and reads all of them, which is memory-bound.

    Args:
        activation_ranges: Shape (3, channels of `block_output`): the minimum, maximum and mean of each channel.
    """
    feature_min, feature_max, _ = activation_ranges[:, None, :, None, None]
    step = (feature_max - feature_min).clip(MIN_ACTIVATION_RANGE) / 255
    layer_inputs = _list_concatenations(block_output)
    levels = None
    start = 0
    for layer_input, features in zip(layer_inputs, _list_new_features(layer_inputs), strict=True):
        consumers = layer_input.get_target_inputs()
        end = start + features.get_partial_shape()[1].get_length()
        lower_bound = feature_min[:, start:end]
        new_levels = _quantize_activation(features, lower_bound, lower_bound + 255 * step[:, start:end], 0, 255)
        levels = new_levels if levels is None else opset13.concat([levels, new_levels], 1).output(0)
        dequantized = opset13.add(opset13.multiply(levels, step[:, :end]), feature_min[:, :end])
        for consumer in consumers:
            consumer.replace_source_output(dequantized.output(0))
        start = end


def _quantize_activation(
    activation: openvino.Output, lower_bound: Float32Array, upper_bound: Float32Array, min_level: int, max_level: int
) -> openvino.Output:
    """Return `activation` as 256 integer levels."""
    bounds = (
        opset13.constant(np.asarray(bound, np.float32)) for bound in (lower_bound, upper_bound, min_level, max_level)
    )
    return opset13.fake_quantize(activation, *bounds, 256).output(0)


def round_kernels(weights: Float32Array) -> Float32Array:
    """Round `weights` of shape (outputs, inputs, rows, columns), keeping each kernel's sum within 0.5 (SQuant).

    Neighbouring pixels have similar values, so the error of the sum matters more than the error of each weight.
    """
    kernels = weights.reshape(*weights.shape[:2], -1)
    rounded = np.round(kernels)
    errors = kernels - rounded
    sum_error = np.round(errors.sum(2, keepdims=True))
    # The weights that were nearest to being rounded the other way are changed.
    ranks = np.argsort(np.argsort(-errors * np.sign(sum_error), 2), 2)
    return np.asarray(rounded + np.sign(sum_error) * (ranks < np.abs(sum_error))).reshape(weights.shape)


def _quantize_convolution(convolution: openvino.Node, weights: Float32Array, activation_ranges: Float32Array) -> None:
    """Rewire `convolution` to int8. Each input channel has its own scale, which is folded into the weights.

    Args:
        activation_ranges: Shape (3, input channels): the minimum, maximum and mean of each channel.
    """
    input_min, input_max, input_mean = activation_ranges[:, None, :, None, None]
    min_level, max_level = (-128, 127) if input_min.min() < 0 else (0, 255)
    input_scale = np.maximum(-input_min, input_max).clip(MIN_ACTIVATION_RANGE) / max_level
    weight_scale = np.abs(weights * input_scale).max((1, 2, 3), keepdims=True).clip(1e-12) / MAX_QUANTIZED_WEIGHT
    quantized_weights = round_kernels(weights * input_scale / weight_scale)
    quantized_input = _quantize_activation(
        convolution.input_value(0), min_level * input_scale, max_level * input_scale, min_level, max_level
    )
    kernel = opset13.multiply(opset13.convert(opset13.constant(quantized_weights.astype(np.int8)), "f32"), weight_scale)
    convolution.input(0).replace_source_output(quantized_input)
    convolution.input(1).replace_source_output(kernel.output(0))
    # Bias correction: the inputs are mostly positive, so rounding the weights shifts the mean of each output channel.
    rounding_error = weights - quantized_weights * weight_scale / input_scale
    bias_correction = (rounding_error * input_mean).sum((1, 2, 3))[None, :, None, None]
    consumers = convolution.output(0).get_target_inputs()
    corrected_output = opset13.add(convolution, bias_correction)
    for consumer in consumers:
        consumer.replace_source_output(corrected_output.output(0))
