"""Augmentation with independent random parameters for each tile, computed for a whole batch on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur

from pdl1lib.params.models import AugmentationConfig

RGB_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def augment_tiles(tiles: Tensor, config: AugmentationConfig) -> Tensor:
    """Tiles (n, 3, h, w) in [0, 1], randomly warped and colour-jittered with torch's global generator."""
    tiles = _apply_color_jitter(_apply_random_affine(tiles, config), config)
    if config.blur:
        blurred = gaussian_blur(tiles, [5, 5], [1.0, 1.0])
        tiles = torch.where(_draw_tile_mask(tiles, config.blur), blurred, tiles)
    if config.noise:
        salt_and_pepper = torch.rand_like(tiles[:, :1])
        noisy = (
            (tiles + 0.03 * torch.randn_like(tiles))
            .masked_fill(salt_and_pepper < 0.002, 0)
            .masked_fill(salt_and_pepper > 0.998, 1)
        )
        tiles = torch.where(_draw_tile_mask(tiles, config.noise), noisy, tiles)
    return tiles.clamp_(0, 1)


def _apply_random_affine(tiles: Tensor, config: AugmentationConfig) -> Tensor:
    """Rotation, flip and crop as one resampling. Out-of-bounds pixels use reflection padding."""
    count = len(tiles)
    turns = torch.rand(count) if config.rotation else torch.randint(4, (count,)) / 4
    crop_scale = 1 - (1 - config.crop) * torch.rand(count)
    linear = _build_rotation_matrices(turns) * crop_scale[:, None, None]
    linear[:, :, 0] *= torch.randint(2, (count, 1)) * 2 - 1
    shift = (1 - crop_scale)[:, None, None] * (2 * torch.rand(count, 2, 1) - 1)
    affine = torch.cat([linear, shift], dim=2).to(tiles.device, non_blocking=True)
    grid = functional.affine_grid(affine, list(tiles.shape), align_corners=False)
    return functional.grid_sample(tiles, grid, padding_mode="reflection", align_corners=False)


def _apply_color_jitter(tiles: Tensor, config: AugmentationConfig) -> Tensor:
    """Brightness, contrast, saturation and hue as one matrix per tile: hue rotates the YIQ chroma plane."""
    count = len(tiles)
    brightness, contrast, saturation, hue = (
        limit * (2 * torch.rand(count, 1, 1) - 1)
        for limit in (config.brightness, config.contrast, config.saturation, config.hue)
    )
    in_yiq = torch.eye(3).repeat(count, 1, 1)
    in_yiq[:, 1:, 1:] = _build_rotation_matrices(hue.flatten()) * (1 + saturation)
    matrix = RGB_TO_YIQ.inverse() @ in_yiq @ RGB_TO_YIQ * (1 + brightness) * (1 + contrast)
    mean_luma = (tiles.mean(dim=(2, 3)) @ RGB_TO_YIQ[0].to(tiles.device, non_blocking=True)).view(count, 1, 1)
    offset = mean_luma * (-(1 + brightness) * contrast).to(tiles.device, non_blocking=True)
    jittered = torch.baddbmm(offset, matrix.to(tiles.device, non_blocking=True), tiles.flatten(2))
    return jittered.view(tiles.shape)


def _build_rotation_matrices(turns: Tensor) -> Tensor:
    cos, sin = torch.cos(2 * math.pi * turns), torch.sin(2 * math.pi * turns)
    return torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)


def _draw_tile_mask(tiles: Tensor, probability: float) -> Tensor:
    return (torch.rand(len(tiles), 1, 1, 1) < probability).to(tiles.device, non_blocking=True)
