import numpy as np
import pytest

from training.data.augmentation import Patch, apply_glare, simulate_low_resolution


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def image(rng):
    """Noise, with the first 16 columns outside the field of view."""
    image = np.zeros((64, 64, 3), np.float32)
    image[:, 16:] = rng.normal(size=(64, 48, 3))
    return image


def test_simulate_low_resolution_noise_is_smoothed_within_field_of_view(image, rng):
    augmented = simulate_low_resolution(image, rng)

    assert np.diff(augmented, axis=0).std() < np.diff(image, axis=0).std() / 2
    assert not augmented[:, :16].any()


def test_apply_glare_brightens_and_crops_image_with_its_target(image, rng):
    target = (image != 0).any(-1, keepdims=True).astype(np.float32)

    patches = [apply_glare(Patch(image, target, target), rng) for _ in range(20)]

    assert max(patch.image.mean() for patch in patches) > 0.05
    assert min(patch.target.sum() for patch in patches) < target.sum()
    for patch in patches:
        assert np.array_equal(patch.target[..., 0] > 0, patch.image.any(-1))
        assert not patch.image[:, :16].any()
