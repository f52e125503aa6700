import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import Ridge

from pdl1lib.baselines.linear import fit_ridge
from pdl1lib.models.bag_models import VectorClassifier
from pdl1lib.models.bag_training import LabeledBags
from pdl1lib.models.encoders import load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.store import load_module, save_module
from pdl1lib.models.tile_model import TileModel, to_input_tensor


def compute_log_odds(bags, tiles):
    network = VectorClassifier(tiles.shape[1])
    fit_ridge(network, bags)
    return network.logits(torch.from_numpy(tiles)).detach().diff(dim=1).numpy()[:, 0]


@pytest.fixture
def bags():
    generator = np.random.default_rng(0)
    return [generator.normal(5, [1, 2, 3, 1, 1], (count, 5)).astype(np.float32) for count in range(1, 9)]


def test_ridge_equals_scikit_learn_on_weighted_standardised_tiles(bags):
    ranks, sizes, tiles = np.arange(8.0), [len(bag) for bag in bags], np.concatenate(bags)
    weights = np.repeat(1 / np.array(sizes), sizes)
    centred = tiles - np.average(tiles, 0, weights)
    scaled = centred / np.sqrt(np.average(centred**2, 0, weights))
    targets = np.repeat(2 * (ranks - 4.5) / ranks.std(), sizes)
    expected = Ridge(alpha=5).fit(scaled, targets, weights).predict(scaled)
    assert compute_log_odds(LabeledBags(bags.__getitem__, ranks > 4, ranks), tiles) == pytest.approx(expected, abs=1e-5)


def test_tile_values_are_near_the_fraction_of_high_patients():
    generator = np.random.default_rng(0)
    ranks = np.arange(900.0)
    tiles = (ranks[:, None] / ranks.std() + generator.normal(0, 1.5, (900, 1))).astype(np.float32)
    values = 1 / (1 + np.exp(-compute_log_odds(LabeledBags(lambda index: tiles[[index]], ranks >= 600, ranks), tiles)))
    for part in np.array_split(np.argsort(values), 3):
        assert values[part].mean() == pytest.approx((ranks[part] >= 600).mean(), abs=0.1)


def test_a_second_copy_of_a_patients_slide_changes_nothing(bags):
    ranks, order = np.arange(8.0), [*range(8), 7]
    twice = LabeledBags(lambda index: bags[order[index]], ranks[order] > 4, ranks[order], np.r_[np.ones(7), 0.5, 0.5])
    once = LabeledBags(bags.__getitem__, ranks > 4, ranks)
    assert compute_log_odds(twice, bags[3]) == pytest.approx(compute_log_odds(once, bags[3]), abs=1e-5)


def test_a_feature_with_near_zero_training_variance_does_not_dominate_the_score(bags):
    for index, bag in enumerate(bags):
        bag[:, 0] = 1e-6 * index
    train, activated = LabeledBags(bags.__getitem__, np.arange(8) // 5), bags[3].copy()
    activated[:, 0] = 1
    assert compute_log_odds(train, activated) == pytest.approx(compute_log_odds(train, bags[3]), abs=0.01)


def test_middle_features_are_the_mean_and_std_of_a_resnets_second_and_third_stage(tmp_path):
    name, pixels = "timm/resnet18.tv_in1k", np.random.default_rng(0).integers(0, 256, (3, 96, 96, 3), np.uint8)
    save_module(tmp_path / "saved", TileModel(load_encoder(name), 96, middle=True))
    model = load_module(tmp_path / "saved", TileModel.from_config)
    stages = timm.create_model(f"hf-hub:{name}", True, features_only=True, out_indices=(2, 3)).eval()
    with torch.no_grad():
        maps = stages(model.encoder.preprocess(to_input_tensor(pixels, torch.device("cpu"))))
    expected = torch.cat([part for one in maps for part in (one.mean((2, 3)), one.std((2, 3), correction=0))], 1)
    assert Engine(model)._is_foldable  # or the default method would miss the fast path, and int8
    np.testing.assert_allclose(Engine(model, "fp32")(pixels), expected, atol=1e-3)
    assert torch.cosine_similarity(torch.from_numpy(Engine(model)(pixels)), expected).min() > 0.999
