"""Builds a graph whose nodes are on the centre lines of the vessels."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree
from skimage.morphology import skeletonize

from monai_bundle.array_types import Float32Array, Uint8Map

SKELETON_THRESHOLD_LEVEL = 60
"""A uint8 vessel probability. It is below the mask threshold, so that faint segments still connect their vessels."""
NODE_SPACING_PIXELS = 6
NEIGHBOUR_COUNT = 8
MAX_EDGE_LENGTH_PIXELS = 30


@dataclass(frozen=True)
class VesselGraph:
    """A k-nearest-neighbour graph. Its features do not depend on which vessels are arteries."""

    nodes: np.ndarray
    """Shape (nodes, 2): the row and column of each node, in row-major order."""
    edges: np.ndarray
    """Shape (2, edges): node indices."""
    node_features: Float32Array
    edge_features: Float32Array

    @property
    def is_edge_connected(self) -> np.ndarray:
        """For each edge, whether a vessel covers its whole length."""
        return np.asarray(self.edge_features[:, 1] > -0.4)

    def find_nearest_nodes(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays of `shape`: the distance from each pixel to the nearest node, and that node's index."""
        background = np.ones(shape, np.uint8)
        background[tuple(self.nodes.T)] = 0
        distances, labels = cv2.distanceTransformWithLabels(background, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
        return distances, labels - 1


def build_vessel_graph(vessel: Uint8Map, crossing: Uint8Map) -> VesselGraph | None:
    """Build the graph from the vessel and crossing probabilities. None if it has at most NEIGHBOUR_COUNT nodes."""
    mask = vessel > SKELETON_THRESHOLD_LEVEL
    nodes = _sample_nodes(mask)
    if len(nodes) <= NEIGHBOUR_COUNT:
        return None
    edges = _connect_nodes(nodes)
    coordinates = tuple(nodes.T)
    orientations = _compute_orientations(vessel, nodes)
    radii = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)[coordinates]
    vessel_density = cv2.blur(vessel, (25, 25))[coordinates] / 64
    nearby_crossing = cv2.dilate(crossing, np.ones((7, 7), np.uint8))[coordinates] / 128
    node_features = np.stack(
        [vessel[coordinates] / 128 - 1, np.log(radii), np.abs(orientations), vessel_density, nearby_crossing], 1
    )
    edge_features = _compute_edge_features(vessel, nodes, edges, orientations)
    return VesselGraph(nodes, edges, node_features.astype(np.float32), edge_features)


def _sample_nodes(mask: np.ndarray) -> np.ndarray:
    """Select the skeleton pixel nearest to the centre of each square cell of NODE_SPACING_PIXELS."""
    skeleton = np.argwhere(skeletonize(mask))
    cell_indices = skeleton[:, 0] // NODE_SPACING_PIXELS * mask.shape[1] + skeleton[:, 1] // NODE_SPACING_PIXELS
    centre_distances = np.abs(skeleton % NODE_SPACING_PIXELS - (NODE_SPACING_PIXELS - 1) / 2).sum(1)
    order = np.argsort(centre_distances, kind="stable")
    return np.asarray(skeleton[np.sort(order[np.unique(cell_indices[order], return_index=True)[1]])])


def _connect_nodes(nodes: np.ndarray) -> np.ndarray:
    """Return the distinct undirected edges from each node to its nearest neighbours, with shape (2, edges)."""
    distances, neighbours = KDTree(nodes).query(nodes, range(2, NEIGHBOUR_COUNT + 2))
    is_in_range = distances < MAX_EDGE_LENGTH_PIXELS
    endpoints = np.sort([np.nonzero(is_in_range)[0], neighbours[is_in_range]], 0)
    return np.array(np.divmod(np.unique(endpoints[0] * len(nodes) + endpoints[1]), len(nodes)))


def _compute_orientations(vessel: Uint8Map, nodes: np.ndarray) -> np.ndarray:
    """Return the structure tensor at each node as a complex number.

    Its argument is twice the angle of the vessel's normal, and its modulus is the coherence.
    """
    smoothed = cv2.GaussianBlur(vessel.astype(np.float32), (0, 0), 1)
    gradient_x, gradient_y = (cv2.Sobel(smoothed, -1, dx, 1 - dx) for dx in (1, 0))
    products = (gradient_x * gradient_x, gradient_y * gradient_y, gradient_x * gradient_y)
    xx, yy, xy = (cv2.blur(product, (11, 11))[tuple(nodes.T)] for product in products)
    return np.asarray((xx - yy + 2j * xy) / (xx + yy + 1))


def _compute_edge_features(
    vessel: Uint8Map, nodes: np.ndarray, edges: np.ndarray, orientations: np.ndarray
) -> Float32Array:
    """Return shape (edges, 6): log length, minimum and mean vessel probability, two alignments, and parallelism."""
    start, end = nodes[edges]
    displacement = (end - start) @ np.array([1j, 1])
    sample_points = np.round(start + np.linspace(0.1, 0.9, 7)[:, None, None] * (end - start)).astype(int)
    profile = vessel[sample_points[..., 0], sample_points[..., 1]] / 128 - 1
    alignments = np.sort(-(orientations[edges] * np.conj(displacement / np.abs(displacement)) ** 2).real, 0)
    parallelism = (orientations[edges[0]] * np.conj(orientations[edges[1]])).real
    log_length = np.log(np.abs(displacement) / 10)
    return np.stack([log_length, profile.min(0), profile.mean(0), *alignments, parallelism], 1).astype(np.float32)
