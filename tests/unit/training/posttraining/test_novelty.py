import numpy as np

from monai_bundle.inference.novelty import compute_subspace_distance
from training.posttraining.novelty import fit_familiar_subspace, fit_max_familiar_distance


def test_subspace_distance_despite_ungradable_outliers_separates_new_camera_from_unrelated_image():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(4, 400))

    def sample_camera(count, noise=0.3):
        camera_offset = rng.normal(0, 0.2, 400)
        return (20 + rng.normal(size=(count, 4)) @ basis + camera_offset + rng.normal(0, noise, (count, 400))) ** 2

    features = np.vstack([*(sample_camera(100) for _ in range(3)), sample_camera(9, noise=2)])
    dataset_names = np.array([*"a" * 100, *"b" * 100, *"c" * 100, *"abc" * 3])
    subspace = fit_familiar_subspace(features)
    max_distance = fit_max_familiar_distance(features, dataset_names, np.arange(len(features)) < 300)

    assert np.mean([compute_subspace_distance(row, subspace) > max_distance for row in sample_camera(200)]) < 0.03
    assert all(compute_subspace_distance(row, subspace) > max_distance for row in sample_camera(20, noise=1))
