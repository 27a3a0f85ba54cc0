"""A review site whose batches outline known shapes, and the edits that correct them."""

import json
from dataclasses import replace
from datetime import date

import cv2
import numpy as np

from daemon.analysis.analyzer import STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT
from daemon.analysis.measurements.summary import MeasurementSet
from daemon.batch.runner import BatchRunner
from daemon.compute.pipeline import AnalysisPipeline
from daemon.context import open_bundle
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from daemon.triage.thresholds import resolve_site_thresholds
from monai_bundle.transforms.geometry import Circle, Point
from storage.dicom.common import SeriesNumber
from storage.dicom.seg_frames import encode_binary_frames
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import Measurement
from storage.models.screening import Photograph
from tests.support import fake_pipeline
from tests.support.corrections import list_standing_instances
from tests.support.study_reports import DISEASED_FINDINGS

DISC_CENTRE = (100, 50)
RING_CENTRE = (60, 150)
DOT_CENTRE = (160, 150)
EXUDATE_CENTRE = (100, 180)
REJECT_RING = {"rejected_lesions": [{"label": "haemorrhage", "pixel": [70, 150]}]}
ADD_SQUARE = {"added_lesions": [{"label": "hard exudate", "outline": [[98, 130], [102, 130], [102, 134], [98, 134]]}]}
ENLARGE_CUP = {"cup_outline": [[100, 35], [112, 50], [100, 65], [88, 50]]}


def draw_masks(shape):
    """Return boolean masks by label. The haemorrhages are a ring, which has a hole, and a dot."""
    circles_by_label = {
        "optic disc": [(DISC_CENTRE, 20, 1)],
        "optic cup": [(DISC_CENTRE, 8, 1)],
        "haemorrhage": [(RING_CENTRE, 12, 1), (RING_CENTRE, 5, 0), (DOT_CENTRE, 4, 1)],
        "hard exudate": [(EXUDATE_CENTRE, 3, 1)],
    }
    masks = {segment.label: np.zeros(shape, np.uint8) for segment in (*STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT)}
    for label, circles in circles_by_label.items():
        for centre, radius, value in circles:
            cv2.circle(masks[label], centre, radius, value, cv2.FILLED)
    return {label: mask.astype(bool) for label, mask in masks.items()}


class ShapeWorkerPool(fake_pipeline.FakeWorkerPool):
    def _analyze_image(self, image):
        analysis = super()._analyze_image(image)
        frames = analysis.mask_frames
        values = {"cup_to_disc": 0.41, "haemorrhage_count": 2, "hard_exudate_count": 1, "exudate_to_fovea": 1.4}
        findings = replace(
            DISEASED_FINDINGS,
            measurements=MeasurementSet({name: Measurement(value=value) for name, value in values.items()}, {}),
            disc=Circle(Point(*DISC_CENTRE), 40),
        )
        mask_frames = encode_binary_frames(frames.segments, draw_masks(frames.shape).values(), frames.shape)
        return replace(analysis, findings=findings, mask_frames=mask_frames)


def create_shape_pipeline(compute_settings, triage_settings, _photograph_count):
    bundle = open_bundle(compute_settings)
    return AnalysisPipeline(ShapeWorkerPool(bundle.version), resolve_site_thresholds(bundle, triage_settings))


def create_photograph(eye=Eye.RIGHT, study=None):
    """Create a photograph of 236 rows and columns."""
    jpeg = encode_jpeg(load_retina_image(eye)[::6, ::6])
    return create_ophthalmic_photograph(jpeg, study or create_study(1, "Patient", date.today()), eye)


def run_batch(harness):
    """Write the due verdict reports, run a batch, and return its errors."""
    harness.write_verdict_reports()
    return BatchRunner(harness.site, create_pipeline=create_shape_pipeline).run().errors


def encode_edits(harness, edits, photograph_id=1):
    """Return the verdict form's `mask_edits` field, for `edits` of the photograph's current masks."""
    with harness.site.store.begin_read() as unit:
        mask_version = unit.session.get_one(Photograph, photograph_id).mask_version
    return json.dumps([{"photograph_id": photograph_id, "mask_version": mask_version, **edits}])


def list_standing_masks(instances):
    """Return the mask SEG instances, automated or corrected, that no rejection note references."""
    series_numbers = (SeriesNumber.SEGMENTATION, SeriesNumber.CORRECTED_SEGMENTATION)
    return [instance for instance in list_standing_instances(instances) if instance.SeriesNumber in series_numbers]
