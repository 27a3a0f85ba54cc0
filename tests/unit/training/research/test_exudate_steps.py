import cv2
import numpy as np
import pytest
from PIL import Image

from monai_bundle.transforms.geometry import Point
from tests.support.exudate_images import HEALTHY_IMAGE
from training.errors import TrainingError
from training.research.exudates.clustering import fit_fuzzy_k_means, select_bright_and_yellow
from training.research.exudates.colour_spaces import apply_decorrelation_stretch
from training.research.exudates.detector import load_detector
from training.research.exudates.evaluation import count_regions
from training.research.exudates.features import extract_published_features
from training.research.exudates.image_files import assign_mask_paths, read_photograph
from training.research.exudates.optic_disc import (
    locate_disc_by_brightness,
    locate_disc_by_vessel_density,
    segment_vessels,
)
from training.research.exudates.preprocessing import preprocess_image
from training.research.exudates.regions import Regions


def test_fuzzy_k_means_weighted_points_converges_to_weighted_means():
    centres = fit_fuzzy_k_means(np.array([[0.0], [1], [100], [101]]), np.array([3, 1, 1, 1]), np.array([[40.0], [60]]))
    assert centres[:, 0] == pytest.approx([0.25, 100.5], abs=0.01)


def test_colour_selection_both_spaces_select_yellow_cluster():
    colours = np.repeat([(90, 20, 20), (150, 70, 40), (200, 110, 60), (240, 220, 90)], [200, 300, 300, 200], 0)
    for is_selected in select_bright_and_yellow(colours.astype(np.uint8)):
        assert np.array_equal(is_selected, colours[:, 1] == 220)


def test_decorrelation_stretch_retina_colours_preserves_means_and_variances():
    colours = HEALTHY_IMAGE[300:600:4, 100:700:4].reshape(-1, 3)
    stretched = apply_decorrelation_stretch(colours, colours).astype(float)
    assert np.corrcoef(stretched.T) == pytest.approx(np.eye(3), abs=0.01)
    assert stretched.mean(0) == pytest.approx(colours.mean(0), rel=0.01)
    assert stretched.std(0) == pytest.approx(colours.std(0), rel=0.01)


def test_disc_location_with_brighter_plaque_is_at_vessel_convergence():
    pixels = cv2.circle(np.zeros((600, 600, 3), np.uint8), (300, 300), 290, (180, 90, 40), -1)
    cv2.circle(pixels, (170, 300), 35, (220, 150, 80), -1)
    cv2.circle(pixels, (460, 300), 35, (255, 230, 110), -1)
    for angle in np.arange(10) * np.pi / 5 + 0.3:
        cv2.line(pixels, (170, 300), (int(170 + 140 * np.cos(angle)), int(300 + 140 * np.sin(angle))), (120, 30, 20), 4)
    image = preprocess_image(pixels)
    vessel_mask = segment_vessels(image)
    for centre in (locate_disc_by_vessel_density(vessel_mask), locate_disc_by_brightness(vessel_mask, image)):
        assert image.crop.to_source(centre).distance_to(Point(170, 300)) < 35


def test_published_features_rectangle_match_analytic_values():
    pixels = np.zeros((1152, 1152, 3), np.uint8)
    pixels[286:291, 860:869] = (255, 204, 0)
    area, perimeter, circularity, _, _, _, hue, intensity, green, deviation, x, y = np.concatenate(
        extract_published_features(Regions(pixels[..., 0] > 0), pixels)
    )
    assert np.exp([area, perimeter]) == pytest.approx([45, 28])
    assert circularity == pytest.approx(4 * np.pi * 45 / 28**2)
    assert [hue, intensity, green, deviation, x, y] == pytest.approx([228 / 360, 0.6, 0.8, 0, 0.25, -0.25], abs=1e-4)


def test_load_detector_invalid_file_raises_with_path(tmp_path):
    (tmp_path / "notes").write_text("not arrays")
    with pytest.raises(TrainingError, match="notes is not a classifier"):
        load_detector(tmp_path / "notes")


def test_region_metrics_pooled_counts_follow_published_equations():
    is_exudate, is_selected = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [3, 1, 2, 14], 0).astype(bool).T
    annotations = Regions(np.array([[1, 1, 0, 1, 0, 1]], bool))
    counts = count_regions(is_exudate, is_selected, np.array([[0, 1, 1, 0, 0, 0]], bool), annotations)
    metrics = (counts + counts).compute_metrics()
    assert list(metrics.values()) == pytest.approx([3 / 4, 14 / 16, 3 / 5, 14 / 15, 17 / 20, 1 / 3])


def test_assign_mask_paths_name_collisions_overwrite_nothing(tmp_path):
    paths = [tmp_path / name for name in ("a/eye.jpg", "b/EYE.tif", "eye-2.jpg", "out/own.png", "a/eye.jpg")]
    names = [mask_path.name for mask_path in assign_mask_paths(paths, tmp_path / "out").values()]
    assert names == ["eye.png", "EYE-3.png", "eye-2.png", "own-2.png"]


def test_read_photograph_rotated_transparent_or_16_bit_returns_same_pixels(tmp_path):
    pixels = HEALTHY_IMAGE[:600:3, ::3]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "rotated.png", exif=exif)
    is_black = pixels.max(2, keepdims=True) < 3
    Image.fromarray(np.where(is_black, np.uint8([0, 0, 255, 0]), np.insert(pixels, 3, 255, 2))).save(tmp_path / "a.png")
    for name, scale in (("16.tif", 257), ("12.png", 16)):
        cv2.imwrite(str(tmp_path / name), pixels[..., ::-1].astype(np.uint16) * scale)
    for path in tmp_path.iterdir():
        assert np.abs(read_photograph(path).astype(int) - pixels).max() < 3, path.name
