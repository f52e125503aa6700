"""From a slide's tile features and tile probabilities to its score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from pdl1lib.models import hardware
from pdl1lib.models.bag_models import BagNetwork, BagOutput


@dataclass(frozen=True)
class SlideScore:
    score: float
    embedding: np.ndarray
    probabilities: np.ndarray | None = None
    """(n,): each tile's probability of PD-L1 high, if the method has one."""
    attention: np.ndarray | None = None

    @classmethod
    def from_output(cls, output: BagOutput, probabilities: np.ndarray | None = None) -> "SlideScore":
        attention = None if output.attention is None else output.attention.cpu().numpy()
        return cls(
            output.logits.double().softmax(0)[1].item(), output.embedding.cpu().numpy(), probabilities, attention
        )

    @classmethod
    def average_scores(cls, results: Sequence["SlideScore"]) -> "SlideScore":
        """The ensemble mean. The folds' embeddings lie in different spaces, so the first is kept."""

        def average(name: str) -> Any:
            values = [getattr(result, name) for result in results]
            return None if values[0] is None else np.mean(values, axis=0)

        return cls(float(average("score")), results[0].embedding, average("probabilities"), average("attention"))


class Aggregator(nn.Module):
    """Scores a bag with `network`. `method` is the name in the registry, from which a stored one is rebuilt."""

    def __init__(self, method: str, feature_dim: int, network: BagNetwork | None = None, trim: bool = False) -> None:
        super().__init__()
        self.method, self.feature_dim, self.trim = method, feature_dim, trim
        self.network: Any = network

    @torch.no_grad()
    def score_bag(self, features: np.ndarray, probabilities: np.ndarray | None = None) -> SlideScore:
        """`features` is (n, feature_dim). `probabilities` (n,) are the tile classifier's, if the method has one."""
        return SlideScore.from_output(self.run_network(features), probabilities)

    def run_network(self, features: np.ndarray) -> BagOutput:
        device = hardware.get_device()
        return self.eval().to(device).network(torch.from_numpy(features).to(device))

    def get_config(self) -> dict[str, Any]:
        return {"method": self.method, "width": self.feature_dim, "trim": self.trim}


class PoolingAggregator(Aggregator):
    """The slide's score is `pool` of its tile probabilities."""

    def __init__(self, method: str, feature_dim: int, pool: Any) -> None:
        super().__init__(method, feature_dim)
        self._pool = pool

    def score_bag(self, features: np.ndarray, probabilities: np.ndarray | None = None) -> SlideScore:
        return SlideScore(float(self._pool(probabilities)), features.mean(0), probabilities)
