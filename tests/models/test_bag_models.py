import subprocess
import sys

import numpy as np
import pytest
import torch
from models.aggregators import fit_aggregator

from pdl1lib import stats
from pdl1lib.baselines.attention import Clam
from pdl1lib.milts.aggregator import compute_tile_statistics, trim_probabilities
from pdl1lib.models.bag_models import BagOutput, NystromLayer, TransMil


def make_planted_bags(count, seed):
    generator, labels = np.random.default_rng(seed), np.arange(count) % 2
    bags = generator.normal(size=(count, 12, 8)).astype(np.float32)
    bags[labels == 1, :4, 0] += 5
    return bags, labels


def test_tile_statistics_match_a_worked_example():
    probabilities = np.array([0.05, 0.3, 0.55, 0.6, 0.95])
    expected = [2 / 3, 0.55, 1.45 / 3, 0, 0, 1 / 3, 0, 2 / 3, 0, 0, 0]
    assert compute_tile_statistics(trim_probabilities(probabilities)) == pytest.approx(expected)
    assert compute_tile_statistics(probabilities)[:4] == pytest.approx([0.6, 0.55, 0.49, 0.2])


@pytest.mark.parametrize("method", ["milts", "transmil", "clam", "attention_mil", "mean_logistic", "ridge"])
def test_each_aggregator_learns_planted_bags_and_scores_a_single_tile(method, tmp_path):
    def probabilities(features):
        return np.where(features[:, 0] > 2.5, 0.99, 0.01)  # so confident that trimming would keep no tile

    aggregator = fit_aggregator(method, *make_planted_bags(30, 0), probabilities, tmp_path, epochs=6)
    bags, labels = make_planted_bags(30, 2)
    results = [aggregator.score_bag(bag, probabilities(bag)) for bag in bags]
    assert stats.compute_auc(labels, [result.score for result in results]) > 0.9
    assert method != "milts" or results[0].embedding.shape == (523,)
    one = bags[0, :1]
    assert 0 < aggregator.score_bag(one, probabilities(one)).score < 1


def test_nystrom_attention_approximates_exact_attention():
    torch.manual_seed(0)
    layer = NystromLayer(64).eval()
    tokens = (2 * torch.randn(256, 64)).repeat_interleave(3, dim=0)  # each landmark then stands for equal tokens
    with torch.no_grad():
        layer.smooth.weight.zero_()
        layer.qkv.weight.mul_(4)
        approximate, first = layer(tokens) - tokens, layer(tokens, first_only=True) - tokens[:1]
        layer.LANDMARKS = 10_000
        exact = layer(tokens) - tokens
    assert (approximate - exact).norm() / exact.norm() < 0.1
    torch.testing.assert_close(first, approximate[:1], atol=1e-4, rtol=1e-3)


def test_the_merged_position_kernel_equals_three_convolutions():
    network, tiles = TransMil(8), torch.randn(25, 512)
    square = tiles.T.reshape(1, 512, 5, 5)
    padded = (layer(torch.nn.functional.pad(square, [layer.kernel_size[0] // 2] * 4)) for layer in network.positions)
    expected = (square + sum(padded)).flatten(2)[0].T
    torch.testing.assert_close(network._add_positions(tiles, 5), expected, atol=1e-4, rtol=1e-4)


def test_clams_loss_weighs_the_bag_and_sixteen_tiles():
    network, tiles = Clam(4), torch.randn(30, 512, requires_grad=True)
    output = BagOutput(torch.zeros(2), torch.zeros(512), torch.arange(30.0), tiles)
    network.loss(output, 1).backward()
    assert tiles.grad.any(dim=1).tolist() == [True] * 8 + [False] * 14 + [True] * 8
    for parameter in network.cluster.parameters():
        parameter.data.zero_()
    assert network.loss(output, 1).item() == pytest.approx(0.7 * np.log(2) + 0.3 * np.log(1 + np.e))


@pytest.mark.slow
def test_transmil_scores_100_000_tiles_in_under_4_gb():
    code = """
import resource, numpy as np
from pdl1lib.inference.registry import get_method_class
aggregator = get_method_class("transmil").build_aggregator(768)
result = aggregator.score_bag(np.random.default_rng(0).random((100_000, 768), np.float32))
print(len(result.attention), result.attention.sum(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
"""
    count, total, gigabytes = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    assert (count, total) == (100_000, pytest.approx(1, abs=1e-3))
    assert gigabytes < 4
