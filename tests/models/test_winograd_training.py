import copy

import pytest
import torch
from torch import nn

from pdl1lib.models import winograd
from pdl1lib.models.winograd_training import WinogradTraining


def uses_winograd(layer, tiles):
    with WinogradTraining():
        return "_WinogradConvolution" in layer(tiles).grad_fn.name()


@pytest.mark.parametrize("shape", [(64, 4, 4), (21, 7, 7), (5, 13, 18), (1, 32, 33)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("bias", [True, False])
def test_outputs_and_gradients_equal_those_of_the_direct_convolution(shape, layout, bias, monkeypatch):
    monkeypatch.setattr(winograd, "CACHE_BLOCK_VALUES", 2**13)  # several parts, the last one shorter
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 24, 3, padding=1, bias=bias).to(memory_format=layout)
    tiles = torch.randn(shape[0], 64, *shape[1:]).contiguous(memory_format=layout)
    upstream = torch.randn(shape[0], 24, *shape[1:])

    def results(layer, tiles):
        output = layer(tiles.requires_grad_()).mul_(2)  # in place, as a ReLU is
        return [output, *torch.autograd.grad(output, [tiles, *layer.parameters()], upstream.to(output))]

    exact = results(copy.deepcopy(layer).double(), tiles.double())
    with WinogradTraining():
        found = results(layer, tiles)
    assert uses_winograd(layer, tiles)
    for actual, expected in zip(found, exact, strict=True):
        torch.testing.assert_close(actual, expected.float(), atol=1e-4 * expected.std().item(), rtol=0)


@pytest.mark.parametrize(
    "change", [{"stride": 2}, {"padding": "same"}, {"padding_mode": "reflect"}, {"dilation": 2}, {"groups": 2}]
)
def test_other_convolutions_stay_direct(change):
    plain, tiles = {"kernel_size": 3, "padding": 1}, torch.randn(4, 128, 16, 16)
    assert uses_winograd(nn.Conv2d(128, 8, **plain), tiles)
    assert not uses_winograd(nn.Conv2d(128, 8, **plain | change), tiles)
