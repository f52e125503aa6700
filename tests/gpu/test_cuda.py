"""The CUDA path against the CPU in fp32. These tests build their own inputs and weights, and need no network."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu.inputs import TRAINING_CONFIG, build_model, encode_on_cpu, get_relative_error, make_pixels
from models.aggregators import fit_aggregator
from slides.made_slides import all_tiles, damage, tissue, write_svs

from pdl1lib.datasets.streaming import SlideSource, encode_slides
from pdl1lib.models import hardware
from pdl1lib.models.engine import Engine
from pdl1lib.models.tile_training import predict_tile_probabilities, train_tile_model
from pdl1lib.models.trainer import UNLABELED, Trainer
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import PackedTiles, TileBatch, TilePack, lay_grid, open_slide, workers, write_pack

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@contextmanager
def limit_gpu_memory(free_bytes):
    torch.cuda.empty_cache()
    for index in range(torch.cuda.device_count()):
        total_bytes = torch.cuda.get_device_properties(index).total_memory
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved(index) + free_bytes) / total_bytes, index
        )
    try:
        yield
    finally:
        for index in range(torch.cuda.device_count()):
            torch.cuda.set_per_process_memory_fraction(1.0, index)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("resnet18", {}),
        ("resnet18", {"middle": True}),
        ("resnext50_32x4d", {}),
        ("vgg11", {"dense": 32}),
        ("convnext_atto", {}),
        ("vit_tiny_patch16_224", {"input_px": 224}),
    ],
)
@pytest.mark.filterwarnings("error:The fused convolutions")
def test_features_equal_the_cpus(architecture, options):
    model, pixels = build_model(architecture, **options), make_pixels(37)
    expected = encode_on_cpu(model, pixels)
    assert get_relative_error(Engine(model, "fp32")(pixels), expected) < 5e-5  # TF32 would give over 1e-4
    assert get_relative_error(Engine(model)(pixels), expected) < 0.03
    assert get_relative_error(Engine(model, dtype=torch.float16)(pixels), expected) < 0.005


def test_concurrent_streams_give_each_tile_its_own_features():
    model, pixels = build_model(), make_pixels(1001)
    engine = Engine(model, "fp32")
    engine.batch_size = 64
    expected = engine(pixels)
    assert get_relative_error(expected, encode_on_cpu(model, pixels)) < 5e-5
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(features, expected) for features in pool.map(engine, [pixels] * 20))
    assert np.array_equal(np.concatenate(list(engine.encode_batches(np.split(pixels, [128, 640])))), expected)


def test_inference_halves_its_batch_when_memory_runs_out():
    model, pixels = build_model(tile_px=256), make_pixels(600, 256)
    engine = Engine(model, "fp32")
    expected, batch_size = engine(pixels), engine.batch_size
    with limit_gpu_memory(2**29):
        features = engine(pixels)
    assert engine.batch_size < batch_size
    assert get_relative_error(features, expected) < 5e-5


def test_slides_are_returned_in_order_with_their_own_features(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MIN_PIXELS", 0)
    model, tiling = build_model(), Tiling(tile_px=64, tile_um=32)
    paths = [write_svs(tmp_path / f"{index}.svs", tissue(2400 - 300 * index, 2400, seed=index)) for index in range(6)]
    damage(paths[1], [33])
    paths[2].unlink()
    sources = [SlideSource(path.stem, path) for path in paths]
    results = list(encode_slides(sources, lambda _, slide: lay_grid(slide, tiling), [Engine(model, "fp32")]))
    assert [result.source for result in results] == sources
    assert "does not exist" in results.pop(2).error
    assert [result.unreadable > 0 for result in results] == [False, True, False, False, False]
    for result in results:
        with open_slide(result.source.path) as slide:
            expected = encode_on_cpu(model, all_tiles(slide, result.grid.subset(np.arange(0, len(result.grid), 9))))
        assert get_relative_error(result.features[0][::9], expected) < 5e-5


def test_training_steps_equal_the_cpus(monkeypatch):
    monkeypatch.setattr("pdl1lib.models.trainer.augment_tiles", lambda tiles, _: tiles)
    model, pixels, targets = build_model(classes=2), make_pixels(50), np.resize([0, UNLABELED, 1, UNLABELED], 50)

    def train():
        trainer = Trainer(model, replace(TRAINING_CONFIG, precision="fp32"))
        trainer.student.train()
        weights = torch.ones(2, device=trainer.device)
        return torch.stack([trainer.step(pixels, targets, weights, 0).cpu() for _ in range(4)])

    losses = train()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert losses[-1, 1] > 0
    torch.testing.assert_close(losses, train(), rtol=0.01, atol=1e-6)


def test_training_halves_its_forward_pass_when_memory_runs_out():
    trainer = Trainer(build_model(tile_px=256, classes=2), TRAINING_CONFIG)
    trainer.student.train()
    with limit_gpu_memory(2**30):
        losses = trainer.step(make_pixels(256, 256), np.arange(256) % 2, torch.ones(2, device=trainer.device), 0)
    assert trainer.micro_batch_size < 256
    assert losses[0].item() == pytest.approx(
        np.log(2), rel=1e-4
    )  # the head starts at zero; no micro-batch counts twice


def test_tile_training_learns_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MIN_PIXELS", 0)
    pixels = make_pixels(640)
    labels = (pixels[..., 0].mean((1, 2)) > pixels[..., 2].mean((1, 2))).astype(int)
    targets = np.where(np.arange(640) % 3, labels, UNLABELED)
    write_pack(tmp_path / "tiles.pack", [TileBatch(np.arange(640), pixels)])
    tiles = PackedTiles([TilePack(tmp_path / "tiles.pack")], use_processes=True)

    def train(name, epoch_limit=TRAINING_CONFIG.epochs):
        epochs = iter(range(epoch_limit))
        return train_tile_model(
            build_model(classes=2),
            tiles,
            lambda *_: (next(epochs), targets)[1],
            TRAINING_CONFIG,
            tiles,
            np.std,
            tmp_path / name,
        )

    model, history = train("uninterrupted")
    with pytest.raises(StopIteration):
        train("interrupted", epoch_limit=1)
    resumed, resumed_history = train("interrupted")
    assert resumed_history == history
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (predict_tile_probabilities(model, tiles).argmax(1) == labels).mean() > 0.8


@pytest.mark.parametrize("method", ["milts", "transmil", "clam", "attention_mil", "mean_logistic", "ridge"])
def test_bag_models_learn_reproducibly_and_score_as_on_the_cpu(method, monkeypatch, tmp_path):
    generator, labels = np.random.default_rng(0), np.arange(16) % 2
    features = [generator.normal(label, size=(generator.integers(5, 3000), 32)).astype(np.float32) for label in labels]

    def get_probabilities(bag):
        return 1 / (1 + np.exp(-bag[:, 0])) if method == "milts" else None

    def fit_method():
        return fit_aggregator(method, features, labels, get_probabilities, tmp_path, epochs=4)

    def score_bags(aggregator):
        return np.array([aggregator.score_bag(bag, get_probabilities(bag)).score for bag in features])

    aggregator = fit_method()
    scores = score_bags(aggregator)
    assert scores[labels == 1].min() > scores[labels == 0].max()
    assert np.array_equal(score_bags(fit_method()), scores)
    monkeypatch.setattr(hardware, "get_device", lambda: torch.device("cpu"))
    assert score_bags(copy.deepcopy(aggregator)) == pytest.approx(scores, abs=1e-4)
