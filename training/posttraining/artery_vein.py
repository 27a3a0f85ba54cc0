"""Fit the two MLPs of the artery/vein graph model, on a trained branch's predictions for its training images."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.manifest import ArteryVeinModel, BranchConfig
from monai_bundle.networks.ensemble import PosteriorEnsemble
from monai_bundle.postprocessing.artery_vein import (
    GraphWeights,
    VesselGraphFeatures,
    extract_graph_features,
    factorize_system,
    predict_graph_weights,
)
from monai_bundle.structures import ARTERY, VEIN, VESSEL
from training.data.augmentation import apply_photometric_augmentation
from training.data.dataloader import create_input_batch
from training.data.patch_sampler import PatchSampler

STEPS_PER_IMAGE = 15
MAX_IMAGE_COUNT = 200
MAX_BLUR_SIGMA = 2


class GraphTrainingSample(NamedTuple):
    features: VesselGraphFeatures
    is_scored: Tensor
    """Boolean, for each of `features.pixel_coordinates`: whether the pixel enters the loss."""
    targets: Tensor
    """For each scored pixel, 1.0 for artery and 0.0 for vein."""


def generate_graph_samples(
    ensemble: PosteriorEnsemble, branch_config: BranchConfig, sampler: PatchSampler
) -> Iterator[GraphTrainingSample]:
    """Yield a sample for each training image that has artery and vein masks, up to MAX_IMAGE_COUNT."""
    rng = np.random.default_rng(sampler.recipe.seed)
    device = next(ensemble.parameters()).device
    calibration_table = torch.from_numpy(branch_config.build_calibration_table()).to(device)
    label_indices = [branch_config.network.labels.index(label) for label in (ARTERY.label, VEIN.label, VESSEL)]
    for source_index in rng.permutation(len(sampler.annotated_sources))[:MAX_IMAGE_COUNT]:
        source = sampler.annotated_sources[source_index]
        # Without augmentation, the branch makes too few errors on its own training images.
        image = apply_photometric_augmentation(source.get_normalized_image(), MAX_BLUR_SIGMA, rng)
        with torch.no_grad():
            probability = ensemble(create_input_batch(image, ensemble), calibration_table)[0][0].cpu().numpy()
        artery, vein, vessel = probability[label_indices] & source.fov_mask
        truths = (source.ground_truth[index] for index in label_indices[:2])
        masks = [truth.mask for truth in truths if truth and truth.mask is not None]
        if len(masks) == 2 and (features := extract_graph_features(artery, vein, vessel)):
            is_artery, is_vein = (mask[features.pixel_coordinates] > 127 for mask in masks)
            is_scored = (is_artery ^ is_vein) & (vessel[features.pixel_coordinates] > 127)
            if is_scored.any():
                targets = torch.from_numpy(is_artery[is_scored]).float()
                yield GraphTrainingSample(features, torch.from_numpy(is_scored), targets)


def fit_artery_vein_model(samples: list[GraphTrainingSample], seed: int) -> ArteryVeinModel:
    """Train the node and edge MLPs end to end, through the graph's linear system."""
    torch.manual_seed(seed)
    node_layers = _create_mlp(samples[0].features.node_features.shape[1], 16, 16, 4)
    edge_layers = _create_mlp(samples[0].features.edge_features.shape[1], 32, 32, 2)
    parameters = [*node_layers, *edge_layers]
    step_count = STEPS_PER_IMAGE * len(samples)
    optimiser = torch.optim.Adam(parameters)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, step_count, pct_start=0.1)
    for sample_index in torch.randint(len(samples), (step_count,)):
        features, is_scored, targets = samples[sample_index]
        inputs = map(torch.from_numpy, (features.node_features, features.edge_features, features.artery_logit))
        weights = predict_graph_weights(node_layers, edge_layers, *inputs)
        node_logits = SparseSolveFunction.apply(features.edges, *weights[:4])
        node_indices = torch.from_numpy(features.nearest_node)[is_scored]
        residuals = torch.from_numpy(features.pixel_residual)[is_scored]
        pixel_logits = node_logits[node_indices] + weights.residual_scale[node_indices] * residuals
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(pixel_logits, targets).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimiser.step()
        scheduler.step()
    return ArteryVeinModel(node_layers=_serialize_layers(node_layers), edge_layers=_serialize_layers(edge_layers))


class SparseSolveFunction(torch.autograd.Function):
    """A differentiable solve of the graph's linear system, given its edges and the first four GraphWeights fields.

    The system is symmetric, so the backward pass reuses the forward pass's factorisation.
    """

    @staticmethod
    def forward(context: Any, edges: np.ndarray, *weights: Tensor) -> Tensor:
        unary_weight, target_logit, agreement, disagreement = (tensor.detach().numpy() for tensor in weights)
        context.edges = edges
        context.weights = GraphWeights(unary_weight, target_logit, agreement, disagreement, residual_scale=None)
        context.factorization = factorize_system(context.weights, edges)
        context.solution = context.factorization.solve(unary_weight * target_logit)
        return torch.from_numpy(context.solution).to(weights[0])

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (output_gradient,) = output_gradients
        start, end = context.edges
        solution = context.solution
        adjoint = context.factorization.solve(output_gradient.numpy())
        gradients = (
            adjoint * (context.weights.target_logit - solution),
            adjoint * context.weights.unary_weight,
            -(adjoint[start] - adjoint[end]) * (solution[start] - solution[end]),
            -(adjoint[start] + adjoint[end]) * (solution[start] + solution[end]),
        )
        return None, *(torch.from_numpy(gradient).to(output_gradient) for gradient in gradients)


def _create_mlp(*widths: int) -> list[Tensor]:
    """Create layers of shape (inputs + 1, outputs), whose last row is the bias."""
    return [
        ((2 * torch.rand(input_count + 1, output_count) - 1) / input_count**0.5).requires_grad_()
        for input_count, output_count in pairwise(widths)
    ]


def _serialize_layers(layers: list[Tensor]) -> list[list[list[float]]]:
    return [layer.double().round(decimals=4).tolist() for layer in layers]
