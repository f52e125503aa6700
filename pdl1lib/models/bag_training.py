"""The training loop for bag models."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pdl1lib.errors import CollapseError
from pdl1lib.models import hardware
from pdl1lib.models.bag_models import BagNetwork
from pdl1lib.parallel import prefetch_items, track_progress

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "radam": partial(torch.optim.RAdam, foreach=True, decoupled_weight_decay=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class LabeledBags:
    """Labelled bags. `load(i)` gives features float32 (n, feature_dim), so a cohort need not fit in memory."""

    load: Callable[[int], np.ndarray]
    labels: np.ndarray
    regression_targets: np.ndarray | None = None  # the rank of the expression behind each label, where there is one
    sample_weights: np.ndarray | None = None  # one over the number of the patient's bags

    def __len__(self) -> int:
        return len(self.labels)

    def weights(self) -> np.ndarray:
        """Class weights with a mean of one."""
        return len(self) / (2 * np.bincount(self.labels, minlength=2))[self.labels]


@dataclass(frozen=True)
class BagTrainingConfig:
    optimizer: str
    learning_rate: float
    weight_decay: float
    epochs: int
    patience: int
    batch: int = 1
    milestones: Sequence[int] = ()
    max_tiles: int = 12000
    seed: int = 0


def train_bag_model(
    network: BagNetwork,
    train: LabeledBags,
    validation: LabeledBags,
    config: BagTrainingConfig,
    title: str = "Bag model",
) -> list[dict[str, float]]:
    """Train in place with class-weighted loss, and keep the epoch with the lowest validation loss."""
    device = hardware.get_device()
    network.to(device)
    hardware.seed_everything(config.seed)
    generator = np.random.default_rng(config.seed)
    optimizer = OPTIMIZERS[config.optimizer](
        network.parameters(), lr=config.learning_rate, weight_decay=config.weight_decay
    )
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, config.milestones, gamma=0.1)
    weights, history = train.weights(), []
    best_loss, best_epoch, best_state = np.inf, 0, None
    for epoch in track_progress(range(config.epochs), title, unit="epoch"):
        network.train()
        order, loss_sum = generator.permutation(len(train)), torch.zeros((), device=device)
        loaded = prefetch_items(map(train.load, order))
        for batch in np.split(order, range(config.batch, len(order), config.batch)):
            for index in batch:
                features = next(loaded)
                if len(features) > config.max_tiles:
                    features = features[np.sort(generator.choice(len(features), config.max_tiles, replace=False))]
                output = network(torch.from_numpy(features).to(device))
                loss = weights[index] * network.loss(output, int(train.labels[index]))
                (loss / len(batch)).backward()
                loss_sum += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        validation_loss = _compute_validation_loss(network, validation, device)
        history.append(
            {"epoch": epoch + 1, "train_loss": loss_sum.item() / len(train), "validation_loss": validation_loss}
        )
        if validation_loss < best_loss:
            best_loss, best_epoch, best_state = validation_loss, epoch, copy.deepcopy(network.state_dict())
        if epoch - best_epoch >= config.patience:
            break
    if best_state is None:
        raise CollapseError(f"{title}: the loss is not finite. Lower the learning rate.")
    network.load_state_dict(best_state)
    return history


@torch.no_grad()
def _compute_validation_loss(network: BagNetwork, bags: LabeledBags, device: torch.device) -> float:
    network.eval()
    losses = [
        BagNetwork.loss(network, network(torch.from_numpy(features).to(device)), int(label)).item()
        for features, label in zip(prefetch_items(map(bags.load, range(len(bags)))), bags.labels, strict=True)
    ]
    return float(np.mean(bags.weights() * losses))
