import io

import numpy as np
import pytest
from PIL import Image

from daemon.demo.synthetic_studies import create_ophthalmic_photograph
from daemon.imaging.contours import trace_contours
from daemon.review.imaging.heatmap import RGBA_PALETTE, render_heatmap
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye
from tests.support.review import create_seg_files, create_test_study, encode_full_chroma_jpeg

ODD_SHAPE = (301, 403)
"""The pixel count is not a multiple of 8, so binary SEG frames do not start on byte boundaries."""


def test_contours_and_heatmap_with_odd_image_size_match_source_coordinates():
    source_jpeg = encode_full_chroma_jpeg(np.zeros((*ODD_SHAPE, 3), np.uint8))
    source = create_ophthalmic_photograph(source_jpeg, create_test_study(), Eye.LEFT)
    mask = np.zeros(ODD_SHAPE, bool)
    mask[40:51, 100:121] = mask[200, 300] = True
    error_levels = np.zeros(ODD_SHAPE, np.uint8)
    error_levels[220:240, 60:80] = 255
    seg_files = create_seg_files(source, {"haemorrhage": mask}, error_levels)

    contours = trace_contours(seg_files[ArtifactName.SEGMENTATION])
    heatmap = render_heatmap(seg_files[ArtifactName.UNCERTAINTY])

    assert sorted(contours.polygons["haemorrhage"]) == [[100, 40, 100, 50, 120, 50, 120, 40], [300, 200]]
    assert [(region.x, region.y) for region in contours.regions] == [(110, 45), (300, 200)]
    [uncertain_region] = heatmap.uncertain_regions
    assert (uncertain_region.x, uncertain_region.y) == pytest.approx((70, 230), abs=5)
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(heatmap.png)).convert("RGBA")), RGBA_PALETTE[error_levels])
