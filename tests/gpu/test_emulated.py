"""The CUDA branches on a machine without a GPU."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu.emulator import CudaEmulator
from gpu.inputs import TRAINING_CONFIG, build_model, encode_on_cpu, get_relative_error, make_pixels
from models.aggregators import fit_aggregator
from slides.made_slides import all_tiles, tissue, write_svs

from pdl1lib.datasets.streaming import SlideSource, encode_slides
from pdl1lib.errors import Pdl1Error
from pdl1lib.models import cuda, fusion_check, hardware
from pdl1lib.models.engine import Engine
from pdl1lib.models.tile_training import train_tile_model
from pdl1lib.models.trainer import UNLABELED, Trainer
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import PackedTiles, TileBatch, TilePack, lay_grid, open_slide, write_pack

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py covers a real GPU")


@pytest.fixture
def emulator(monkeypatch):
    mode = CudaEmulator()
    mode.install(monkeypatch)
    monkeypatch.setenv(cuda.FAST_PATH_VARIABLE, "1")
    monkeypatch.setattr(fusion_check, "_errors", {})
    with mode:
        yield mode
    cuda.get_stream_pool.cache_clear()


def test_the_emulator_detects_mixed_devices(emulator):
    with pytest.raises(AssertionError, match="add has operands on"):
        torch.ones(2).to("cuda:0") + torch.ones(2, device="cuda:1")
    with pytest.raises(AssertionError, match="numpy of a tensor on cuda:0"):
        torch.ones(2).to("cuda:0").sum().numpy()


@pytest.mark.filterwarnings("error:The fused convolutions")
def test_inference_uses_every_gpu_without_tf32_and_halves_its_batch(emulator):
    model, pixels = build_model("test_resnet", 32), make_pixels(203, 32)
    engine = Engine(model, "fp32")
    emulator.convolutions.clear()  # those of the start-up check
    engine.batch_size, emulator.max_batch_size = 32, 8
    assert get_relative_error(engine(pixels), encode_on_cpu(model, pixels)) < 1e-5
    indices, batch_sizes, tf32_flags = map(set, zip(*emulator.convolutions, strict=True))
    assert (engine.batch_size, indices, batch_sizes, tf32_flags) == (8, {0, 1}, {8, 4}, {False})
    emulator.max_batch_size = 0
    with pytest.raises(Pdl1Error, match="too little free memory for one tile"):
        engine(pixels)


def test_a_broken_cudnn_operator_falls_back_to_plain_convolutions(emulator, monkeypatch):
    monkeypatch.delattr(torch, "cudnn_convolution_add_relu")
    model, pixels = build_model("test_resnet", 32), make_pixels(5, 32)
    with pytest.warns(UserWarning, match="failed their check on cuda:[01] .*cudnn_convolution_add_relu"):
        engine = Engine(model, "fp32")
    engine.batch_size = 8
    assert get_relative_error(engine(pixels), encode_on_cpu(model, pixels)) < 1e-5


@pytest.mark.parametrize("fast_path", ["0", "1"])
def test_concurrent_slides_are_returned_in_order(emulator, tmp_path, monkeypatch, fast_path):
    monkeypatch.setenv(cuda.FAST_PATH_VARIABLE, fast_path)
    model, tiling = build_model("test_resnet", 32), Tiling(tile_px=32)
    paths = [write_svs(tmp_path / f"{index}.svs", tissue(1500 - 100 * index, 600, seed=index)) for index in range(11)]
    paths[2].unlink()
    sources, engine = [SlideSource(path.stem, path) for path in paths], Engine(model, "fp32")
    engine.batch_size = 8
    results = list(encode_slides(sources, lambda _, slide: lay_grid(slide, tiling), [engine]))
    assert [result.source for result in results] == sources
    assert "does not exist" in results.pop(2).error
    for result in results:
        with open_slide(result.source.path) as slide:
            assert get_relative_error(result.features[0], encode_on_cpu(model, all_tiles(slide, result.grid))) < 1e-5


@pytest.mark.parametrize("fast_path", ["0", "1"])
def test_tile_training_continues_with_smaller_passes(emulator, tmp_path, monkeypatch, fast_path):
    monkeypatch.setenv(cuda.FAST_PATH_VARIABLE, fast_path)
    monkeypatch.setattr("pdl1lib.models.engine.GPU_PIXELS", 64 * 32**2)
    write_pack(tmp_path / "tiles.pack", [TileBatch(np.arange(64), make_pixels(64, 32))])
    tiles, targets = PackedTiles([TilePack(tmp_path / "tiles.pack")]), np.resize([0, 1, UNLABELED], 64)
    model, config = (
        build_model("test_resnet", 32, classes=2),
        replace(TRAINING_CONFIG, precision="fp32", learning_rate=1),
    )
    emulator.max_batch_size = 8
    _, history = train_tile_model(model, tiles, lambda *_: targets, config, tiles, np.std, tmp_path / "checkpoint")
    assert history[0]["cross_entropy"] == pytest.approx(np.log(2), rel=0.01)  # no micro-batch counts twice
    assert history[-1]["consistency"] > 0
    emulator.max_batch_size = 1
    with pytest.raises(Pdl1Error, match="too little free memory"):
        Trainer(model, config).step(make_pixels(64, 32), targets, torch.ones(2, device="cuda:0"), 0)


@pytest.mark.parametrize("method", ["milts", "clam", "mean_logistic", "ridge"])
def test_bag_models_train_and_score(emulator, method, tmp_path):
    labels = np.arange(4) % 2
    features = [np.random.default_rng(0).normal(3 * label, size=(9, 8)).astype(np.float32) for label in labels]

    def get_probabilities(bag):
        return 1 / (1 + np.exp(-bag[:, 0])) if method == "milts" else None

    aggregator = fit_aggregator(method, features, labels, get_probabilities, tmp_path, epochs=6)
    low, high = (aggregator.score_bag(bag, get_probabilities(bag)).score for bag in features[:2])
    assert low < high


@pytest.mark.parametrize(("listing", "visible", "count"), [("GPU 0: A", "0", 1), ("GPU 0: A", "", 0), ("None", "0", 0)])
def test_a_gpu_that_torch_cannot_use_is_reported(tmp_path, monkeypatch, listing, visible, count):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cuda.warn_of_unusable_gpu.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert hardware.get_device().type == hardware.get_device().type == "cpu"
    assert sum("Update the NVIDIA driver" in str(warning.message) for warning in caught) == count
