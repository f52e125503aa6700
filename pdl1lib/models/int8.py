"""Post-training static int8 quantisation of a fused network."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pdl1lib.models.fused import FusedConvolution, MaxPool, get_node_module

RANGE_MARGIN = 1.1  # activations of other tiles can exceed the calibrated range


class QuantizedTensor(NamedTuple):
    values: Tensor  # uint8
    scale: float
    zero_point: int


class Int8Network(fx.Interpreter):
    """Activations stay uint8 between convolutions. They are dequantised for any other layer."""

    def __init__(self, network: fx.GraphModule) -> None:
        super().__init__(network)
        self.network, self.extra_traceback = network, False
        self._ranges: dict[fx.Node, tuple[float, int]] = {}
        self._weights: dict[fx.Node, tuple[Tensor, ...]] = {}
        self._is_calibrating = False
        self._dtype = next(network.parameters()).dtype

    def calibrate(self, tiles: Tensor) -> None:
        self._is_calibrating = True
        self.run(tiles)
        self._is_calibrating = False

    def __call__(self, tiles: Tensor) -> Tensor:
        return self.run(tiles)

    def run_node(self, n: fx.Node) -> Any:
        if self._is_calibrating:
            result = super().run_node(n)
            if isinstance(result, Tensor):
                low, high = (
                    RANGE_MARGIN * float(limit) for limit in (result.amin().clamp(max=0), result.amax().clamp(min=1e-6))
                )
                self._ranges[n] = (high - low) / 255, round(-255 * low / (high - low))
            return result
        layer = get_node_module(self.network, n)
        if isinstance(layer, FusedConvolution):
            return self._convolve(n, layer)
        first_input = self.env[n.all_input_nodes[0]] if n.all_input_nodes else None
        if isinstance(layer, MaxPool) and isinstance(first_input, QuantizedTensor):
            return first_input._replace(values=layer(first_input.values))
        for source in n.all_input_nodes:
            if isinstance(value := self.env[source], QuantizedTensor):
                self.env[source] = ((value.values.float() - value.zero_point) * value.scale).to(self._dtype)
        return super().run_node(n)

    def _convolve(self, node: fx.Node, fused: FusedConvolution) -> QuantizedTensor:
        layer = fused.layer
        tiles, *skip = (self._quantize_node(source) for source in node.all_input_nodes)
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        if node not in self._weights:
            weight = layer.weight.float()
            scales = weight.abs().amax(dim=(1, 2, 3)).clamp_min(1e-12) / 127
            rounded = (weight / scales.view(-1, 1, 1, 1)).round().to(torch.int8)
            packed = torch.ops.onednn.qconv_prepack(rounded, scales, *tiles[1:], *geometry, tiles.values.shape)
            self._weights[node] = packed, scales, torch.zeros(len(scales), dtype=torch.long)
        bias = None if layer.bias is None else layer.bias.float()
        common = bias, *geometry, *self._ranges[node], None
        convolve = torch.ops.onednn.qconv2d_pointwise
        activation: tuple[Any, ...] = fused.activation, [], ""
        if skip:
            skip_values, *skip_range = skip[0]
            values = convolve.binary(
                *tiles, *self._weights[node], skip_values, *common, *skip_range, "sum", 1.0, *activation
            )
        else:
            values = convolve(*tiles, *self._weights[node], *common, *activation)
        return QuantizedTensor(values, *self._ranges[node])

    def _quantize_node(self, node: fx.Node) -> QuantizedTensor:
        value = self.env[node]
        if isinstance(value, QuantizedTensor):
            return value
        scale, zero_point = self._ranges[node]
        return QuantizedTensor(
            (value.float() / scale).add_(zero_point + 0.5).clamp_(0, 255).to(torch.uint8), scale, zero_point
        )
