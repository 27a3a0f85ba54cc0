"""The encoder of an image-level classifier: illumination correction, a timm backbone and pooling."""

from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.manifest import CLASSIFIER_HEADS_KEY, Bundle

BACKGROUND_STRIDE = 16
BRIGHTNESS_OFFSET = 10
"""Added to the mean level before dividing by it, so that a very dark photograph keeps its low contrast."""
POOLING_EXPONENT = 3
"""Generalised mean pooling lets one small lesion outweigh a large healthy area."""


def correct_illumination(images: Tensor) -> Tensor:
    """Amplify local detail, and attenuate the illumination and the colour cast.

    Args:
        images: Shape (batch, 3, size, size), 0 to 255. All channels are 0 outside the field of view only.

    Returns:
        The same shape, from -4 to 4, and 0 outside the field of view.
    """
    fov_mask = (images.amax(1, keepdim=True) > 0).to(images.dtype)
    coarse = functional.avg_pool2d(torch.cat([images, fov_mask], 1), BACKGROUND_STRIDE)
    totals = coarse.mean((2, 3), keepdim=True)
    mean_colour = totals[:, :3] / (totals[:, 3:] + 1e-4)
    brightness = mean_colour.mean(1, keepdim=True)
    blurred = functional.avg_pool2d(coarse, 3, 1, 1)
    blurred = functional.interpolate(blurred, scale_factor=float(BACKGROUND_STRIDE), mode="bilinear")
    background = blurred[:, :3] / (blurred[:, 3:] + 1e-4)
    contrast = 12 * (images - background) + 2 * (background - mean_colour) + 0.5 * (mean_colour - brightness)
    return 4 * torch.tanh(contrast / (4 * (brightness + BRIGHTNESS_OFFSET))) * fov_mask


class ClassifierEncoder(nn.Module):
    """Maps images to the feature vectors that a classifier's linear heads read."""

    def __init__(self, architecture: str, drop_path_rate: float = 0) -> None:
        # Importing timm takes seconds, and training a segmentation branch does not need it.
        import timm

        super().__init__()
        self.backbone = timm.create_model(
            architecture, num_classes=0, global_pool="", bn_eps=1e-3, drop_path_rate=drop_path_rate
        )
        self.feature_count: int = self.backbone.num_features  # type: ignore[assignment]

    @classmethod
    def from_bundle(cls, bundle: Bundle, name: str) -> Self:
        encoder = cls(bundle.classifiers[name].architecture)
        with bundle.translate_load_errors(name):
            weights = load_file(bundle.get_classifier_path(name, "safetensors"))
            del weights[CLASSIFIER_HEADS_KEY]
            encoder.load_state_dict(weights)
        return encoder.eval().requires_grad_(False)

    def forward(self, image: Tensor) -> Tensor:
        """Return shape (batch, feature_count), for images as `correct_illumination` takes them."""
        corrected = correct_illumination(image).contiguous(memory_format=torch.channels_last)
        feature_maps: Tensor = self.backbone(corrected).float()
        return feature_maps.clamp(min=1e-3).pow(POOLING_EXPONENT).mean((2, 3)).pow(1 / POOLING_EXPONENT)
