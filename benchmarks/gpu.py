"""The CUDA tests, then the GPU benchmarks: python -m benchmarks.gpu. Without a GPU it runs at a reduced size."""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import typer

from benchmarks.gpu_baseline import time_baseline
from benchmarks.reading import time_reader_scaling
from benchmarks.slides import SlideConfig, load_tile_pool, simulate_tile_pool, write_slide
from benchmarks.tables import print_table
from benchmarks.training import time_call, time_epoch
from pdl1lib.datasets.streaming import SlideSource, encode_slides
from pdl1lib.models import cuda, hardware
from pdl1lib.models.encoders import Encoder, EncoderSpec, load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import lay_grid, open_slide, write_features
from pdl1lib.slides.source import get_thread_count

Row = dict[str, Any]
ON_GPU = torch.cuda.is_available()
# Tiles in a slide, slides in the steady state, timed repeats, and the baseline's batch sizes.
TILE_COUNT, SLIDE_COUNT, REPEAT_COUNT, BATCH_SIZES = (4300, 12, 3, (64, 128)) if ON_GPU else (12, 2, 1, (4,))
EPOCH_SIZE = (32_768, 512) if ON_GPU else (16, 8)  # tiles, and tiles in a batch
VIT = "vit_large_patch16_224" if ON_GPU else "vit_tiny_patch16_224"


def main(
    tiles: Annotated[Path | None, typer.Option(help="Real H&E tiles to build slides from. Default: simulated.")] = None,
    weights: Annotated[str, typer.Option(help="ResNet34's hub id or directory. Default: random weights.")] = "",
    only: Annotated[str, typer.Option(help="Parts to run, of tests,reader,resnet,vit,epoch.")] = "",
) -> None:
    print(f"{hardware.describe_device()}; {get_thread_count()} cores; torch {torch.__version__}", flush=True)
    print(f"{'Real' if tiles else 'Simulated'} tiles; ResNet34 with {weights or 'random'} weights", flush=True)
    print(f"Fast path {'on' if cuda.is_fast_path_enabled() else 'off'}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        pool = load_tile_pool(tiles) if tiles else simulate_tile_pool()
        slides = {magnification: Path(directory, f"{magnification}x_jpeg.svs") for magnification in (20, 40)}
        for magnification, path in slides.items():
            write_slide(path, pool, SlideConfig(10 / magnification, TILE_COUNT))
        resnet = load_encoder(weights) if weights else build_random_encoder("resnet34")
        parts: dict[str, Callable[[], Iterator[Row]]] = {
            "tests": run_cuda_tests,
            "reader": lambda: map(time_reader_scaling, slides.values()),
            "resnet": lambda: time_encoder(resnet, list(slides.values())),
            "vit": lambda: time_encoder(build_random_encoder(VIT, 224), list(slides.values())),
            "epoch": lambda: time_epoch(resnet, slides[20], Path(directory), *EPOCH_SIZE),
        }
        if unknown := set(only.split(",")) - {"", *parts}:
            raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(parts)}")
        for name in only.split(",") if only else parts:
            started = time.perf_counter()
            rows = list(parts[name]())
            print_table(f"{name} ({time.perf_counter() - started:.0f} s)", rows)


def run_cuda_tests() -> Iterator[Row]:
    path = Path(__file__).parents[1] / "tests" / "gpu" / "test_cuda.py"
    for fast_path in ("0", "1"):
        environment = os.environ | {cuda.FAST_PATH_VARIABLE: fast_path}
        subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", path], check=True, env=environment)
        yield {"fast path": fast_path, "tests": "passed" if ON_GPU else "skipped"}


def build_random_encoder(architecture: str, input_px: int | None = None) -> Encoder:
    network = timm.create_model(architecture, num_classes=0)
    return Encoder(EncoderSpec(architecture, "timm", {}, (0.5,) * 3, (0.25,) * 3, input_px), network).eval()


def time_encoder(encoder: Encoder, paths: list[Path]) -> Iterator[Row]:
    """From slide file to feature file, tissue detection included. Times are medians of `REPEAT_COUNT` runs."""
    model = TileModel(encoder, Tiling().tile_px)
    started = time.perf_counter()
    engine = Engine(model)
    embed_copies(engine, paths[0], 1)
    first_slide_s = time.perf_counter() - started
    compiled_rate = time_compiled_network(encoder) if encoder.spec.input_px and ON_GPU else np.nan
    for path in paths:
        features = embed_copies(engine, path, 4 if ON_GPU else 1)
        slide_count = SLIDE_COUNT // 2 if encoder.spec.input_px else SLIDE_COUNT
        one_slide_s, many_slides_s = (
            statistics.median(time_call(embed_copies, engine, path, count) for _ in range(REPEAT_COUNT))
            for count in (1, slide_count)
        )
        rate = len(features) * slide_count / many_slides_s
        with open_slide(path) as slide:
            grid = lay_grid(slide, Tiling())
        trials = [time_baseline(model, path, grid, batch_size) for batch_size in BATCH_SIZES]
        baseline_rate, expected = max(trials, key=lambda trial: trial[0])
        yield {
            "slide": path.stem,
            "tiles": len(features),
            "tiles/s": rate,
            "s per slide": len(features) / rate,
            "s, one slide": one_slide_s,
            "s, first slide": first_slide_s if path == paths[0] else np.nan,
            "baseline tiles/s": baseline_rate,
            "x baseline": rate / baseline_rate,
            "compiled tiles/s": compiled_rate,
            "of compiled": rate / compiled_rate,
            "least cosine": torch.cosine_similarity(torch.tensor(features), torch.tensor(expected)).min().item(),
        }


def embed_copies(engine: Engine, path: Path, slide_count: int) -> np.ndarray:
    sources = [SlideSource(str(index), path) for index in range(slide_count)]
    for result in encode_slides(sources, lambda _, slide: lay_grid(slide, Tiling()), [engine]):
        write_features(path.with_name(f"{result.source.slide_id}.h5"), result.features[0], result.grid)
    return result.features[0]


@torch.inference_mode()
def time_compiled_network(encoder: Encoder, batch_size: int = 256, pass_count: int = 16) -> float:
    """Tiles per second of the bare network, with compiled blocks under autocast, on tiles already on the GPU."""
    network = copy.deepcopy(encoder.network).to(hardware.get_device())
    for block in network.blocks:
        block.compile()
    tiles = torch.randn(batch_size, 3, 224, 224, device=hardware.get_device())
    with torch.autocast("cuda", hardware.get_compute_dtype("auto")):
        network(tiles)
        return batch_size * pass_count / time_call(lambda: [network(tiles) for _ in range(pass_count)])


if __name__ == "__main__":
    typer.run(main)
