import numpy as np
import pytest
from PIL import Image

from training.data.datasets import load_dataset
from training.evaluation.metrics import PixelHistogram, compute_vessel_metrics

ARTERY_MASK = np.bool_([[1, 1, 0, 0, 1, 1, 0]])
VEIN_MASK = np.bool_([[0, 1, 0, 1, 1, 0, 0]])


@pytest.fixture
def ground_truth(tmp_path):
    """One row of pixels in RITE's colour coding."""
    artery, vein, crossing, unclassified, background = (255, 0, 0), (0, 0, 255), (0, 255, 0), (255,) * 3, (0,) * 3
    image = Image.fromarray(np.uint8([[artery, artery, artery, vein, crossing, unclassified, background]]))
    for split in ("training", "test"):
        for subdirectory in ("images", "av"):
            directory = tmp_path / "rite" / split / subdirectory
            directory.mkdir(parents=True)
            image.save(directory / "1.png")
    return load_dataset(tmp_path, "rite")[0].read_ground_truth()


def test_vessel_metrics_crossing_and_unclassified_pixels_follow_published_protocol(ground_truth):
    assert compute_vessel_metrics(ARTERY_MASK, VEIN_MASK, ground_truth) == pytest.approx(
        {"vessel Dice": 10 / 11, "artery Dice": 6 / 7, "vein Dice": 4 / 5, "artery/vein accuracy": 2 / 3}
    )


def test_pixel_histogram_known_pixels_gives_analytic_metrics(ground_truth):
    probability = np.uint8([[255, 204, 0, 51, 255, 255, 0]])
    metrics = PixelHistogram.from_prediction(probability, ARTERY_MASK, ground_truth["artery"]).compute_metrics()
    assert [metrics[name] for name in ("sensitivity", "PPV", "PR-AUC", "ECE")] == pytest.approx([0.75, 1, 11 / 12, 0.1])
