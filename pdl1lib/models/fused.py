"""A convolutional network for inference: convolution, skip connection and ReLU as one oneDNN or cuDNN call."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from pdl1lib.models.winograd import MAX_HEIGHT, build_winograd_convolution


class FusedConvolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, relu: bool, winograd_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.layer, self.activation = layer, "relu" if relu else "none"
        self._packed: dict[torch.Size, Tensor] = {}
        self._winograd = build_winograd_convolution(layer, winograd_dtype) if winograd_dtype else None

    def forward(self, tiles: Tensor, skip: Tensor | None = None) -> Tensor:
        if tiles.is_cuda:
            return self._convolve_on_gpu(tiles, skip)
        if self._winograd and tiles.shape[2] <= MAX_HEIGHT:
            summed = self._winograd(tiles, skip)
            return summed.relu_() if self.activation == "relu" else summed
        layer, tiles = self.layer, tiles.contiguous(memory_format=torch.channels_last)
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        if (shape := tiles.shape[1:]) not in self._packed:
            self._packed[shape] = torch.ops.mkldnn._reorder_convolution_weight(layer.weight, *geometry, tiles.shape)
        operands = self._packed[shape], layer.bias, *geometry
        if skip is None:
            return torch.ops.mkldnn._convolution_pointwise(tiles, *operands, self.activation, [], "")
        skip = skip.contiguous(memory_format=torch.channels_last)
        post_activation = None if self.activation == "none" else self.activation
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            skip, tiles, *operands, "add", 1.0, post_activation, [], ""
        )

    def _convolve_on_gpu(self, tiles: Tensor, skip: Tensor | None) -> Tensor:
        layer = self.layer
        if self.activation == "none":
            return layer(tiles) if skip is None else layer(tiles).add_(skip)
        operands: Any = layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
        if skip is None:
            return torch.cudnn_convolution_relu(tiles, layer.weight, *operands)
        return torch.cudnn_convolution_add_relu(tiles, layer.weight, skip, 1, *operands)


class MaxPool(nn.Module):
    """The same values as nn.MaxPool2d, which also computes indices and rejects large uint8 tensors."""

    def __init__(self, kernel_size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, tiles: Tensor) -> Tensor:
        return self._pool_rows(self._pool_rows(tiles).mT).mT

    def _pool_rows(self, tiles: Tensor) -> Tensor:
        output_height = (tiles.shape[2] + 2 * self.padding - self.kernel_size) // self.stride + 1
        pooled = tiles[:, :, :: self.stride][:, :, :output_height].clone()
        for offset in set(range(-self.padding, self.kernel_size - self.padding)) - {0}:
            first_window = max(0, -(offset // self.stride))  # the first window in which this offset is not padding
            rows = tiles[:, :, first_window * self.stride + offset :: self.stride][:, :, : output_height - first_window]
            pooled[:, :, first_window : first_window + rows.shape[2]].clamp_min_(rows)
        return pooled


def fuse_convolutions(network: fx.GraphModule, winograd_dtype: torch.dtype | None) -> fx.GraphModule:
    """Replace, in place, each convolution and the addition and ReLU that follow it. Batch norm must be folded already.

    `winograd_dtype` is the network's dtype, or None to keep every convolution direct.
    """
    graph = network.graph
    for node in list(graph.nodes):
        layer = get_node_module(network, node)
        if type(layer) is nn.MaxPool2d and not layer.ceil_mode and layer.dilation == 1:
            shape: list[Any] = [layer.kernel_size, layer.stride, layer.padding]
            if all(isinstance(number, int) for number in shape) and 2 * shape[2] < shape[0]:
                network.add_submodule(node.target, MaxPool(*shape))
        if isinstance(layer, nn.Identity | nn.Dropout):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    node_index = {node: index for index, node in enumerate(graph.nodes)}
    for node in reversed(list(graph.nodes)):
        layer = get_node_module(network, node)
        if type(layer) is not nn.Conv2d or isinstance(layer.padding, str) or layer.padding_mode != "zeros":
            continue
        merged, inputs = [node], [node.args[0]]
        if (add := _get_single_user(node)) and add.target in (operator.add, operator.iadd) and add.args[0] is node:
            skip: Any = add.args[1]
            # The sum overwrites the skip tensor, so the addition must be its last user.
            if (
                skip in node_index
                and skip not in inputs
                and max(node_index[user] for user in skip.users) == node_index[add]
            ):
                merged.append(add)
                inputs.append(skip)
        relu = _get_single_user(merged[-1])
        if relu and type(get_node_module(network, relu)) is nn.ReLU:
            merged.append(relu)
        name = f"fused_{node.name}"
        network.add_submodule(name, FusedConvolution(layer, relu in merged, winograd_dtype))
        with graph.inserting_after(merged[len(inputs) - 1]):
            fused = graph.call_module(name, tuple(inputs))
        node_index[fused] = node_index[merged[len(inputs) - 1]]
        merged[-1].replace_all_uses_with(fused)
        for merged_node in reversed(merged):
            graph.erase_node(merged_node)
    network.recompile()
    return network


def get_node_module(network: fx.GraphModule, node: Any) -> Any:
    return network.get_submodule(node.target) if node.op == "call_module" else None


def _get_single_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
