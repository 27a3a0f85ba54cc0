"""Initial network weights: from a bundle's branch, or from a pretrained encoder."""

from collections.abc import Mapping

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from monai_bundle.manifest import Bundle
from monai_bundle.networks.dense_fcn import DenseFCN
from monai_bundle.networks.ensemble import PosteriorEnsemble
from training.engine.swag import assign_parameters, flatten_parameters
from training.errors import TrainingError

ENCODER_PREFIX = "trunk.encoder."
"""The prefix of the encoder's keys in a DenseFCN's state dict."""


def load_matching_weights(network: DenseFCN, weights: Mapping[str, Tensor]) -> None:
    """Load each tensor of `weights` whose name and shape match one of the network's."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    matching_weights = {name: tensor for name, tensor in weights.items() if shapes.get(name) == tensor.shape}
    if not matching_weights:
        raise TrainingError("None of the initial weights has the name and shape of a tensor of the recipe's network.")
    network.load_state_dict(matching_weights, strict=False)


def read_bundle_weights(bundle: Bundle, branch_name: str) -> dict[str, Tensor]:
    """Reduce a branch's ensemble to the state dict of a single DenseFCN."""
    if branch_name not in bundle.branches:
        raise TrainingError(f'The bundle in {bundle.root} has no "{branch_name}" branch to start from.')
    ensemble = PosteriorEnsemble.from_bundle(bundle, branch_name)
    network = DenseFCN(bundle.branches[branch_name].network)
    network.trunk = ensemble.trunk
    # Heads that share a backbone are antithetic pairs, so their mean is the SWA head.
    heads = [flatten_parameters(head) for head in ensemble.heads]
    assign_parameters(network.head, heads[0] if ensemble.other_trunks else torch.stack(heads).mean(0))
    return network.state_dict()


def read_pretrained_weights(model: str) -> dict[str, Tensor]:
    """Read encoder weights under DenseFCN's keys. `model` is a .safetensors path or a Hugging Face repository."""
    weights = download_weights(model)
    return {ENCODER_PREFIX + name.removeprefix("features."): tensor for name, tensor in weights.items()}


def download_weights(model: str) -> dict[str, Tensor]:
    """Read a .safetensors file, or that of a Hugging Face repository."""
    try:
        return load_file(model if model.endswith(".safetensors") else hf_hub_download(model, "model.safetensors"))
    except OSError as error:
        raise TrainingError(
            f'pretrained = "{model}" could not be loaded. Without network access, set it to a .safetensors file,'
            " or start --from a bundle."
        ) from error
