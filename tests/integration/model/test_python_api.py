import numpy as np
import pytest
from PIL import Image

import fundusd
from daemon.analysis.measurements.definitions import MEASUREMENT_DEFINITIONS


def test_analyze_with_path_or_array_returns_same_summary_and_masks(tmp_path, small_jpegs, quick_bundle):
    path = tmp_path / "eye.jpg"
    path.write_bytes(small_jpegs["R"])
    pixels = np.asarray(Image.open(path))

    from_path = fundusd.analyze(str(path), bundle=quick_bundle)
    from_array = fundusd.analyze(np.asfortranarray(pixels), bundle=quick_bundle)

    assert from_path.summary == from_array.summary.model_copy(update={"source": str(path)})
    disc, disc_mask = from_path.summary.disc, from_path.masks["optic disc"]
    assert (disc_mask.shape, disc_mask.dtype) == (pixels.shape[:2], np.bool_)
    np.testing.assert_allclose(np.argwhere(disc_mask).mean(axis=0), (disc.y, disc.x), atol=3)
    np.testing.assert_array_equal(from_array.masks["vein"], from_path.masks["vein"])
    assert 0.3 < from_path.uncertainty_maps["error probability"].max() <= 1
    assert from_path._repr_png_().startswith(b"\x89PNG")
    assert from_path.overlay.shape[2] == 3


def test_measurement_definitions_cover_every_measurement_of_model(diseased_analysis):
    measurements = diseased_analysis.findings.measurements.values
    assert measurements
    assert measurements.keys() <= MEASUREMENT_DEFINITIONS.keys()
    assert all(MEASUREMENT_DEFINITIONS[name].has_interval for name in measurements if measurements[name].low)


@pytest.mark.parametrize(
    ("image", "expected_error", "expected_message"),
    [
        (np.zeros((300, 300, 3)), fundusd.UnreadableError, "float64"),
        (np.zeros((3, 300, 300), np.uint8), fundusd.UnreadableError, r"\(3, 300, 300\)"),
        ("absent.jpg", fundusd.UnreadableError, "No such file"),
        (np.full((300, 300, 3), 99, np.uint8), fundusd.SkippedPhotographError, "grey"),
    ],
)
def test_analyze_with_invalid_image_raises_error_that_names_cause(
    image, expected_error, expected_message, quick_bundle
):
    with pytest.raises(expected_error, match=expected_message):
        fundusd.analyze(image, bundle=quick_bundle)
