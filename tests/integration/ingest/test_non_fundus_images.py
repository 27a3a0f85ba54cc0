"""Input validation that depends on the model's output."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from skimage import data

from daemon.demo.synthetic_studies import encode_jpeg
from daemon.errors import NotAFundusError, UnreadableError
from daemon.ingest.source import read_source_file


@pytest.mark.parametrize("load_image", [data.astronaut, data.coffee])
def test_analyze_image_natural_image_is_skipped(analyzer, load_image):
    with pytest.raises(NotAFundusError, match="does not look like a fundus"):
        analyzer.analyze_image(encode_jpeg(load_image()))


@pytest.mark.parametrize("level", [0, 255])
def test_analyze_image_blank_frame_is_ungradable_and_not_skipped(analyzer, level):
    analysis = analyzer.analyze_image(encode_jpeg(np.full((300, 400, 3), level, np.uint8)))
    assert analysis.findings.quality_defect


def test_analyze_image_pydicom_test_files_are_never_gradable(analyzer):
    paths = [path for path in (Path(pydicom.__file__).parent / "data").glob("*_files/**/*") if path.is_file()]
    assert len(paths) > 100
    for path in paths:
        try:
            assert not analyzer.analyze_image(read_source_file(path).image).findings.is_gradable, path
        except (NotAFundusError, UnreadableError) as error:
            assert str(error)
