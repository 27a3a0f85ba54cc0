"""Write `models/model.pt`, the state dict of `monai_bundle.module.BayesianDenseFCN`."""

import io
from collections.abc import Mapping

import numpy as np
import torch

from monai_bundle.manifest import SEGMENTATION_BRANCHES, SHIPPED, WORKFLOW_CONFIG_PATHS, Bundle


def write_model_file(bundle: Bundle) -> None:
    """Move the weights of SEGMENTATION_BRANCHES into `model.pt`, from any `models/BRANCH.safetensors`.

    A 0.1.0 bundle also gets the shipped MONAI workflows: its own `inference.json` loads the shipped calibration.
    """
    state_dict: dict[str, torch.Tensor] = {}
    for branch_name in SEGMENTATION_BRANCHES:
        tensors = _share_storage(bundle.read_branch_weights(branch_name))
        state_dict |= {f"{branch_name}.{key}": tensor for key, tensor in tensors.items()}
    if not bundle.model_file_path.exists():
        for path in WORKFLOW_CONFIG_PATHS:
            (bundle.root / path).parent.mkdir(exist_ok=True)
            (bundle.root / path).write_bytes((SHIPPED / path).read_bytes())
    # Saved to a path, the archive would contain the file's name.
    buffer = io.BytesIO()
    torch.save(state_dict, buffer)
    bundle.model_file_path.write_bytes(buffer.getvalue())
    for branch_name in SEGMENTATION_BRANCHES:
        bundle.get_model_path(branch_name, "safetensors").unlink(missing_ok=True)


def _share_storage(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """Return views of one storage for each dtype. A zip record for each tensor would add 0.5 MB."""
    tensors: dict[str, torch.Tensor] = {}
    for dtype in sorted({array.dtype.name for array in arrays.values()}):
        keys = sorted(key for key, array in arrays.items() if array.dtype.name == dtype)
        storage = torch.from_numpy(np.concatenate([arrays[key].ravel() for key in keys]))
        chunks = storage.split([arrays[key].size for key in keys])
        tensors |= {key: chunk.view(arrays[key].shape) for key, chunk in zip(keys, chunks, strict=True)}
    return tensors
