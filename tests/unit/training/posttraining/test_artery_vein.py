import cv2
import numpy as np
import pytest
import torch

from monai_bundle.postprocessing.artery_vein import extract_graph_features, refine_artery_vein
from training.posttraining.artery_vein import GraphTrainingSample, SparseSolveFunction, fit_artery_vein_model


def draw_crossing_vessels(seed):
    """Return artery, vein and vessel probabilities, and the true artery and vein masks, of two crossing vessels.

    The predicted class is confidently correct at one end of each vessel, and narrowly wrong at the other.
    """
    masks = np.zeros((2, 160, 160), np.uint8)
    start, end = np.random.default_rng(seed).integers(30, 130, 2).tolist()
    cv2.line(masks[seed % 2], (5, start), (154, end), 1, 4)
    cv2.line(masks[1 - seed % 2], (end, 5), (start, 154), 1, 4)
    true_class_probability = np.where(np.indices((160, 160)).max(0) < 125, 0.97, 0.4)
    maps = np.where(masks.all(0), 1, masks * true_class_probability + masks[::-1] * (1 - true_class_probability))
    return [np.uint8(250 * probability) for probability in (*maps, masks.any(0))], masks > 0


def create_graph_sample(seed):
    maps, masks = draw_crossing_vessels(seed)
    features = extract_graph_features(*maps)
    is_artery, is_vein = (mask[features.pixel_coordinates] for mask in masks)
    is_scored = is_artery ^ is_vein
    return GraphTrainingSample(features, torch.from_numpy(is_scored), torch.from_numpy(is_artery[is_scored]).float())


@pytest.fixture(scope="module")
def model():
    return fit_artery_vein_model([create_graph_sample(seed) for seed in range(12)], seed=0)


def test_refine_artery_vein_uncertain_segment_takes_class_of_its_vessel(model):
    (artery, vein, vessel), masks = draw_crossing_vessels(50)

    def compute_accuracy(artery, vein):
        return ((artery > vein) == masks[0])[masks[0] ^ masks[1]].mean()

    refined_artery, refined_vein = refine_artery_vein(model, artery, vein, vessel)

    assert compute_accuracy(artery, vein) < 0.85 < 0.97 < compute_accuracy(refined_artery, refined_vein)
    assert np.abs(refined_artery.astype(int) + refined_vein - artery - vein).max() <= 1
    is_crossing = masks.all(0)
    assert min(refined_artery[is_crossing].min(), refined_vein[is_crossing].min()) > 200


def test_refine_artery_vein_no_vessels_returns_zeros(model):
    zeros = np.zeros((64, 64), np.uint8)
    assert not np.any(refine_artery_vein(model, zeros, zeros, zeros))


def test_sparse_solve_gradient_matches_finite_differences():
    torch.manual_seed(0)
    edges = np.array([[0, 1, 0], [1, 2, 3]])
    weights = [(torch.rand(size, dtype=torch.float64) + 0.1).requires_grad_() for size in (4, 4, 3, 3)]
    assert torch.autograd.gradcheck(lambda *inputs: SparseSolveFunction.apply(edges, *inputs), weights)
