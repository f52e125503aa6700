"""Linear models on tile features, whose slide score is that of the mean tile."""

import numpy as np
import torch

from pdl1lib.baselines.frozen import FrozenEncoderMethod
from pdl1lib.datasets.bags import BagDataset
from pdl1lib.datasets.fitting import History, load_labeled_bags
from pdl1lib.models import hardware
from pdl1lib.models.aggregator import Aggregator, SlideScore
from pdl1lib.models.bag_models import VectorClassifier
from pdl1lib.models.bag_training import LabeledBags

LOG_ODDS_PER_DEVIATION = 2  # a logistic curve of about this slope fits normal errors of one deviation
MIN_VARIANCE = 1e-3  # as a fraction of the features' mean variance


class LinearAggregator(Aggregator):
    @torch.no_grad()
    def score_bag(self, features: np.ndarray, probabilities: np.ndarray | None = None) -> SlideScore:
        """The same linear function gives each tile's probability."""
        output, tiles = self.run_network(features), torch.from_numpy(features).to(hardware.get_device())
        return SlideScore.from_output(output, self.network.logits(tiles).double().softmax(1)[:, 1].cpu().numpy())


class LogisticClassifier(FrozenEncoderMethod):
    name = "mean_logistic"

    @classmethod
    def build_aggregator(cls, feature_dim: int, trim: bool = False) -> Aggregator:
        return LinearAggregator(cls.name, feature_dim, VectorClassifier(feature_dim))

    def train_aggregator(self, aggregator: Aggregator, train: BagDataset, val: BagDataset) -> History:
        fit_logistic(aggregator.network, *(load_labeled_bags(split, aggregator.feature_dim) for split in (train, val)))
        return []


class RidgeClassifier(LogisticClassifier):
    """The default method. From pixels, it takes the features of the encoder's middle stages."""

    name, uses_middle_stages = "ridge", True

    def train_aggregator(self, aggregator: Aggregator, train: BagDataset, val: BagDataset) -> History:
        fit_ridge(aggregator.network, load_labeled_bags(train, aggregator.feature_dim))
        return []


def fit_logistic(network: VectorClassifier, train: LabeledBags, validation: LabeledBags) -> None:
    """Logistic regression, with the penalty that has the lowest validation loss."""
    from sklearn.linear_model import LogisticRegression  # a second of start-up that `pdl1 predict` need not pay

    scaled = network.fit_standardization(_compute_bag_means(train)).double().numpy()
    scaled_validation = ((_compute_bag_means(validation) - network.centre) / network.scale).double().numpy()
    fits = [
        LogisticRegression(C=inverse, class_weight="balanced", max_iter=1000).fit(scaled, train.labels)
        for inverse in (0.001, 0.01, 0.1, 1)
    ]
    sign = 2 * validation.labels - 1
    best = min(
        fits, key=lambda fit: validation.weights() @ np.logaddexp(0, -sign * fit.decision_function(scaled_validation))
    )
    _set_log_odds(network, best.coef_[0], best.intercept_[0])


def fit_ridge(network: VectorClassifier, train: LabeledBags) -> None:
    """Ridge regression of each bag's level on its tiles, in one pass. Every patient has the same weight.

    Fitting tiles, not their means, is what makes the map of a slide right. The penalty is the number of features, as
    for a prior that they explain half of the variance: a few validation patients would choose one mostly by chance.
    """
    levels = train.labels if train.regression_targets is None else train.regression_targets
    sample_weights = np.ones(len(train)) if train.sample_weights is None else train.sample_weights
    weights, feature_dim = sample_weights / sample_weights.sum(), network.embedding_dim
    mean = weights @ levels
    scale = LOG_ODDS_PER_DEVIATION / np.sqrt(weights @ (levels - mean) ** 2)
    targets = scale * (levels - mean)
    boundary = (levels[train.labels == 0].max() + levels[train.labels == 1].min()) / 2  # gets even odds
    means, products = np.empty((len(train), feature_dim)), np.zeros((feature_dim, feature_dim))
    for index, weight in enumerate(weights):
        tiles = train.load(index).astype(np.float64)
        means[index] = tiles.mean(0)
        products += tiles.T @ tiles * (weight / len(tiles))
    centre = weights @ means
    covariance = products - np.outer(centre, centre)
    # A channel that almost never fires would otherwise be scaled up to swamp the others on the slide where it does.
    variance = covariance.diagonal().clip(max(MIN_VARIANCE * covariance.diagonal().mean(), 1e-12))
    slopes = np.linalg.solve(
        covariance + np.diag(variance) * feature_dim / sample_weights.sum(), (weights * targets) @ means
    )
    _set_log_odds(network, slopes, scale * (mean - boundary) - slopes @ centre)


def _compute_bag_means(bags: LabeledBags) -> torch.Tensor:
    return torch.from_numpy(np.stack([bags.load(index).mean(0) for index in range(len(bags))]))


@torch.no_grad()
def _set_log_odds(network: VectorClassifier, slopes: np.ndarray, intercept: float) -> None:
    network.classify.weight.copy_(torch.from_numpy(np.stack([0 * slopes, slopes])))
    network.classify.bias.copy_(torch.tensor([0, intercept]))
