"""3 × 3 convolutions by Winograd's minimal filtering algorithm F(4, 3).

Each transformed axis halves the multiplications and more than doubles the rounding error: fp32 uses two, bfloat16 one.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_CHANNELS = {torch.float32: 64, torch.bfloat16: 128}  # with fewer, the transforms cost what they save
MAX_HEIGHT = 64  # the transforms of one axis are dense, so their cost for each row grows with the height
CACHE_BLOCK_VALUES = 2**18  # input values per core and block, so that the transforms fit in the CPU cache
ROW_GEOMETRY = [0, 1], [1, 1], [1, 1], 1  # padding, stride, dilation, groups
# Polynomials are multiplied at these points and at infinity. They keep the data's transforms exact in bfloat16.
POINTS = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)
SCALES = torch.cat([(POINTS[:, None] - POINTS + torch.eye(5)).prod(1), torch.ones(1)])[:, None]


def _build_vandermonde(term_count: int) -> Tensor:
    """(6, terms): from a polynomial's coefficients to its values at the points."""
    return torch.cat([torch.linalg.vander(POINTS, N=term_count), torch.eye(term_count)[-1:]])


KERNEL_TRANSFORM = (_build_vandermonde(3) / SCALES).float()
KERNEL_TRANSFORM_2D = torch.kron(KERNEL_TRANSFORM, KERNEL_TRANSFORM)
INPUT_TRANSFORM = (_build_vandermonde(6).inverse().T * SCALES).round(decimals=6).float().contiguous()
OUTPUT_TRANSFORM = _build_vandermonde(4).T.float().contiguous()


def is_winograd_applicable(weight: Tensor, geometry: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """`geometry` is a convolution's stride, padding, dilation and groups."""
    is_supported = weight.shape[2:] == (3, 3) and geometry == ((1, 1), (1, 1), (1, 1), 1)
    return is_supported and weight.shape[1] >= MIN_CHANNELS[dtype]


def build_winograd_convolution(layer: nn.Conv2d, dtype: torch.dtype) -> "WinogradConv2d | WinogradConv1d | None":
    if not is_winograd_applicable(layer.weight, (layer.stride, layer.padding, layer.dilation, layer.groups), dtype):
        return None
    return WinogradConv2d(layer.weight, layer.bias) if dtype == torch.float32 else WinogradConv1d(layer, dtype)


def split_into_cache_blocks(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views (n, h, w, channels) of the same few tiles of each batch (n, channels, h, w)."""
    step = max(1, CACHE_BLOCK_VALUES * torch.get_num_threads() // batches[0][0].numel())
    return zip(*(batch.movedim(1, 3).split(step) for batch in batches), strict=True)


def transform_input_windows(block: Tensor) -> Tensor:
    """(36, windows, channels), for the 6 by 6 windows that give each 4 by 4 block of outputs."""
    _, height, width, channels = block.shape
    padded = functional.pad(block, (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    windows = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
    return (INPUT_TRANSFORM @ (INPUT_TRANSFORM @ windows.reshape(6, -1)).view(6, 6, -1)).view(36, -1, channels)


class WinogradConv2d:
    """Each 6 by 6 window becomes 36 values, which are multiplied by the kernel's 36 and give 4 by 4 outputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._kernels = (KERNEL_TRANSFORM_2D @ weight.flatten(2).permute(2, 1, 0).flatten(1)).view(36, -1, len(weight))
        self._bias = None if bias is None else bias.detach().clone()

    def __call__(self, tiles: Tensor, skip: Tensor | None = None) -> Tensor:
        """The convolution of `tiles`, plus `skip`, which may be overwritten."""
        shape = len(tiles), self._kernels.shape[2], *tiles.shape[2:]
        result = torch.empty(shape, memory_format=torch.channels_last) if skip is None else skip
        for block, target in split_into_cache_blocks(tiles, result):
            (target.copy_ if skip is None else target.add_)(
                self.compute_outputs(transform_input_windows(block), block.shape)
            )
        return result

    def compute_outputs(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The outputs (n, h, w, channels) for the transformed windows of a block of that `shape`."""
        count, height, width, _ = shape
        products = values @ self._kernels
        if self._bias is not None:
            products[7] += self._bias  # the point (1, 1) counts once in every output
        outputs = OUTPUT_TRANSFORM @ (OUTPUT_TRANSFORM @ products.view(6, -1)).view(4, 6, -1)
        outputs = outputs.view(4, 4, count, -(-height // 4), -(-width // 4), -1)
        return outputs.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)[:, :height, :width]


class WinogradConv1d:
    """Its output lies in memory as (height, tiles, width, channels), which the next layer reads without a copy."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype) -> None:
        kernels = torch.einsum("kh,oihw->koiw", KERNEL_TRANSFORM, layer.weight)
        self._kernels = kernels[:, :, :, None].to(dtype).contiguous()
        # The point 1 counts once in every output row, so it carries the bias.
        self._biases = [None, None if layer.bias is None else layer.bias.to(dtype), None, None, None, None]
        self._packed: dict[int, list[Tensor]] = {}

    def __call__(self, tiles: Tensor, skip: Tensor | None) -> Tensor:
        """The convolution of `tiles`, plus `skip`, which may be overwritten."""
        count, channels, height, width = tiles.shape
        input_transform, output_transform = _build_row_transforms(height, tiles.dtype)
        parts = (input_transform @ _flatten_rows(tiles)).view(6, 1, -1, width, channels).permute(0, 1, 4, 2, 3)
        if width not in self._packed:
            pack = torch.ops.mkldnn._reorder_convolution_weight
            self._packed[width] = [pack(kernel, *ROW_GEOMETRY, parts.shape[1:]) for kernel in self._kernels]
        products = [
            torch.ops.mkldnn._convolution_pointwise(*operands, *ROW_GEOMETRY, "none", [], "").permute(0, 2, 3, 1)
            for operands in zip(parts, self._packed[width], self._biases, strict=True)
        ]
        stacked = torch.cat(products).view(len(input_transform), -1)
        rows = output_transform @ stacked if skip is None else _flatten_rows(skip).addmm_(output_transform, stacked)
        return rows.view(height, count, width, -1).permute(1, 3, 0, 2)


def _flatten_rows(tiles: Tensor) -> Tensor:
    return tiles.permute(2, 0, 3, 1).contiguous().flatten(1)


@cache
def _build_row_transforms(height: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From rows to six values for each band of four rows, zero padding included, and from those to output rows."""
    bands = -(-height // 4)
    input_transform, output_transform = torch.zeros(6, bands, 4 * bands + 2), torch.zeros(4 * bands, 6, bands)
    for band in range(bands):
        input_transform[:, band, 4 * band : 4 * band + 6] = INPUT_TRANSFORM
        output_transform[4 * band : 4 * band + 4, :, band] = OUTPUT_TRANSFORM
    return input_transform[..., 1 : height + 1].flatten(0, 1).to(dtype).contiguous(), output_transform[:height].flatten(
        1
    ).to(dtype)
