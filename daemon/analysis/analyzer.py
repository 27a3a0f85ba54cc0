"""Analyses one photograph, from the encoded image to the encoded maps. This is the whole task of a worker."""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import TYPE_CHECKING

import cv2
import numpy as np

from daemon.analysis.field_angle import validate_field_angle
from daemon.analysis.findings import PhotographFindings, compute_findings
from daemon.analysis.image_quality import MAX_FUNDUS_TEXTURE_SCORE
from daemon.analysis.overlay import draw_overlay
from daemon.errors import NotAFundusError
from daemon.ingest.decoding import EncodedImage, decode_image
from daemon.ingest.pixel_validation import validate_pixels
from daemon.timing import StageTimer
from monai_bundle.array_types import Mask, Uint8Map
from monai_bundle.backends.base import Backend, Device
from monai_bundle.backends.factory import create_backend
from monai_bundle.inference.screening import Screener
from monai_bundle.inference.segmentation import UNCERTAINTY_MAP_NAMES, Segmentation
from monai_bundle.manifest import Bundle
from monai_bundle.postprocessing.label_prediction import MIN_CALIBRATED_LEVEL
from monai_bundle.structures import LESIONS, STRUCTURES
from monai_bundle.transforms.geometry import ImagePyramid
from storage.dicom.seg_frames import SegFrames, Segment, encode_binary_frames, encode_fractional_frames
from storage.domain.result_summary import describe_screening
from storage.domain.states import SkipReason

if TYPE_CHECKING:
    from monai_bundle.inference.segmenter import Segmenter

UNCERTAINTY_COLOUR = (255, 160, 0)
STRUCTURE_SEGMENTS = tuple(
    Segment(structure.label, structure.snomed, structure.colour, is_anatomy=structure not in LESIONS)
    for structure in STRUCTURES
)
UNCERTAIN_REGION_SEGMENT = Segment("uncertain region", None, UNCERTAINTY_COLOUR, is_anatomy=False, is_uncertainty=True)
UNCERTAINTY_SEGMENTS = tuple(
    Segment(label, None, UNCERTAINTY_COLOUR, is_anatomy=False, is_uncertainty=True) for label in UNCERTAINTY_MAP_NAMES
)

MIN_UNCERTAIN_LEVEL = round(0.3 * 255)
"""The uint8 error probability from which a pixel is in the uncertain region."""
UNCERTAINTY_STEPS = 20
"""The stored value for uncertainty 1. JPEG-LS compresses this range to a third of the size of 0 to 255."""


class EncodedMaps(Enum):
    """The maps to encode at source resolution."""

    NONE = auto()
    DEFAULT = auto()
    """The masks and the uncertainty maps."""
    ALL = auto()
    """The probability maps too."""


@dataclass(frozen=True)
class PhotographAnalysis:
    """The value that a worker returns. It contains no patient identifier."""

    bundle_version: str
    findings: PhotographFindings
    mask_frames: SegFrames | None
    uncertainty_frames: SegFrames | None
    probability_frames: SegFrames | None
    overlay_png: bytes
    stage_seconds: dict[str, float]


