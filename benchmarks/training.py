"""A MILTS epoch beside a plain PyTorch loop, and training memory as the tile index grows."""

import copy
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from pdl1lib.errors import CollapseError
from pdl1lib.milts.pseudo_labels import assign_pseudo_labels
from pdl1lib.models import hardware
from pdl1lib.models.encoders import Encoder, load_encoder
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.tile_training import predict_tile_probabilities, train_tile_model
from pdl1lib.models.trainer import Trainer, TrainingConfig, compute_summed_losses, update_ema
from pdl1lib.params.models import AugmentationConfig
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import PackedTiles, TilePack, lay_grid, open_slide, read_tiles, write_pack
from pdl1lib.slides.source import get_thread_count

MEASURED_STEPS = 200


def time_call(function: Callable[..., object], *arguments: Any) -> float:
    """Seconds, including the work that `function` leaves queued on a GPU."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    started = time.perf_counter()
    function(*arguments)
    synchronize()
    return time.perf_counter() - started


def time_epoch(encoder: Encoder, slide: Path, work: Path, tile_count: int, batch: int) -> Iterator[dict[str, Any]]:
    """The second epoch of each, selection included. Ours also validates and writes a checkpoint."""
    pack, model = _write_pack(slide, work, tile_count, 256), TileModel(encoder, 256, classes=2)
    tiles = PackedTiles([pack] * math.ceil(tile_count / len(pack)), use_processes=torch.cuda.is_available())
    starts, selected = [], []

    def label(teacher: TileModel | None, _: np.random.Generator) -> np.ndarray:
        starts.append(time.perf_counter())
        targets = _assign_targets(predict_tile_probabilities(teacher or model, tiles)[:, 1])
        selected.append(time.perf_counter())
        return targets

    config = TrainingConfig(2, batch, 1e-2, 1e-4, AugmentationConfig(), ema=0.99, consistency=1)
    with tempfile.TemporaryDirectory() as directory, suppress(CollapseError):  # the labels are arbitrary
        validation = PackedTiles([_write_pack(slide, work, 8, 256)])
        train_tile_model(model, tiles, label, config, validation, lambda _: 0, Path(directory, "checkpoint"))
    finished = time.perf_counter()
    rate, step_rate = len(tiles) / (finished - starts[1]), _time_bare_steps(model, pack, config)
    plain_rate = _time_plain_epoch(model, pack, min(len(tiles), 32 * batch), batch)
    yield {
        "tiles": len(tiles),
        "tiles/s": rate,
        "plain loop": plain_rate,
        "x plain": rate / plain_rate,
        "selection": len(tiles) / (selected[1] - starts[1]),
        "after selection": len(tiles) / (finished - selected[1]),
        "bare step": step_rate,
        "of bare step": rate / step_rate,
        "cache GB per million tiles": pack.path.stat().st_size / len(pack) / 1000,
    }


def _time_bare_steps(model: TileModel, pack: TilePack, config: TrainingConfig, step_count: int = 8) -> float:
    """Tiles per second of `Trainer.step` on one batch that is already on the device."""
    trainer, positions = Trainer(model, config), np.arange(config.batch) % len(pack)
    pixels, weights = torch.from_numpy(pack.read(positions)).to(trainer.device), torch.ones(2, device=trainer.device)
    trainer.student.train()
    run_step = partial(trainer.step, pixels, _assign_targets(positions), weights, 0)
    run_step()
    return step_count * config.batch / time_call(lambda: [run_step() for _ in range(step_count)])


def measure_index_memory(slide: Path, work: Path) -> Iterator[dict[str, Any]]:
    path = _write_pack(slide, work, 1000, 32).path
    for copies in (10, 10_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(_measure_step_memory, path, copies).result()


def _write_pack(slide: Path, work: Path, count: int, tile_px: int) -> TilePack:
    path = work / f"{count}x{tile_px}.pack"
    with open_slide(slide) as opened:
        grid = lay_grid(opened, Tiling(tile_px=tile_px))
        write_pack(path, read_tiles(opened, grid.subset(np.arange(min(count, len(grid))))))
    return TilePack(path)


def _assign_targets(probabilities: np.ndarray) -> np.ndarray:
    halves = np.array_split(probabilities, 2)
    return np.concatenate([assign_pseudo_labels(half, label, 0.35) for label, half in enumerate(halves)])


class _PlainTiles(Dataset):
    def __init__(self, pack: TilePack, tile_count: int, targets: np.ndarray | None) -> None:
        self.pack, self.tile_count, self.targets = pack, tile_count, targets
        self.augment = transforms.Compose(
            [
                transforms.RandomRotation(180, transforms.InterpolationMode.BILINEAR),
                transforms.RandomResizedCrop(256, (0.64, 1), (1, 1)),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(0.2, 0.2, 0.2, 0.04),
                transforms.ToTensor(),
            ]
        )

    def __len__(self) -> int:
        return self.tile_count

    def __getitem__(self, index: int) -> Any:
        image = Image.fromarray(self.pack.read([index % len(self.pack)])[0])
        if self.targets is None:
            return transforms.ToTensor()(image)
        return self.augment(image), self.augment(image), int(self.targets[index])


def _time_plain_epoch(model: TileModel, pack: TilePack, tile_count: int, batch: int) -> float:
    """fp32, with Pillow augmentation in a DataLoader on all cores. Returns tiles per second."""
    device, workers = hardware.get_device(), get_thread_count()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = True, False  # torch's defaults
    student, teacher = copy.deepcopy(model).to(device).train(), copy.deepcopy(model).to(device).eval()
    optimizer = torch.optim.SGD(student.parameters(), 1e-2, momentum=0.9)
    student(torch.rand(batch, 3, 256, 256, device=device)).sum().backward()  # warms up, as our first epoch does
    started = time.perf_counter()
    with torch.no_grad():
        loader = DataLoader(_PlainTiles(pack, tile_count, None), batch, num_workers=workers)
        probabilities = torch.cat([teacher(tiles.to(device)).softmax(1)[:, 1] for tiles in loader]).cpu().numpy()
    for parts in DataLoader(
        _PlainTiles(pack, tile_count, _assign_targets(probabilities)), batch, shuffle=True, num_workers=workers
    ):
        first, second, targets = (part.to(device) for part in parts)
        logits = student(first)
        teacher_logits = logits.detach().clone()
        with torch.no_grad():
            teacher_logits[targets < 0] = teacher(second[targets < 0])
        optimizer.zero_grad()
        (
            loss := compute_summed_losses(logits, targets, teacher_logits, torch.ones(2, device=device)).sum() / batch
        ).backward()
        optimizer.step()
        update_ema(teacher, student, 0.99)
        loss.item()
    return tile_count / (time.perf_counter() - started)


def _measure_step_memory(path: Path, copies: int) -> dict[str, Any]:
    model, sizes = TileModel(load_encoder("timm/resnet18.tv_in1k"), 32, classes=2), []

    def get_rss_mb() -> float:
        return psutil.Process().memory_info().rss / 2**20

    class MonitoredTiles(PackedTiles):
        def read(self, positions: np.ndarray) -> np.ndarray:
            sizes.append(get_rss_mb())
            if len(sizes) > MEASURED_STEPS:
                raise TimeoutError
            return super().read(positions)

    before = get_rss_mb()
    tiles = MonitoredTiles([TilePack(path) for _ in range(copies)])
    config = TrainingConfig(1, 32, 1e-3, 1e-4, AugmentationConfig(), ema=0.99, consistency=1)
    with suppress(TimeoutError), tempfile.TemporaryDirectory() as directory:
        labels = _assign_targets(np.random.default_rng(0).random(len(tiles)))
        train_tile_model(model, tiles, lambda *_: labels, config, tiles, lambda _: 0, Path(directory, "checkpoint"))
    return {
        "tiles": len(tiles),
        "index and models MB": sizes[0] - before,
        "added by 200 steps MB": max(sizes) - sizes[0],
    }
