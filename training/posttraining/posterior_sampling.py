"""Draw weight samples from a finished run, by each of the posterior methods."""

import copy
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from monai_bundle.manifest import SamplingMethod
from monai_bundle.networks.backbones.base import DropoutConv2d
from monai_bundle.networks.dense_fcn import DenseFCN
from monai_bundle.networks.ensemble import PosteriorEnsemble
from training.data.dataloader import iterate_batches
from training.data.patch_sampler import PatchSampler
from training.engine.swag import assign_parameters
from training.engine.trainer import Trainer
from training.recipe import Recipe

# Batches used to recompute the batch norm statistics of the SWA mean, and of each SWAG sample.
SWA_BATCH_NORM_BATCH_COUNT = 150
SWAG_BATCH_NORM_BATCH_COUNT = 30


def list_supported_methods(recipe: Recipe) -> list[SamplingMethod]:
    """List the methods by which a run of `recipe` can be sampled."""
    dropout_methods: list[SamplingMethod] = ["dropout", "swa-dropout"] if recipe.network.dropout else []
    full_swag_methods: list[SamplingMethod] = ["swag-diagonal", "swag"] if recipe.needs_full_covariance else []
    return ["single", "swa", *dropout_methods, *full_swag_methods, "swag-head"]


def sample_posterior(
    trainer: Trainer, sampler: PatchSampler, method: SamplingMethod, sample_count: int
) -> PosteriorEnsemble:
    """Return an ensemble of `sample_count` weight samples, or of one for "single" and "swa"."""
    member_count = 1 if method in ("single", "swa") else sample_count
    ensemble = PosteriorEnsemble(trainer.recipe.network, member_count, method).eval()
    backbones = [ensemble.trunk, *ensemble.other_trunks]
    for index, network in enumerate(islice(_sample_networks(trainer, sampler, method), member_count)):
        ensemble.heads[index].load_state_dict(network.head.state_dict())
        if index < len(backbones):
            backbones[index].load_state_dict(network.trunk.state_dict())
    return ensemble


def iterate_final_images(trainer: Trainer, sampler: PatchSampler, max_batch_count: int) -> Iterator[Tensor]:
    """Yield image batches with the patch configuration that applied at the end of training."""
    steps = range(trainer.step, trainer.step + min(max_batch_count, trainer.step))
    return (batch.image for batch in iterate_batches(sampler, steps, trainer.progress, trainer.device))


def _sample_networks(trainer: Trainer, sampler: PatchSampler, method: SamplingMethod) -> Iterator[DenseFCN]:
    """Yield networks indefinitely."""

    def build_network(weights: Tensor, batch_count: int) -> DenseFCN:
        network: DenseFCN = copy.deepcopy(trainer.network)
        assign_parameters(network, weights)
        # Batch norm statistics must match inference, so dropout stays on only if the samples use it.
        if method != "swa-dropout":
            for layer in _list_dropout_layers(network):
                layer.dropout_rate = 0
        update_bn(iterate_final_images(trainer, sampler, batch_count), network)
        return network

    seed = trainer.recipe.seed
    if method in ("swag", "swag-diagonal"):
        for weights in trainer.swag.sample_networks(seed, low_rank=method == "swag"):
            yield build_network(weights, SWAG_BATCH_NORM_BATCH_COUNT)
    if method in ("single", "dropout"):
        base_network = trainer.network
    else:
        base_network = build_network(trainer.swag.mean, SWA_BATCH_NORM_BATCH_COUNT)
    head_samples = trainer.swag.sample_heads(seed, trainer.recipe.swag_head_scale)
    generator = torch.Generator().manual_seed(seed)
    while True:
        network = copy.deepcopy(base_network)
        if method == "swag-head":
            assign_parameters(network.head, next(head_samples))
        if method in ("dropout", "swa-dropout"):
            for layer in _list_dropout_layers(network):
                layer.apply_dropout_to_weights(generator)
        yield network


def _list_dropout_layers(network: DenseFCN) -> list[DropoutConv2d]:
    return [layer for layer in network.modules() if isinstance(layer, DropoutConv2d)]
