"""The whole bundle as one torch module. Every bundle's `configs/inference.json` names this import path."""

import traceback
from pathlib import Path
from typing import Self

import numpy as np
import torch
from monai.bundle.workflows import ConfigWorkflow
from monai.utils.misc import ensure_tuple
from monai.utils.type_conversion import convert_to_dst_type
from torch import Tensor, nn

from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.errors import BundleError
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import ACTIVATION_RANGE_SUFFIX, SEGMENTATION_BRANCHES, SHIPPED, Bundle
from monai_bundle.structures import STRUCTURES


def find_bundle_root() -> Path:
    """Return the root of the bundle whose configuration MONAI is evaluating. It is the default `bundle_root`.

    MONAI does not pass a configuration's path to its expressions, so the path is read from the call stack: from the
    workflow under `run`, and from the `config_file_` variable of the other commands, such as `verify_net_in_out`.

    Raises:
        BundleError: The caller is neither, as with a bare ConfigParser.
    """
    for frame, _ in traceback.walk_stack(None):
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow.config_root_path.resolve().parent
        if frame.f_globals.get("__name__") == "monai.bundle.scripts" and "config_file_" in frame.f_locals:
            return Path(ensure_tuple(frame.f_locals["config_file_"])[0]).parent.resolve().parent
    raise BundleError("The path of the configuration file is unknown. Set `bundle_root` to the bundle's directory.")


def _remove_activation_ranges(_module: nn.Module, state_dict: dict[str, Tensor], *_: object) -> None:
    """Let a strict `load_state_dict` accept `model.pt`, whose ranges only the int8 backend reads."""
    for key in [key for key in state_dict if key.endswith(ACTIVATION_RANGE_SUFFIX)]:
        del state_dict[key]


class BayesianDenseFCN(nn.Module):
    """The `network_def` of the MONAI bundle. Its state dict, `model.pt`, has the SEGMENTATION_BRANCHES.

    The calibration, and the `landmarks` branch that locates the disc and the fovea, are read from `bundle_root`.
    """

    def __init__(self, bundle_root: str | Path = SHIPPED) -> None:
        super().__init__()
        bundle = Bundle(Path(bundle_root))
        backend = TorchBackend(bundle)
        self.segmenter = Segmenter(bundle, backend)
        for name in SEGMENTATION_BRANCHES:
            self.add_module(name, backend.ensembles[name])
        # A bound method keeps the backend's other networks out of the state dict.
        self._move_backend = backend.to
        self.register_load_state_dict_pre_hook(_remove_activation_ranges)  # type: ignore[no-untyped-call]
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: `forward` has no gradient, and must not update the batch norm statistics."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """Segment RGB `images` of shape (batch, 3, rows, columns), with values in [0, 1].

        Returns:
            Shape (batch, 12, rows, columns), in [0, 1]: the probability of each of STRUCTURES, then the error
            probability, the epistemic uncertainty and the aleatoric uncertainty.
        """
        self._move_backend(next(self.parameters()))
        batch = (images * 255).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()
        outputs = []
        for pixels in batch:
            segmentation = self.segmenter.segment_image(pixels)
            uncertainty_maps = map(segmentation.resample_to_source, segmentation.compute_uncertainty_maps().values())
            outputs.append([*map(segmentation.compute_probability, STRUCTURES), *uncertainty_maps])
        # `convert_to_dst_type` copies the file name in the metadata, from which MONAI names the saved output.
        return convert_to_dst_type(np.array(outputs), images)[0] / 255
