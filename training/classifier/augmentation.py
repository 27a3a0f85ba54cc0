"""Batched augmentation for the image-level classifiers. It runs on the training device."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def augment_images(images: Tensor, max_rotation_degrees: float) -> Tensor:
    """Simulate other cameras: geometry, aperture, colour response, illumination, sharpness and noise.

    Args:
        images: Shape (batch, 3, size, size), 0 to 255, and 0 outside the field of view. The result is the same.
    """
    images, fov_mask = _transform_geometry(images, max_rotation_degrees)
    images = (images / 255).clamp(min=1e-3) ** _sample_normal(images, 0.2).exp()
    gray = images.mean(1, keepdim=True)
    images = gray + (images - gray) * _sample_uniform(images, 0.6, 1.25)
    gains = (_sample_normal(images, 0.2) + _sample_normal(images, 0.1, channel_count=3)).exp()
    images = images * gains * (_sample_smooth_field(images) * _sample_uniform(images, 0, 0.3)).exp()
    # A negative weight sharpens.
    blur_weight = _sample_uniform(images, -1, 1) * _sample_bernoulli(images, 0.5)
    images = torch.lerp(images, _blur_within_mask(images, fov_mask, 3), blur_weight)
    noise = torch.randn_like(images) * _sample_uniform(images, 0, 0.012) * _sample_bernoulli(images, 0.3)
    return ((images + noise) * 255).clamp(1, 255) * fov_mask


def degrade_images(images: Tensor) -> Tensor:
    """Make images ungradable by defocus, and then by underexposure, overexposure or a shadow in some."""
    fov_mask = (images.amax(1, keepdim=True) > 0).to(images.dtype)
    kind = torch.randint(5, (len(images), 1, 1, 1), device=images.device)
    kernel_size = 2 * int(images.shape[-1] * (0.014 + 0.02 * float(torch.rand(())))) + 1
    defocused = _blur_within_mask(_blur_within_mask(images, fov_mask, kernel_size), fov_mask, kernel_size)
    brightness = images.sum((1, 2, 3), keepdim=True) / (3 * fov_mask.sum((1, 2, 3), keepdim=True) + 1)
    shadow = torch.sigmoid(6 * (_sample_smooth_field(images) - 0.7))
    degraded = torch.where(kind == 2, images * _sample_uniform(images, 1, 5) / (brightness + 1), defocused)
    degraded = torch.where(kind == 3, images * _sample_uniform(images, 350, 700) / (brightness + 1) + 60, degraded)
    degraded = torch.where(kind == 4, images * shadow, degraded)
    return (degraded + torch.randn_like(images) * _sample_uniform(images, 0, 2)).round().clamp(1, 255) * fov_mask


def _transform_geometry(images: Tensor, max_rotation_degrees: float) -> tuple[Tensor, Tensor]:
    """Rotate, mirror, zoom and shift, then cut the aperture of some images. Return the images and their masks."""
    angle = _sample_uniform(images, -1, 1).flatten() * math.radians(max_rotation_degrees)
    scale_x = _sample_uniform(images, 0.82, 1.1).flatten()
    scale_y = scale_x * _sample_uniform(images, 0.94, 1.06).flatten()
    scale_x = scale_x * (1 - 2 * _sample_bernoulli(images, 0.5).flatten())
    shift_x, shift_y = _sample_normal(images, 0.025, channel_count=2).flatten(1).T
    cosine, sine = angle.cos(), angle.sin()
    matrix = torch.stack([cosine * scale_x, -sine * scale_y, shift_x, sine * scale_x, cosine * scale_y, shift_y], 1)
    grid = functional.affine_grid(matrix.view(-1, 2, 3), list(images.shape), align_corners=False)
    source_mask = (images.amax(1, keepdim=True) > 0).to(images.dtype)
    warped = functional.grid_sample(torch.cat([images, source_mask], 1), grid, align_corners=False)
    distance = torch.linspace(-1, 1, images.shape[-1], device=images.device).abs()
    is_uncut = distance[:, None] < _sample_uniform(images, 0.75, 1.5)
    is_in_circle = distance[:, None].hypot(distance) < 1 + _sample_bernoulli(images, 0.4)
    fov_mask = ((warped[:, 3:] > 0.99) & is_uncut & is_in_circle).to(images.dtype)
    return warped[:, :3], fov_mask


def _blur_within_mask(images: Tensor, fov_mask: Tensor, kernel_size: int) -> Tensor:
    blurred = torch.cat([images * fov_mask, fov_mask], 1)
    blurred = functional.avg_pool2d(blurred, (kernel_size, 1), 1, (kernel_size // 2, 0))
    blurred = functional.avg_pool2d(blurred, (1, kernel_size), 1, (0, kernel_size // 2))
    return blurred[:, :3] / (blurred[:, 3:] + 1e-4)


def _sample_smooth_field(images: Tensor) -> Tensor:
    control_points = torch.randn(len(images), 1, 3, 3, device=images.device)
    return functional.interpolate(control_points, images.shape[-2:], mode="bicubic", align_corners=True)


def _sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, device=images.device)


def _sample_normal(images: Tensor, deviation: float, channel_count: int = 1) -> Tensor:
    return deviation * torch.randn(len(images), channel_count, 1, 1, device=images.device)


def _sample_bernoulli(images: Tensor, probability: float) -> Tensor:
    return (_sample_uniform(images, 0, 1) < probability).to(images.dtype)
