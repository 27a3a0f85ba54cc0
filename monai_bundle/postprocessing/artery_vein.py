"""Refines the artery/vein classification over the whole vessel graph, which is larger than a training patch.

Each node has a logit of artery against vein. Two small perceptrons predict the weight of each node's own logit, and
how strongly the two nodes of each edge should agree or differ. One sparse linear system then gives the refined logits.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import splu

from monai_bundle.array_types import Float32Array, Uint8Map
from monai_bundle.manifest import ArteryVeinModel
from monai_bundle.postprocessing.label_prediction import MIN_CALIBRATED_LEVEL
from monai_bundle.postprocessing.vessel_graph import VesselGraph, build_vessel_graph

MAX_NODE_DISTANCE_PIXELS = 12
"""A pixel farther than this from every node is not refined."""
CONTEXT_CELL_PIXELS = 8
CONTEXT_SIGMAS_CELLS = (3, 12, 40)
"""Node features include the local mean class at these scales, because arteries and veins alternate."""


@dataclass(frozen=True)
class VesselGraphFeatures:
    """The perceptrons' inputs for one photograph, and the data that maps node logits back to pixels."""

    edges: np.ndarray
    artery_logit: Float32Array
    """For each node, the log-odds of artery against vein."""
    node_features: Float32Array
    edge_features: Float32Array
    pixel_coordinates: tuple[np.ndarray, ...]
    """The rows and columns of the pixels to refine. The remaining fields have one value for each of them."""
    nearest_node: np.ndarray
    pixel_residual: Float32Array
    """The pixel's logit minus the logit of its nearest node."""
    crossing_level: Float32Array
    """The probability that the pixel is both artery and vein, from 0 to 255."""
    exclusive_level: Float32Array
    """The probability that the pixel is exactly one of them, from 0 to 255."""


class GraphWeights(NamedTuple):
    """The perceptrons' outputs: NumPy arrays at inference, and torch tensors in training."""

    unary_weight: Any
    target_logit: Any
    agreement_weight: Any
    disagreement_weight: Any
    residual_scale: Any
    """For each node, the factor applied to the residuals of its pixels."""


def refine_artery_vein(
    model: ArteryVeinModel, artery: Uint8Map, vein: Uint8Map, vessel: Uint8Map
) -> tuple[Uint8Map, Uint8Map]:
    """Return the refined artery and vein probabilities. Their sum at each pixel is unchanged."""
    features = extract_graph_features(artery, vein, vessel)
    if features is None:
        return artery, vein
    node_layers = [np.array(layer, np.float32) for layer in model.node_layers]
    edge_layers = [np.array(layer, np.float32) for layer in model.edge_layers]
    weights = predict_graph_weights(
        node_layers, edge_layers, features.node_features, features.edge_features, features.artery_logit
    )
    node_logits = factorize_system(weights, features.edges).solve(weights.unary_weight * weights.target_logit)
    nearest_node = features.nearest_node
    pixel_logits = node_logits[nearest_node] + weights.residual_scale[nearest_node] * features.pixel_residual
    artery_fraction = 0.5 + 0.5 * np.tanh(pixel_logits / 2)
    refined_artery = artery.copy()
    refined_vein = vein.copy()
    for refined_map, fraction in ((refined_artery, artery_fraction), (refined_vein, 1 - artery_fraction)):
        levels = features.crossing_level + features.exclusive_level * fraction
        refined_map[features.pixel_coordinates] = levels.clip(0, 255).round()
    return refined_artery, refined_vein


def extract_graph_features(artery: Uint8Map, vein: Uint8Map, vessel: Uint8Map) -> VesselGraphFeatures | None:
    """Compute the features from the three probability maps. None if there are too few vessels for a graph."""
    graph = build_vessel_graph(vessel, np.minimum(artery, vein))
    if graph is None:
        return None
    distance_map, nearest_node_map = graph.find_nearest_nodes(vessel.shape)
    coordinates = np.nonzero((vessel >= MIN_CALIBRATED_LEVEL) & (distance_map <= MAX_NODE_DISTANCE_PIXELS))
    artery_level, vein_level, vessel_level = (
        probability[coordinates].astype(np.float32) for probability in (artery, vein, vessel)
    )
    crossing_level = (artery_level + vein_level - vessel_level).clip(0, np.minimum(artery_level, vein_level))
    pixel_logits = np.log((artery_level - crossing_level + 1) / (vein_level - crossing_level + 1))
    nearest_node = nearest_node_map[coordinates]
    pixel_weights = vessel_level**2
    weighted_sums = np.bincount(nearest_node, pixel_logits * pixel_weights)
    node_logits = (weighted_sums / np.bincount(nearest_node, pixel_weights)).astype(np.float32)
    node_features, edge_features = _add_logit_features(graph, node_logits / np.float32(3))
    return VesselGraphFeatures(
        edges=graph.edges,
        artery_logit=node_logits,
        node_features=node_features,
        edge_features=edge_features,
        pixel_coordinates=coordinates,
        nearest_node=nearest_node,
        pixel_residual=(pixel_logits - node_logits[nearest_node]).astype(np.float32),
        crossing_level=crossing_level,
        exclusive_level=artery_level + vein_level - 2 * crossing_level,
    )


