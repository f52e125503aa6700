"""`pdl1 embed` and `pdl1 predict` as a user runs them, in turn with LazySlide on the same slides and weights."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.files import read_csv
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.milts import MiltsClassifier
from pdl1lib.models import hardware
from pdl1lib.models.encoders import load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.models import RESNET34
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import TileGrid, open_slide, read_features, read_tiles
from pdl1lib.slides.source import get_thread_count
from pdl1lib.stats import ThresholdCalibrator

PDL1 = Path(sys.executable).with_name("pdl1")
PEER_PACKAGES = ["lazyslide==0.13.0", "openslide-python", "openslide-bin"]
TIMED_SLIDES = ("20x_jpeg", "40x_jpeg", "0.23um_jpeg", "40x_jpeg2000")
Row = dict[str, Any]
# A child's peak memory starts at its parent's, so a small process stands between the benchmark and the command.
MEASURE = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss, file=sys.stderr)
sys.exit(bool(status))"""


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    peak_gb: float  # of the largest process
    output: str


def run_command(*arguments: object) -> CommandResult:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-Sc", MEASURE, *map(str, arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return CommandResult(seconds, int(done.stderr.split()[-1]) / 2**20, done.stdout)


def clear_directory(directory: Path) -> Path:
    """The commands resume, so a timed call needs an output directory with no results."""
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def get_peer_python(directory: Path) -> Path:
    """The interpreter of LazySlide's environment, which is made on first use with our version of torch."""
    python = directory / "bin" / "python"
    if not list(directory.glob("lib/*/site-packages/lazyslide")):
        run_command(sys.executable, "-m", "venv", directory)
        run_command(python, "-m", "pip", "install", f"torch=={torch.__version__.split('+')[0]}", *PEER_PACKAGES)
    return python


def save_untrained_model(work: Path) -> Path:
    """MILTS at full size. Training would not change its speed."""
    fold_model = FoldModel(TileModel(load_encoder(RESNET34), 256, classes=2), MiltsClassifier.build_aggregator(512))
    metadata: Row = {"labelling": None, "appearance": {}, "training_patients": 0, "learned_from": [], "simulated": True}
    SlideModel([fold_model], [ThresholdCalibrator(0.5, 0, 1, 0)], Tiling(), metadata).save(work / "model")
    return work / "model"


def compare_with_peer(slides: dict[str, Path], work: Path, python: Path, peer_tiles: int) -> Iterator[Row]:
    def run_peer(slide: str, runs: list[Row]) -> tuple[list[Row], float]:
        done = run_command(
            python, Path(__file__).with_name("peer.py"), slides[slide], work / "peer.npz", json.dumps(runs)
        )
        return json.loads(done.output.splitlines()[-1]), done.peak_gb

    half = hardware.get_compute_dtype("auto") != torch.float32
    batches = (64, 256) if torch.cuda.is_available() else (4, 8, 16)
    settings = [
        {"num_workers": workers, "batch_size": batch, "amp": half}
        for workers in sorted({0, 1, get_thread_count()})
        for batch in batches
    ]
    trials, _ = run_peer("40x_jpeg", [one | {"tiles": 16 * batches[1]} for one in settings])
    tuned = settings[int(np.argmax([trial["rate"] for trial in trials]))]
    print(f"LazySlide's best settings: {tuned}", file=sys.stderr)

    commands: dict[str, list[Any]] = {"embed": ["embed"], "predict": ["predict", save_untrained_model(work)]}
    if hardware.supports_int8():
        commands["embed int8"] = ["embed", "--precision", "int8"]

    def run_pdl1(name: str, slide: str) -> tuple[CommandResult, int]:
        out = clear_directory(work / name.replace(" ", "_"))
        done = run_command(PDL1, *commands[name], slides[slide], "--out", out)
        return done, read_csv(Path(done.output.splitlines()[-1]))["n_tiles"].item()

    small = {name: run_pdl1(name, "biopsy") for name in commands}
    for slide in TIMED_SLIDES:
        runs = [{"tiles": peer_tiles // 3}, tuned | {"tiles": peer_tiles // 2, "channels_last": True}]
        (default, last, best), peak = run_peer(slide, [*runs, tuned | {"tiles": peer_tiles}])
        common = {"slide": slide, "cosine": _compute_peer_cosine(slides[slide], work / "peer.npz")}
        yield common | {"tool": "LazySlide defaults", "tiles/s": default["rate"], "start-up s": default["start_up_s"]}
        yield common | {"tool": "LazySlide tuned", "tiles/s": best["rate"], "peak GB": peak}
        yield common | {"tool": "LazySlide tuned, channels last", "tiles/s": last["rate"]}
        for name, (biopsy, biopsy_tiles) in small.items():
            done, tiles = run_pdl1(name, slide)
            rate = (tiles - biopsy_tiles) / (done.seconds - biopsy.seconds)
            row = {"slide": slide, "tool": f"pdl1 {name}", "tiles/s": rate, "peak GB": done.peak_gb}
            row |= {"start-up s": biopsy.seconds - biopsy_tiles / rate}
            row |= {"x tuned": rate / best["rate"], "x defaults": rate / default["rate"]}
            if name == "embed int8":
                both = (read_features(work / directory / f"{slide}.h5")[0] for directory in ("embed", "embed_int8"))
                row["cosine"] = _compute_mean_cosine(*both)
            yield row


def time_command_growth(biopsy: Path, work: Path) -> Iterator[Row]:
    copies = [Path(shutil.copy(biopsy, work / f"biopsy_{number}.svs")) for number in range(10)]
    for command in (["embed"], ["predict", save_untrained_model(work)]):
        one, ten = (
            run_command(PDL1, *command, *copies[:count], "--out", clear_directory(work / "many")) for count in (1, 10)
        )
        yield {"command": command[0], "seconds, 1 biopsy": one.seconds, "seconds, 10 biopsies": ten.seconds}


def measure_resection_memory(slides: dict[str, Path], work: Path) -> Iterator[Row]:
    done = run_command(
        PDL1, "predict", save_untrained_model(work), slides["resection"], "--out", clear_directory(work / "resection")
    )
    tiles = read_csv(work / "resection" / "predictions.csv")["n_tiles"].item()
    yield {"command": "predict", "tiles": tiles, "seconds": done.seconds, "peak GB": done.peak_gb}


def _compute_peer_cosine(path: Path, saved: Path) -> float:
    """The tools lay different grids, so our features are computed at the peer's tile positions."""
    peer = np.load(saved)
    chosen = np.linspace(0, len(peer["boxes"]) - 1, 32).astype(int)
    boxes = peer["boxes"][chosen].round().astype(np.int64)
    side = int(boxes[0, 2] - boxes[0, 0])
    with open_slide(path) as slide:
        batches = read_tiles(slide, TileGrid(boxes[:, :2], side, side, 256, slide.mpp))
        pixels = np.concatenate([batch.pixels for batch in batches])
    return _compute_mean_cosine(Engine(TileModel(load_encoder(RESNET34), 256))(pixels), peer["features"][chosen])


def _compute_mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return torch.cosine_similarity(torch.from_numpy(first), torch.from_numpy(second)).mean().item()
