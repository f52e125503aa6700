import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from pdl1lib.baselines.campanella import label_top_tile
from pdl1lib.errors import CollapseError
from pdl1lib.milts.pseudo_labels import assign_pseudo_labels
from pdl1lib.models.augment import augment_tiles
from pdl1lib.models.encoders import Encoder, EncoderSpec
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.tile_training import UNUSED, predict_tile_probabilities, train_tile_model
from pdl1lib.models.trainer import (
    MAX_GRADIENT_NORM,
    UNLABELED,
    Trainer,
    TrainingConfig,
    compute_class_weights,
    compute_summed_losses,
    update_ema,
)
from pdl1lib.params.models import AugmentationConfig

NO_AUGMENTATION = AugmentationConfig(rotation=False, crop=1, brightness=0, contrast=0, saturation=0, hue=0)
TRAINING_CONFIG = TrainingConfig(4, 16, 0.1, 0.001, AugmentationConfig(), cycles=2, ema=0.9, consistency=1)


class Tiles:
    def __init__(self, pixels):
        self.pixels = pixels

    def __len__(self):
        return len(self.pixels)

    def read(self, indices):
        return self.pixels[indices]


def build_small_model(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return TileModel(Encoder(EncoderSpec("test", "timm", {}, (0.5,) * 3, (0.25,) * 3, None), network), 16, classes=2)


@pytest.fixture
def data():
    labels = np.arange(48) % 2
    pixels = np.random.default_rng(0).integers(0, 128, (48, 16, 16, 3)).astype(np.uint8)
    pixels[labels == 1, ..., 0] += 120
    return Tiles(pixels), np.where(np.arange(48) < 32, labels, UNLABELED), labels


def test_pseudo_labels_select_top_tiles_of_high_slides_and_bottom_tiles_of_low_slides():
    probabilities, u = np.array([0.3, 0.9, 0.1, 0.6, 0.5, 0.2]), UNLABELED
    assert assign_pseudo_labels(probabilities, 1, 0.35).tolist() == [u, 1, u, 1, u, u]
    assert assign_pseudo_labels(probabilities, 0, 0.35).tolist() == [u, u, 0, u, u, 0]
    assert assign_pseudo_labels(probabilities[:1], 1, 0.25).tolist() == [1]
    assert label_top_tile(probabilities[:3], 0).tolist() == [UNUSED, 0, UNUSED]


def test_losses_match_a_worked_example():
    student = torch.tensor([[0.2, 0.8], [0.5, 0.5], [0.4, 0.6]]).log()
    teacher = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.7, 0.3]]).log()
    losses = compute_summed_losses(student, torch.tensor([1, 0, UNLABELED]), teacher, torch.tensor([0.5, 2.0]))
    assert losses.tolist() == pytest.approx([-2 * math.log(0.8) - 0.5 * math.log(0.5), 0.3**2 + 0.3**2])
    assert compute_class_weights(np.array([0, 0, 0, 1, UNLABELED, UNUSED]), 2).tolist() == pytest.approx([2 / 3, 2])


def test_ema_updates_weights_and_batch_norm_statistics():
    teacher, student = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    student.weight.data.fill_(3)
    student.running_mean.fill_(10)
    update_ema(teacher, student, 0.99)
    assert (teacher.weight.item(), teacher.running_mean.item()) == pytest.approx((1.02, 0.1))


@pytest.mark.parametrize(("consistency", "clipped"), [(100, True), (0, False)])
def test_only_teacher_student_steps_are_clipped(data, consistency, clipped):
    trainer = Trainer(build_small_model(), replace(TRAINING_CONFIG, consistency=consistency))
    before = nn.utils.parameters_to_vector(trainer.student.head.parameters()).detach()
    trainer.step(data[0].pixels, data[1], torch.tensor([1e4, 1.0]), 0)
    moved = nn.utils.parameters_to_vector(trainer.student.head.parameters()).detach() - before
    assert (
        moved.norm().item() == pytest.approx(TRAINING_CONFIG.learning_rate * MAX_GRADIENT_NORM, rel=1e-4)
    ) == clipped


def test_the_teacher_starts_as_the_mean_of_the_students_so_far(data):
    trainer, students = Trainer(build_small_model(), replace(TRAINING_CONFIG, ema=0.99)), []
    for _ in range(3):
        trainer.step(data[0].pixels, data[1], torch.ones(2), 0)
        students.append(trainer.student.head[1].weight.detach().clone())
    torch.testing.assert_close(trainer.teacher.head[1].weight, torch.stack(students).mean(0))


def test_gradient_accumulation_gives_the_same_step_as_one_batch(data, monkeypatch):
    monkeypatch.setattr("pdl1lib.models.trainer.augment_tiles", lambda tiles, _: tiles)
    results = []
    for micro_batch_size in (48, 7):
        trainer = Trainer(build_small_model(nn.Identity), replace(TRAINING_CONFIG, precision="fp32"))
        trainer.micro_batch_size = micro_batch_size
        for _ in range(3):
            trainer.step(data[0].pixels, data[1], torch.tensor([1.0, 2.0]), 0.1)
        results.append(trainer.student.state_dict())
    torch.testing.assert_close(*results)


def test_the_schedule_has_two_cosine_cycles():
    rates = [TRAINING_CONFIG.get_learning_rate(progress) for progress in (0, 0.25, 0.49999, 0.5, 0.99999)]
    assert rates == pytest.approx([0.1, 0.0505, 0.001, 0.1, 0.001], abs=1e-6)


@pytest.mark.parametrize("config", [TRAINING_CONFIG, replace(TRAINING_CONFIG, optimizer="adam", ema=0, keep_best=True)])
def test_training_learns_and_resumes_to_the_same_weights(data, tmp_path, config):
    tiles, targets, labels = data

    def train(name, stop_after=99):
        calls = []

        def label(*_):
            calls.append(1)
            if len(calls) > stop_after:
                raise KeyboardInterrupt
            return targets

        def validation_metric(probabilities):
            return float(probabilities[np.arange(48), labels].mean())

        return train_tile_model(build_small_model(), tiles, label, config, tiles, validation_metric, tmp_path / name)

    uninterrupted, history = train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("broken", stop_after=2)
    resumed, resumed_history = train("broken", stop_after=2)
    assert resumed_history == history
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert (predict_tile_probabilities(uninterrupted, tiles).argmax(1) == labels).mean() > 0.9


def test_a_constant_model_stops_the_run(data, tmp_path):
    blank = Tiles(np.full_like(data[0].pixels, 200))
    with pytest.raises(CollapseError, match="collapsed to a constant: after epoch 3"):
        train_tile_model(
            build_small_model(), blank, lambda *_: data[1], TRAINING_CONFIG, blank, lambda _: 0, tmp_path / "c"
        )


def test_each_tile_gets_its_own_augmentation():
    torch.manual_seed(0)
    tile = torch.rand(1, 3, 16, 16)
    assert len(augment_tiles(tile.repeat(20, 1, 1, 1), AugmentationConfig(blur=0.5, noise=0.5)).unique(dim=0)) == 20
    turns = [tile[0].rot90(k, (1, 2)) for k in range(4)]
    symmetries = torch.stack(turns + [turn.flip(2) for turn in turns])
    distances = torch.cdist(augment_tiles(tile.repeat(64, 1, 1, 1), NO_AUGMENTATION).flatten(1), symmetries.flatten(1))
    assert distances.min(1).values.max() < 0.05
    assert len(distances.argmin(1).unique()) == 8
