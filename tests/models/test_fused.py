import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from pdl1lib.models import hardware
from pdl1lib.models.fused import MaxPool
from pdl1lib.models.winograd import MAX_HEIGHT, WinogradConv1d, build_winograd_convolution


@pytest.mark.skipif(not hardware.supports_onednn(), reason="needs an x86 processor and no GPU")
@pytest.mark.parametrize(
    "build",
    [
        lambda layer: build_winograd_convolution(layer, torch.float32),
        lambda layer: WinogradConv1d(layer, torch.float32),
    ],
)
@pytest.mark.parametrize("size", [(1, 5), (2, 1), (4, 8), (7, 5), (14, 14), (MAX_HEIGHT, 31)])
@pytest.mark.parametrize("has_bias_and_skip", [True, False])
@torch.inference_mode()
def test_winograd_equals_the_direct_convolution(build, size, has_bias_and_skip):
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 24, 3, padding=1, bias=has_bias_and_skip)
    convolve = build(layer)
    for count in (3, 1):
        tiles, skip = torch.randn(count, 128, *size), torch.randn(count, 24, *size)
        expected = layer(tiles) + has_bias_and_skip * skip
        torch.testing.assert_close(convolve(tiles, skip if has_bias_and_skip else None), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 5}])
def test_other_convolutions_stay_direct(change):
    plain = {"kernel_size": 3, "padding": 1}
    assert build_winograd_convolution(nn.Conv2d(128, 8, **plain), torch.float32)
    assert build_winograd_convolution(nn.Conv2d(128, 8, **plain | change), torch.float32) is None


@pytest.mark.parametrize("shape", [(3, 2, 1), (2, 2, 0), (3, 1, 1), (3, 2, 0), (5, 3, 2)])
def test_max_pool_equals_torchs(shape):
    torch.manual_seed(0)
    for size in itertools.product((3, 8, 11), repeat=2):
        tiles = torch.randn(2, 3, *size)
        assert torch.equal(MaxPool(*shape)(tiles), nn.MaxPool2d(*shape)(tiles))


def test_pool_workers_are_single_threaded_and_other_threads_are_unaffected():
    cores = torch.get_num_threads()
    with hardware.create_single_threaded_pool() as pool, ThreadPoolExecutor(1) as later:
        assert set(pool.map(lambda _: torch.get_num_threads(), range(20))) == {1}
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == cores
