import cv2
import numpy as np
import pytest

from monai_bundle.transforms.geometry import Circle, CropTransform, ImagePyramid, Point


@pytest.mark.parametrize("grid_diameter", [128, 2048])
def test_crop_transform_between_grids_preserves_centroid(grid_diameter):
    source = np.zeros((600, 900), np.uint8)
    source[380:421, 480:521] = 255
    expected = Point(500, 400)
    crop = CropTransform.from_circle(Circle(Point(430, 310), 700), source.shape, grid_diameter)
    inner_crop = CropTransform.from_circle(Circle(Point(520, 390), 200), source.shape, 160)
    grid_image = crop.crop_and_resize(source)
    assert crop.fit_circle(grid_image > 127).centre.distance_to(expected) < 700 / grid_diameter / 2
    assert inner_crop.fit_circle(crop.resample_to(grid_image, inner_crop) > 127).centre.distance_to(expected) < 1
    rows, columns = np.nonzero(crop.pad_to_source(crop.resize_to_crop(grid_image), source.shape) > 127)
    assert (columns.mean(), rows.mean()) == pytest.approx((expected.x, expected.y), abs=0.5)


@pytest.mark.parametrize("grid_diameter", [48, 112, 160, 336, 448])
@pytest.mark.parametrize("centre", [Point(501.3, 420.6), Point(880, 790)])
def test_crop_and_resize_at_odd_size_and_offset_samples_the_stated_positions(grid_diameter, centre):
    rows, columns = np.indices((1003, 1211))
    # A sawtooth of slope 2, so that a shift of one source pixel is visible in uint8.
    source = np.dstack([columns * 2 % 256, rows * 2 % 256, rows * 0]).astype(np.uint8)
    crop = CropTransform.from_circle(Circle(centre, 777), source.shape, grid_diameter)

    grid_image = crop.crop_and_resize(source)

    expected_x = np.array([crop.to_source(Point(x, 0)).x for x in range(crop.shape[1])]) * 2 % 256
    expected_y = np.array([crop.to_source(Point(0, y)).y for y in range(crop.shape[0])]) * 2 % 256
    for actual, expected in ((grid_image[3, :, 0], expected_x), (grid_image[:, 3, 1], expected_y)):
        assert abs(np.median((actual - expected)[np.abs(expected - 128) < 60])) < 1
    assert np.array_equal(crop.crop_and_resize(ImagePyramid(source)), grid_image)


@pytest.mark.parametrize("crop_shape", [(61, 93), (129, 257), (333, 677), (1001, 2003)])
def test_map_to_source_with_sparse_support_matches_resizing_the_whole_map(crop_shape):
    crop = CropTransform(7, 13, *crop_shape, (128, 256))
    grid_map = (np.random.default_rng(0).random(crop.shape) < 0.002).astype(np.uint8) * 255
    grid_map[[0, 31, 32, -1], [0, 100, 200, -1]] = 255
    source_shape = (crop.height + 20, crop.width + 13)
    output = np.zeros(source_shape, np.uint8)

    crop.map_to_source(lambda levels: levels, [grid_map], grid_map > 0, output)

    assert cv2.absdiff(output, crop.pad_to_source(crop.resize_to_crop(grid_map), source_shape)).max() <= 2
