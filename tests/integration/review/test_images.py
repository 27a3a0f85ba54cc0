import io

import cv2
import numpy as np

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, encode_jpeg, load_retina_image, paint_lesions
from daemon.results.builder import build_result
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye
from storage.domain.triage import TriageThresholds
from storage.models.screening import Result
from tests.support.dicom import read_segments
from tests.support.review import decode_pixels


def test_model_result_until_withdrawn_is_served_with_contours_heatmap_and_measurements(
    review_harness, diseased_analysis
):
    study = review_harness.create_study()
    source = create_ophthalmic_photograph(encode_jpeg(paint_lesions(load_retina_image())), study, Eye.LEFT)
    result = build_result(source, diseased_analysis, TriageThresholds(0.5))
    result_files = {file.name: file.content for file in result.files}
    case_id = review_harness.insert_case(study, [(source, result_files)], [], result.summary)
    client = review_harness.create_client("ann")

    masks = read_segments(io.BytesIO(result_files[ArtifactName.SEGMENTATION]))
    for label, polygons in client.get("/photographs/1/outlines").json()["polygons"].items():
        vertices = [np.reshape(polygon, (-1, 2)).astype(np.int32) for polygon in polygons]
        rasterized_mask = cv2.fillPoly(np.zeros_like(masks[label]), vertices, 1)
        boundary = cv2.morphologyEx(masks[label], cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        assert not ((rasterized_mask != masks[label]) & (boundary == 0)).any(), label
    error_levels = read_segments(io.BytesIO(result_files[ArtifactName.UNCERTAINTY]))["error probability"]
    error_probability = error_levels / diseased_analysis.uncertainty_frames.max_value
    assert np.abs(decode_pixels(client.get("/photographs/1/heat.png").content) / 255 - error_probability).max() < 0.01
    ratio = result.summary.measurements["cup_to_disc"]
    assert f"{ratio.value:.2f} <span>{ratio.low:.2f}\u2013{ratio.high:.2f}" in client.get(f"/cases/{case_id}").text

    review_harness.update_row(1, Result, withdrawn_at=review_harness.now)
    assert client.get("/photographs/1/outlines").status_code == 404
    assert 'id="measurements"' not in client.get(f"/cases/{case_id}").text


def test_prior_studies_with_unreachable_pacs_return_warning(review_harness):
    response_body = review_harness.fetch_prior_studies(review_harness.create_client("ann"), review_harness.add_case())
    assert response_body["warnings"][0].startswith("Earlier visits may be missing.")