def predict_graph_weights(
    node_layers: list[Any], edge_layers: list[Any], node_features: Any, edge_features: Any, artery_logit: Any
) -> GraphWeights:
    """Run both perceptrons. The arguments are all NumPy arrays or all torch tensors."""
    unary_output, gain, offset, residual_output = _run_perceptron(node_layers, node_features).T
    agreement_output, disagreement_output = _run_perceptron(edge_layers, edge_features).T
    exponents = (2 * unary_output, 3 * agreement_output, 3 * disagreement_output - 4)
    unary_weight, agreement_weight, disagreement_weight = (math.e ** exponent.clip(-8, 8) for exponent in exponents)
    target_logit = artery_logit * (1 + gain) + offset
    return GraphWeights(unary_weight, target_logit, agreement_weight, disagreement_weight, 0.3 + residual_output)


def factorize_system(weights: GraphWeights, edges: np.ndarray) -> Any:
    """Return the SuperLU factorisation of the normal equations for the node logits x.

    They minimise the sum of unary (x - target)² over the nodes, and of agreement (x - x')² + disagreement (x + x')²
    over the edges.
    """
    start, end = edges
    node_indices = np.arange(len(weights.unary_weight))
    diagonal = weights.agreement_weight + weights.disagreement_weight
    off_diagonal = weights.disagreement_weight - weights.agreement_weight
    values = np.concatenate([weights.unary_weight, diagonal, diagonal, off_diagonal, off_diagonal], dtype=np.float64)
    rows = np.concatenate([node_indices, start, end, start, end])
    columns = np.concatenate([node_indices, start, end, end, start])
    return splu(coo_array((values, (rows, columns))).tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})


def _run_perceptron(layers: list[Any], x: Any) -> Any:
    """Apply `layers` with ReLU between them. Each has shape (inputs + 1, outputs), and its last row is the bias."""
    for index, layer in enumerate(layers):
        x = (x.clip(0) if index else x) @ layer[:-1] + layer[-1]
    return x


def _add_logit_features(graph: VesselGraph, scaled_logits: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the node and edge features of `graph`, extended by those that depend on the node logits."""
    start, end = graph.edges
    endpoints = graph.edges.ravel()
    node_count = len(scaled_logits)
    soft_sign = np.tanh(2 * scaled_logits)
    logit_difference = np.abs(scaled_logits[start] - scaled_logits[end])
    is_connected = np.tile(graph.is_edge_connected, 2)
    degree = np.bincount(endpoints, is_connected, node_count)
    mean_difference = np.bincount(endpoints, is_connected * np.tile(logit_difference, 2), node_count) / (degree + 1)
    unsigned = np.column_stack([graph.node_features, np.abs(scaled_logits), degree / 4 - 1, 3 * mean_difference])

    cells = tuple((graph.nodes // CONTEXT_CELL_PIXELS).T)
    sums_and_counts = np.zeros((*np.max(cells, 1) + 1, 2), np.float32)
    np.add.at(sums_and_counts, cells, np.column_stack([soft_sign, np.ones_like(soft_sign)]))
    context = [np.divide(*cv2.GaussianBlur(sums_and_counts, (0, 0), sigma)[cells].T) for sigma in CONTEXT_SIGMAS_CELLS]

    node_columns = [unsigned, scaled_logits, *context]
    edge_columns = [
        graph.edge_features,
        np.minimum(unsigned[start], unsigned[end]),
        np.maximum(unsigned[start], unsigned[end]),
        soft_sign[start] * soft_sign[end],
        logit_difference,
    ]
    return np.column_stack(node_columns).astype(np.float32), np.column_stack(edge_columns).astype(np.float32)
