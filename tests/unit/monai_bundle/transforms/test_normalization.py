import numpy as np

from daemon.demo.synthetic_studies import load_retina_image
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.normalization import PreprocessingConfig


def test_normalize_image_at_half_exposure_is_nearly_unchanged():
    config = PreprocessingConfig("field", 256, 0.03)
    pixels = load_retina_image()
    field_of_view = find_field_of_view(pixels)
    crop = config.create_crop(field_of_view.circle, pixels.shape)
    fov_mask = field_of_view.create_mask(crop)
    bright, dim = (config.normalize_image(crop.crop_and_resize(image), fov_mask) for image in (pixels, pixels // 2))
    assert np.abs(bright - dim).mean() < 0.15 * np.abs(bright).mean()


def test_get_padded_shape_for_landscape_fields_gives_few_shapes_that_contain_the_grid():
    config = PreprocessingConfig("field", 1280)
    grid_shapes = [(rows, columns) for rows in range(640, 1281, 16) for columns in (1248, 1264, 1280)]
    padded_shapes = [config.get_padded_shape(shape) for shape in grid_shapes]
    assert len(set(padded_shapes)) == 6
    assert (np.array(padded_shapes) >= grid_shapes).all()