@dataclass(frozen=True)
class PhotographAnalyzer:
    """Not thread-safe."""

    segmenter: Segmenter
    screener: Screener

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: Device = "auto", thread_count: int = 0) -> PhotographAnalyzer:
        return cls.from_backend(bundle, create_backend(bundle, device, thread_count))

    @classmethod
    def from_backend(cls, bundle: Bundle, backend: Backend) -> PhotographAnalyzer:
        screener = Screener(bundle, backend)  # Its models load in the background during the import below.
        # The daemon process imports this module too, and importing SciPy there would delay the start of the workers.
        from monai_bundle.inference.segmenter import Segmenter

        return cls(Segmenter(bundle, backend), screener)

    def analyze_image(self, image: EncodedImage, maps: EncodedMaps = EncodedMaps.DEFAULT) -> PhotographAnalysis:
        """Decode, segment and measure `image`, and encode its `maps` and overlay.

        Raises:
            NotAFundusError: The image is not a colour fundus photograph.
            UnreadableError: The image cannot be decoded.
        """
        timer = StageTimer()
        with timer.measure_stage("decode"):
            pixels = decode_image(image)
            validate_pixels(pixels)
            pyramid = ImagePyramid(pixels)
        with timer.measure_stage("segment"):
            segmentation = self.segmenter.segment_image(pyramid)
        with timer.measure_stage("classify"):
            segmentation, scores = self.screener.screen_image(pyramid, segmentation)
        with timer.measure_stage("measure"):
            interval = self.segmenter.bundle.branches["disc"].cup_to_disc_interval
            findings = compute_findings(pixels, segmentation, scores, interval)
            validate_findings(findings)
            validate_field_angle(segmentation)
        with timer.measure_stage("encode"):
            uncertainty_maps = segmentation.compute_uncertainty_maps()
            error_probability = uncertainty_maps[UNCERTAINTY_MAP_NAMES[0]]
            has_maps = maps is not EncodedMaps.NONE
            mask_frames = _encode_masks(segmentation, error_probability) if has_maps else None
            uncertainty_frames = _encode_uncertainty(segmentation, uncertainty_maps) if has_maps else None
            probability_frames = _encode_probabilities(segmentation) if maps is EncodedMaps.ALL else None
        with timer.measure_stage("overlay"):
            overlay_png = draw_overlay(
                pyramid, segmentation, error_probability, describe_screening(findings.screened_conditions)
            )
        return PhotographAnalysis(
            bundle_version=self.segmenter.bundle.version,
            findings=findings,
            mask_frames=mask_frames,
            uncertainty_frames=uncertainty_frames,
            probability_frames=probability_frames,
            overlay_png=overlay_png,
            stage_seconds=timer.seconds_by_stage,
        )


def validate_findings(findings: PhotographFindings) -> None:
    """Raise NotAFundusError if the image has too much texture for a fundus.

    The test is lenient, because a degraded photograph must reach a reviewer and may show neither aperture nor disc.
    """
    quality = findings.quality
    has_fundus_landmarks = quality.round_field or (findings.disc and not findings.quality_defect)
    if quality.texture_score > MAX_FUNDUS_TEXTURE_SCORE * (2 if has_fundus_landmarks else 1):
        raise NotAFundusError(
            "The image does not look like a fundus: it is a scene, a page or the outside of an eye.",
            SkipReason.NOT_FUNDUS,
        )


def _encode_masks(segmentation: Segmentation, error_probability: Uint8Map) -> SegFrames:
    def is_uncertain(levels: Uint8Map) -> Mask:
        return levels >= MIN_UNCERTAIN_LEVEL

    uncertain_region = np.zeros(segmentation.shape, np.bool_)
    segmentation.crop.map_to_source(
        is_uncertain, [error_probability], is_uncertain(error_probability), uncertain_region
    )
    masks = chain(map(segmentation.compute_mask, STRUCTURES), [uncertain_region])
    return encode_binary_frames((*STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT), masks, segmentation.shape)


def _encode_uncertainty(segmentation: Segmentation, uncertainty_maps: dict[str, Uint8Map]) -> SegFrames:
    lookup_table = np.round(np.linspace(0, UNCERTAINTY_STEPS, 256)).astype(np.uint8)
    lookup_table[:MIN_CALIBRATED_LEVEL] = 0

    def quantize_map(grid_map: Uint8Map) -> Uint8Map:
        steps = np.zeros(segmentation.shape, np.uint8)
        support = grid_map >= MIN_CALIBRATED_LEVEL
        segmentation.crop.map_to_source(lambda levels: cv2.LUT(levels, lookup_table), [grid_map], support, steps)
        return steps

    quantized_maps = map(quantize_map, uncertainty_maps.values())
    return encode_fractional_frames(UNCERTAINTY_SEGMENTS, quantized_maps, segmentation.shape, UNCERTAINTY_STEPS)


def _encode_probabilities(segmentation: Segmentation) -> SegFrames:
    probabilities = map(segmentation.compute_probability, STRUCTURES)
    return encode_fractional_frames(STRUCTURE_SEGMENTS, probabilities, segmentation.shape)
