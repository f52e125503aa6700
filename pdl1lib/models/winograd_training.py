"""Winograd's method for a network in fp32 training, gradients included. The network itself is not changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pdl1lib.models.winograd import (
    KERNEL_TRANSFORM_2D,
    OUTPUT_TRANSFORM,
    WinogradConv2d,
    is_winograd_applicable,
    split_into_cache_blocks,
    transform_input_windows,
)

MIN_PIXELS = 1024  # in a batch of feature maps: with fewer, transforming the kernels costs what is saved


class WinogradTraining(TorchFunctionMode):
    """Within this context, eligible `conv2d` calls use Winograd's algorithm."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and not kwargs and is_winograd_applicable(args[1], args[3:], torch.float32):
            count, _, height, width = args[0].shape
            if min(height, width) >= 4 and count * height * width >= MIN_PIXELS:
                return _WinogradConvolution.apply(*args[:3])
        return function(*args, **kwargs or {})


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tiles: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(tiles, weight)
        return WinogradConv2d(weight, bias)(tiles)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        """The input's gradient is a convolution by the flipped kernel. Its windows give the weight's gradient too."""
        tiles, weight = context.saved_tensors
        flipped = WinogradConv2d(weight.transpose(0, 1).flip(2, 3))
        input_gradient, kernel_gradients = torch.empty_like(tiles), weight.new_empty(36, *weight.shape[:2])
        for index, (block, inputs, target) in enumerate(split_into_cache_blocks(gradient, tiles, input_gradient)):
            values = transform_input_windows(block)
            target.copy_(flipped.compute_outputs(values, block.shape))
            kernel_gradients.baddbmm_(values.mT, _transform_output_blocks(inputs), beta=min(index, 1))
        weight_gradient = (KERNEL_TRANSFORM_2D.flip(1).T @ kernel_gradients.flatten(1)).T.reshape(weight.shape)
        return input_gradient, weight_gradient, gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None


def _transform_output_blocks(block: Tensor) -> Tensor:
    """(36, blocks, channels): the transpose of the step from 36 products to a 4 by 4 block of outputs."""
    _, height, width, channels = block.shape
    if height % 4 or width % 4:
        block = functional.pad(block, (0, 0, 0, -width % 4, 0, -height % 4))
    blocks = block.unfold(1, 4, 4).unfold(2, 4, 4).permute(4, 5, 0, 1, 2, 3)
    return (OUTPUT_TRANSFORM.T @ (OUTPUT_TRANSFORM.T @ blocks.reshape(4, -1)).view(6, 4, -1)).view(36, -1, channels)
