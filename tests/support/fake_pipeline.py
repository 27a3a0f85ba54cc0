"""An analysis pipeline without a model: images are decoded and validated, and each valid one gets the same findings."""

import io

import numpy as np
from PIL import Image

from daemon.analysis.analyzer import (
    STRUCTURE_SEGMENTS,
    UNCERTAIN_REGION_SEGMENT,
    UNCERTAINTY_SEGMENTS,
    UNCERTAINTY_STEPS,
    PhotographAnalysis,
)
from daemon.analysis.findings import PhotographFindings
from daemon.analysis.measurements.summary import MeasurementSet
from daemon.compute.pipeline import AnalysisPipeline
from daemon.context import open_bundle
from daemon.errors import NotAFundusError, UnreadableError
from daemon.ingest.decoding import decode_image
from daemon.ingest.pixel_validation import validate_pixels
from daemon.results.builder import build_result
from daemon.triage.thresholds import resolve_site_thresholds
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import ScreeningScores
from monai_bundle.transforms.geometry import Circle, Point
from storage.dicom.seg_frames import encode_binary_frames, encode_fractional_frames
from storage.domain.result_summary import CUP_TO_DISC, Measurement, QualityMetrics
from storage.domain.triage import TriageThresholds

CONSTANT_FINDINGS = PhotographFindings(
    quality=QualityMetrics(
        brightness=200, saturated_fraction=0, contrast=0.05, vessel_length=10, texture_score=0.05, round_field=True
    ),
    measurements=MeasurementSet({CUP_TO_DISC: Measurement(value=0.4, low=0.35, high=0.45)}, {}),
    uncertainty_by_group={"vessels": 0.1, "disc": 0.1, "lesions": 0.1},
    lesion_uncertainty=0.1,
    scores=ScreeningScores({Diagnosis.REFERABLE: 0.01}),
    quality_defect=None,
    has_confident_haemorrhage=False,
    # The disc is directly above the fovea, so no laterality is predicted and the findings fit either eye.
    disc=Circle(Point(100, 50), 30),
    fovea=Point(100, 120),
    macula_in_view=True,
)


class FakeWorkerPool:
    """Replaces WorkerPool, in the calling process."""

    worker_count = 1
    cpu_count = 2
    device_error = ""

    def __init__(self, bundle_version):
        self._bundle_version = bundle_version

    def analyze_images(self, jobs):
        for key, image in jobs:
            yield key, self._analyze_image(image)

    def close(self):
        """There is no process to stop."""

    def _analyze_image(self, image):
        try:
            pixels = decode_image(image)
            validate_pixels(pixels)
        except (NotAFundusError, UnreadableError) as error:
            return error
        shape = pixels.shape[:2]
        mask_segments = (*STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT)
        masks = [pixels[..., 1] > 128] * len(mask_segments)
        # Noise does not compress, so the files are large enough for a transfer or a write to fail part-way.
        noise = np.random.default_rng(0).integers(0, UNCERTAINTY_STEPS, shape, np.uint8)
        uncertainty_maps = [noise] * len(UNCERTAINTY_SEGMENTS)
        overlay_png = io.BytesIO()
        Image.fromarray(pixels).save(overlay_png, "PNG")
        return PhotographAnalysis(
            bundle_version=self._bundle_version,
            findings=CONSTANT_FINDINGS,
            mask_frames=encode_binary_frames(mask_segments, masks, shape),
            uncertainty_frames=encode_fractional_frames(
                UNCERTAINTY_SEGMENTS, uncertainty_maps, shape, UNCERTAINTY_STEPS
            ),
            probability_frames=None,
            overlay_png=overlay_png.getvalue(),
            stage_seconds={"segment": 0.0},
        )


def create_fake_pipeline(compute_settings, triage_settings, _photograph_count, **_):
    bundle = open_bundle(compute_settings)
    return AnalysisPipeline(FakeWorkerPool(bundle.version), resolve_site_thresholds(bundle, triage_settings))


def build_fake_result(source):
    """Return the result files of a SourceImage, or raise the error for which it is skipped or failed."""
    ((_, analysis),) = FakeWorkerPool("test").analyze_images([(None, source.image)])
    if isinstance(analysis, Exception):
        raise analysis
    return build_result(source.header, analysis, TriageThresholds(0.5))
