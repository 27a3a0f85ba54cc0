"""Traces the centrelines and bifurcations of a vessel mask. A position is a complex number, x + iy, in grid pixels."""

import cmath
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from monai_bundle.array_types import Mask

type Positions = NDArray[np.complex128]

MIN_SEGMENT_PIXELS = 14
"""A shorter skeleton segment is a spur or a fragment, and has no reliable direction."""
SMOOTHING_WINDOW_PIXELS = 7
"""The moving average that removes the rasterisation of a centreline, which would inflate its length."""
MAX_JUNCTION_GAP_PIXELS = 4
DIRECTION_START_INDEX = 5
"""A branch's direction is measured from this pixel, because the skeleton is distorted next to a junction."""
DIRECTION_END_INDEX = 24
PROFILE_STEP_PIXELS = 0.5
PROFILE_OFFSETS_PIXELS = np.arange(PROFILE_STEP_PIXELS / 2, 14, PROFILE_STEP_PIXELS, dtype=np.float32)
NEIGHBOUR_BIT_WEIGHTS = np.array([[1, 2, 4], [128, 0, 8], [64, 32, 16]], np.float32)
"""Encodes a pixel's eight neighbours as one byte, clockwise from the top left."""


@dataclass(frozen=True)
class Centrelines:
    skeleton: Positions
    """Every pixel of the skeleton, unordered."""
    points: Positions
    """The smoothed points of all segments, in order along each. A segment ends at a junction or a vessel's end."""
    segment_indices: NDArray[np.intp]
    """The segment of each of `points`."""
    widths: NDArray[np.float64]
    """The vessel's width at each of `points`, in grid pixels."""
    bifurcations: Positions
    bifurcation_angles_degrees: NDArray[np.float64]


def trace_centrelines(mask: Mask) -> Centrelines:
    # The daemon process imports this module too, and importing SciPy there would delay the start of the workers.
    from skimage.morphology import skeletonize

    skeleton = np.ascontiguousarray(skeletonize(mask)).view(np.uint8)
    neighbour_codes = cv2.filter2D(skeleton, -1, NEIGHBOUR_BIT_WEIGHTS, borderType=cv2.BORDER_CONSTANT)
    junction_mask = np.asarray(cv2.LUT(neighbour_codes, _JUNCTION_LOOKUP_TABLE), np.uint8) & skeleton
    segments = _trace_segments(skeleton > cv2.dilate(junction_mask, np.ones((3, 3), np.uint8)))
    points, normals, segment_indices = _smooth_segments(segments)
    return Centrelines(
        _list_positions(skeleton.view(np.bool_)),
        points,
        segment_indices,
        _measure_widths(mask, points, normals),
        *_find_bifurcations(segments, _list_positions(junction_mask.view(np.bool_))),
    )


def _is_junction(neighbour_code: int) -> bool:
    """Return whether a skeleton pixel has three separate branches, or is in a 2x2 block, as at a crossing."""
    bits = [(neighbour_code >> index) & 1 for index in range(8)]
    return sum(bits[index] > bits[index - 1] for index in range(8)) >= 3 or all(bits[3:6])


_JUNCTION_LOOKUP_TABLE = np.array([_is_junction(code) for code in range(256)], np.uint8)


def _list_positions(mask: Mask) -> Positions:
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return np.asarray(columns + 1j * rows)


def _trace_segments(segment_mask: Mask) -> list[Positions]:
    """Return the ordered pixels of each open curve. Its contour passes along it twice, and reverses at each end."""
    segments = []
    for contour in cv2.findContours(segment_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
        if (pixel_count := len(contour)) < 2 * MIN_SEGMENT_PIXELS:
            continue
        pixels = np.concatenate((contour, contour), dtype=np.float64).ravel().view(np.complex128)
        neighbour_gaps = np.abs(pixels[2:] - pixels[:-2])
        start = int(neighbour_gaps[:pixel_count].argmin())
        if neighbour_gaps[start] > 1:  # A closed loop has no end.
            continue
        search_start = start + pixel_count // 3
        end = search_start + int(neighbour_gaps[search_start : search_start + pixel_count // 3].argmin())
        segments.append(pixels[start + 1 : end + 2])
    return segments


def _smooth_segments(segments: list[Positions]) -> tuple[Positions, Positions, NDArray[np.intp]]:
    """Return the smoothed points, their unit normals and their segment indices."""
    pixels = np.concatenate([np.empty(0, np.complex128), *segments])
    segment_indices = np.repeat(np.arange(len(segments)), [len(segment) for segment in segments])
    span = SMOOTHING_WINDOW_PIXELS - 1
    starts = np.flatnonzero((segment_indices[span:] == segment_indices[:-span]) & (pixels[span:] != pixels[:-span]))
    windows = pixels[starts[:, None] + np.arange(SMOOTHING_WINDOW_PIXELS)]
    tangents = windows[:, -1] - windows[:, 0]
    return windows.mean(1), 1j * tangents / np.abs(tangents), segment_indices[starts]


def _measure_widths(mask: Mask, points: Positions, normals: Positions) -> NDArray[np.float64]:
    """Return the length of the run of `mask` along the normal through each point."""
    if not points.size:
        return np.empty(0)
    padding = int(PROFILE_OFFSETS_PIXELS[-1]) + 2
    padded_mask = np.pad(mask, padding)
    # The added half pixel makes the truncation to an integer round to the nearest pixel.
    origins = (points + (padding + 0.5) * (1 + 1j)).astype(np.complex64)
    sample_counts = np.zeros(len(points))
    for direction in (normals.astype(np.complex64), -normals.astype(np.complex64)):
        inside_indices = np.arange(len(points))
        for offset in PROFILE_OFFSETS_PIXELS:
            samples = origins[inside_indices] + offset * direction[inside_indices]
            inside_indices = inside_indices[padded_mask[samples.imag.astype(np.intp), samples.real.astype(np.intp)]]
            if not inside_indices.size:
                break
            sample_counts[inside_indices] += 1
    return sample_counts * PROFILE_STEP_PIXELS


def _find_bifurcations(segments: list[Positions], junctions: Positions) -> tuple[Positions, NDArray[np.float64]]:
    """Return the junctions of exactly three segments, and the smallest angle at each, which is the daughters'."""
    from scipy.spatial import KDTree  # Imported late for the same reason as in `trace_centrelines`.

    branches = [branch[: DIRECTION_END_INDEX + 1] for segment in segments for branch in (segment, segment[::-1])]
    branch_origins = np.array([branch[0] for branch in branches], np.complex128)
    origin_tree = KDTree(branch_origins.view(np.float64).reshape(-1, 2))
    nearby_branches = origin_tree.query_ball_point(junctions.view(np.float64).reshape(-1, 2), MAX_JUNCTION_GAP_PIXELS)
    # Adjacent junction pixels have the same branches, and are one bifurcation.
    junction_by_branches = {
        tuple(branch_indices): junction
        for branch_indices, junction in zip(nearby_branches, junctions.tolist(), strict=True)
        if len(branch_indices) == 3
    }
    angles = []
    for branch_indices in junction_by_branches:
        directions = [complex(branches[index][-1] - branches[index][DIRECTION_START_INDEX]) for index in branch_indices]
        angles.append(min(abs(cmath.phase(a * b.conjugate())) for a, b in combinations(directions, 2)))
    return np.array(list(junction_by_branches.values()), np.complex128), np.degrees(angles)
